"""What the plug-in makes of vLLM's configuration. No engine is started."""

from importlib.metadata import requires, version

import checkpoints
import pytest
from packaging.requirements import Requirement
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.model_executor.custom_op import PluggableLayer

from hybridattn.vllm.policy import Machine


@pytest.fixture
def configure(tmp_path):
    def configure(name, **options):
        checkpoints.save(name, tmp_path)
        arguments = EngineArgs(model=str(tmp_path), skip_tokenizer_init=True, enforce_eager=True, **options)
        return arguments.create_engine_config()

    return configure


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("deepseek_v32", {"enable_lora": True}, "LoRA"),
        ("deepseek_v32", {"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype=fp8_e5m2"),
        ("glm_moe_dsa", {"pipeline_parallel_size": 2}, "pipeline parallelism"),
        ("kimi_linear", {"mamba_ssm_cache_dtype": "float16"}, "mamba_ssm_cache_dtype=float16"),
        (
            "deepseek_v3",
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}},
            "speculative decoding",
        ),
    ],
)
def test_what_is_not_supported_is_refused(configure, name, options, cause):
    with pytest.raises(ValueError, match=f"hybridattn has to run .* does not support {cause}"):
        configure(name, **options)


def test_a_model_is_left_alone_where_vllm_has_its_kernels(configure, monkeypatch, caplog):
    from hybridattn.vllm import hooks

    class Stock(PluggableLayer):
        pass

    class Ours(PluggableLayer):
        pass

    hooks.replace_layer(Stock, Ours)
    monkeypatch.setattr(hooks, "this_machine", lambda: Machine("cpu", x86=True, avx512=True, amx=True))
    monkeypatch.setattr(hooks.LOG, "handlers", [caplog.handler])
    monkeypatch.setattr(hooks.LOG, "propagate", False)
    configs = {}
    for setting, built in (("auto", Stock), ("on", Ours)):
        monkeypatch.setenv("HYBRIDATTN_VLLM", setting)
        configs[setting] = configure("deepseek_v3")
        with set_current_vllm_config(configs[setting]):
            assert type(Stock()) is built
    assert configs["auto"].additional_config == {}
    assert configs["auto"].compile_factors() != configs["on"].compile_factors()
    assert [message for message in caplog.messages if message.startswith("hybridattn")] == [
        "hybridattn leaves the MLA layers to vLLM: vLLM has kernels for them here "
        "(HYBRIDATTN_VLLM=on overrides this)",
        "hybridattn runs the MLA layers: HYBRIDATTN_VLLM=on",
    ]


def test_our_requirements_admit_vllms_pins():
    def requirements(package):
        return {r.name: r.specifier for r in map(Requirement, requires(package)) if r.marker is None}

    ours, pinned = requirements("hybridattn"), requirements("vllm")
    for name in ("torch", "numba"):
        (pin,) = pinned[name]
        assert pin.operator == "==" and pin.version in ours[name]
    assert version("numba") in pinned["numba"]
