"""What the vLLM plug-in takes, and when it stands aside. `make test-vllm` tests it inside vLLM."""

import sys

import pytest

import hybridattn.vllm
from hybridattn.vllm.policy import GATED_DELTANET, KDA, MLA, SPARSE_MLA, Machine, decide

ALL = {MLA, SPARSE_MLA, KDA, GATED_DELTANET}
AVX2 = Machine("cpu", x86=True)
A100 = Machine("cuda", 80)


@pytest.mark.parametrize(
    ("machine", "taken"),
    [
        (AVX2, ALL),
        (AVX2._replace(avx512=True), {MLA, SPARSE_MLA, KDA}),
        (AVX2._replace(avx512=True, amx=True), {SPARSE_MLA, KDA}),
        (AVX2._replace(avx512=True, amx=True, cpu_kernels=False), ALL),
        (Machine("cpu"), {SPARSE_MLA, KDA}),
        (A100, {SPARSE_MLA}),
        (Machine("cuda", 89), {SPARSE_MLA}),
        (Machine("cuda", 90), set()),
        (Machine("cuda", 75), set()),
        (Machine("rocm"), set()),
    ],
)
def test_by_default_it_takes_only_what_is_missing_or_slower(machine, taken):
    assert {layers for layers in ALL if decide(layers, machine, "auto", []).takes} == taken


def test_an_unsupported_option_never_breaks_a_model_that_vllm_can_run():
    assert decide(MLA, AVX2, "auto", ["LoRA"]) == (False, "the plug-in does not support LoRA")
    for layers, setting in ((SPARSE_MLA, "auto"), (MLA, "on")):
        with pytest.raises(ValueError, match="does not support LoRA"):
            decide(layers, AVX2, setting, ["LoRA"])


def test_it_can_be_forced_onto_any_device_that_it_has_kernels_for():
    assert all(decide(layers, Machine("cuda", 90), "on", []).takes for layers in ALL)
    with pytest.raises(ValueError, match="does not support this device"):
        decide(MLA, Machine("rocm"), "on", [])


@pytest.mark.parametrize("release", ["0.35.2", "0.37.0", "0.360.0", "1.36.0"])
def test_it_stands_aside_on_a_release_that_it_does_not_know(release, monkeypatch, caplog):
    monkeypatch.setattr(hybridattn.vllm, "version", lambda _: release)
    monkeypatch.delenv("HYBRIDATTN_VLLM", raising=False)
    hybridattn.vllm.register()
    assert caplog.messages == [f"hybridattn stands aside: it knows vLLM 0.36, and this is {release}"]
    monkeypatch.setenv("HYBRIDATTN_VLLM", "on")
    with pytest.raises(RuntimeError, match="forced on"):
        hybridattn.vllm.register()


def test_the_setting(monkeypatch):
    monkeypatch.setattr(hybridattn.vllm, "version", lambda _: "0.36.0")
    monkeypatch.setitem(sys.modules, "hybridattn.vllm.hooks", None)  # Importing it would now raise.
    monkeypatch.setenv("HYBRIDATTN_VLLM", "off")
    hybridattn.vllm.register()
    monkeypatch.setenv("HYBRIDATTN_VLLM", "maybe")
    with pytest.raises(ValueError, match="HYBRIDATTN_VLLM must be auto, on or off"):
        hybridattn.vllm.register()
