"""`Engine` on a whole model in bfloat16, against its targets.

    python benchmarks/engine.py qwen3.5-0.8b chats        16 chats at once, one at a time, and llama.cpp
    python benchmarks/engine.py kimi-linear-moe turn      the first token of a second turn
    python benchmarks/engine.py qwen3.5-0.8b leaks        1,000 requests with random cancellations

The models are presets of `hybridattn compare`, with random weights. llama.cpp runs the same shapes in BF16,
and shares its build and its files with whole_models.py. Runs at the default sizes are saved for the docs.
"""

import argparse
import gc
import json
import random
import sys
import time
from pathlib import Path
from typing import NamedTuple

import report
import torch
import transformers
from llama_peer import LlamaCpp
from tables import save_parts, this_machine
from whole_models import Case, build_model, random_ids

import hybridattn
from hybridattn.cli import judgement, measurement
from hybridattn.cli.isolation import keep_freed_memory, memory_bytes

CHATS, OPENER, QUESTION = 16, 5, 24
CHECKED_TOKENS, CHECKED_STEPS = 70, 4


class Sizes(NamedTuple):
    prompt: int = 32
    answer: int = 64
    history: int = 8192
    requests: int = 1000


def prompts_of(engine, count, tokens):
    return random_ids(engine.model, count, tokens).tolist()


def answer(engine, prompts, tokens, **options):
    return engine.generate(prompts, max_new_tokens=tokens, eos_token_id=[], progress=False, **options)


def seconds_of(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@torch.no_grad()
def check(engine):
    """Judges the logits of two requests that run together, as `hybridattn compare` does."""
    torch.manual_seed(0)
    model = engine.model
    requests = answer(engine, prompts_of(engine, 2, CHECKED_TOKENS), 1 + CHECKED_STEPS, output_logits=True)
    ours = torch.stack([torch.stack(x.logits[1:]) for x in requests]).numpy()
    prompt, fed = torch.tensor([x.prompt for x in requests]), torch.tensor([x.tokens[:-1] for x in requests])
    hybridattn.unpatch(model)
    tokens = measurement.Tokens(prompt, fed)
    stock, exact = measurement.logits_of(model, tokens), measurement.run_in_float32(model, tokens)
    hybridattn.patch(model)
    verdict = judgement.judge({"decode": ours}, stock, exact, judgement.TOLERANCES["bfloat16"])
    if not verdict["agree"]:
        sys.exit(f"the engine is wrong: {verdict['logits']}")


def one_and_many(engine, sizes):
    """Tokens a second, prompts included. Requests that run one after another each take as long as one."""

    def served(count):
        return seconds_of(lambda: answer(engine, prompts_of(engine, count, sizes.prompt), sizes.answer))

    def generated():
        ids, lengths = random_ids(engine.model, 1, sizes.prompt), {"max_new_tokens": sizes.answer}
        return seconds_of(lambda: engine.model.generate(ids, do_sample=False, eos_token_id=None, **lengths))

    answer(engine, prompts_of(engine, CHATS, sizes.prompt), 2)  # The warm-up, which also touches the memory.
    engine.model.generate(random_ids(engine.model, 1, sizes.prompt), max_new_tokens=2)
    alone, patched = map(min, zip(*[(served(1), generated()) for _ in range(2)]))
    tokens = sizes.prompt + sizes.answer
    return {"together": CHATS * tokens / served(CHATS), "alone": tokens / alone, "generate": tokens / patched}


def llama_together(folder, preset, sizes):
    llama = LlamaCpp(folder, torch.get_num_threads())
    case = Case("", preset, prompt=sizes.prompt, batch=CHATS, steps=sizes.answer, repeats=1)
    (rates,) = llama.rates(case, [llama.model_file(preset, build_model, "BF16")])
    return (sizes.prompt + sizes.answer) / (sizes.prompt / rates["prompt"] + sizes.answer / rates["decode"])


def second_turn(engine, sizes):
    """As with a chat template, each prompt ends with an opener that the next turn drops."""
    (history,), (opener,), (question,) = (prompts_of(engine, 1, n) for n in (sizes.history, OPENER, QUESTION))
    start = time.perf_counter()
    stream = engine.stream(history + opener, max_new_tokens=8, eos_token_id=[])
    reply = [next(stream)]
    first = time.perf_counter() - start
    reply += stream
    start = time.perf_counter()
    (request,) = answer(engine, [history + reply + question + opener], 1)
    return {"first_s": first, "second_s": time.perf_counter() - start, "reused": request.reused}


def leaks(engine, sizes):
    """The requests are short, to save time. A third of them share a first page, and so use checkpoints."""
    draw, (system,) = random.Random(0), prompts_of(engine, 1, engine.cache.page_size)
    engine.cache.evict()
    empty, live, resident = engine.cache.usage, [], []
    for number in range(1, sizes.requests + 1):
        prompt = (system if draw.random() < 1 / 3 else []) + prompts_of(engine, 1, draw.randint(1, 4))[0]
        live = [request for request in live if request.finish_reason is None]
        live.append(engine.submit(prompt, max_new_tokens=draw.randint(1, 5)))
        if draw.random() < 0.4:
            engine.cancel(draw.choice(live))
        while engine.stats.waiting > CHATS or (number == sizes.requests and engine.busy):
            engine.step()
        if number % max(sizes.requests // 4, 1) == 0:
            gc.collect()
            resident.append(memory_bytes("self", "VmRSS") >> 20)
    engine.cache.evict()
    leaked = sum(abs(now - before) for now, before in zip(engine.cache.usage, empty))
    return {"leaked": leaked, "resident_mib_by_quarter": resident}


def show(name, ratio, target):
    print(f"{name}: {ratio:.2f}x (target {target}x, {'met' if ratio >= target else 'MISSED'})")


def measure(engine, target, sizes, options):
    if target == "leaks":
        return leaks(engine, sizes)
    if target == "turn":
        found = second_turn(engine, sizes)
        show("the second turn's first token, sooner by", found["first_s"] / found["second_s"], 20)
        return found
    found = one_and_many(engine, sizes)
    show(f"{CHATS} chats over one after another", found["together"] / found["alone"], 4)
    show("one request over patched generate", found["alone"] / found["generate"], 1)
    if not options.no_llama:
        found["llama.cpp"] = llama_together(options.llama, options.preset, sizes)
        show(f"{CHATS} chats over llama.cpp", found["together"] / found["llama.cpp"], 2)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("preset")
    parser.add_argument("targets", nargs="+", choices=["chats", "turn", "leaks"])
    parser.add_argument("--llama", type=Path, default=report.ROOT / "build" / "llama.cpp", metavar="FOLDER")
    parser.add_argument("--no-llama", action="store_true")
    for size, default in Sizes._field_defaults.items():
        parser.add_argument(f"--{size}", type=int, default=default)
    options = parser.parse_args()
    sizes = Sizes(*(getattr(options, size) for size in Sizes._fields))
    keep_freed_memory()
    transformers.logging.set_verbosity_error()
    engine = hybridattn.Engine(build_model(options.preset), max_sequences=CHATS)
    check(engine)
    for target in options.targets:
        found = measure(engine, target, sizes, options)
        print(json.dumps(found))
        if sizes == Sizes() and not (target == "chats" and options.no_llama):
            save_parts("engine.json", {f"{options.preset} {target}": found | this_machine()})
    report.rewrite_pages()


if __name__ == "__main__":
    main()
