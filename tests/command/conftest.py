"""The trained checkpoint, which `compare` and `serve` are both tested on."""

import runpy
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "smollm_as_mla.py"))
    try:
        example["AutoModelForCausalLM"].from_pretrained(example["SOURCE"])
        example["AutoTokenizer"].from_pretrained(example["SOURCE"])
    except OSError as error:
        pytest.skip(f"{example['SOURCE']} could not be downloaded: {str(error).splitlines()[0]}")
    folder = tmp_path_factory.mktemp("smollm-mla")
    example["save_checkpoint"](folder)
    yield folder
    (folder / "model.safetensors").unlink()  # pytest keeps the folders of its last runs.
