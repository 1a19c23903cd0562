"""Times llama.cpp with its own benchmarks, on the better of its two attention paths."""

import json
import subprocess
import sys
import zlib
from collections import defaultdict
from pathlib import Path

from hybridattn.cli.presets import PRESETS


class LlamaCpp:
    def __init__(self, folder, threads):
        """`folder` holds the build, which is made if it is missing, and the GGUF files."""
        self.folder, self.threads = folder, threads
        if not (folder / "bin" / "llama-quantize").exists():
            subprocess.run([Path(__file__).with_name("build_llama_cpp.sh"), folder], check=True)

    def _run(self, program, *arguments):
        command = [str(part) for part in (self.folder / "bin" / program, *arguments)]
        finished = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if finished.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{finished.stderr[-2000:]}")
        return [json.loads(line) for line in finished.stdout.splitlines() if line.startswith("{")]

    def model_file(self, preset, build_model, form):
        """The preset with its weights in `form`, such as BF16 or Q4_0. Files are kept between runs."""
        shapes = zlib.crc32(repr(PRESETS[preset].config).encode())
        path = self.folder / "gguf" / f"{preset}-{shapes:08x}-{form}.gguf"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            unfinished = path.with_suffix(".part")
            if form == "BF16":
                from gguf_export import export

                export(build_model(preset), unfinished)
            else:
                source = self.model_file(preset, build_model, "BF16")
                self._run("llama-quantize", source, unfinished, form, self.threads)
            unfinished.rename(path)
        return path

    def rates(self, case, files):
        """For each file, the best tokens a second in the prompt and in decoding."""
        samples = defaultdict(list)
        for flash_attention in ("off", "on"):
            time = self._one_sequence if case.batch == 1 else self._batch
            for file, phase, rate in time(case, files, flash_attention):
                samples[file, phase].append(rate)
        return [{phase: max(samples[file, phase]) for phase in ("prompt", "decode")} for file in files]

    def _one_sequence(self, case, files, flash_attention):
        # Given all files at once, llama-bench fills the cache once and restores it for the others.
        options = [part for file in files for part in ("--model", file)]
        options += ["--n-prompt", case.prompt, "--n-gen", case.steps, "--n-depth", case.cached]
        options += ["--repetitions", case.repeats, "--threads", self.threads, "--flash-attn", flash_attention]
        for row in self._run("llama-bench", *options, "--output", "jsonl"):
            yield (
                Path(row["model_filename"]),
                "prompt" if row["n_prompt"] else "decode",
                max(row["samples_ts"]),
            )

    def _batch(self, case, files, flash_attention):
        options = [
            "-npp",
            case.prompt,
            "-ntg",
            case.steps,
            "-npl",
            ",".join([str(case.batch)] * case.repeats),
        ]
        options += ["--ctx-size", case.batch * (case.prompt + case.steps), "--flash-attn", flash_attention]
        options += ["--threads", self.threads, "--threads-batch", self.threads, "--output-format", "jsonl"]
        for file in files:
            for row in self._run("llama-batched-bench", "--model", file, *options):
                yield file, "prompt", row["speed_pp"]
                yield file, "decode", row["speed_tg"]
