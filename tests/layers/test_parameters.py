"""How the layers' parameters start, and what they keep through casts, copies and loading."""

import copy
import pickle

import pytest
import torch
from serving.tiny_hybrid import HIDDEN, gdn_layer, gqa_layer, kda_layer, sparse_layer
from support import assert_close

LAYERS = {
    "kda": kda_layer,
    "gdn": gdn_layer,
    "gqa": lambda **options: gqa_layer(qk_norm="offset", sinks=True, bias=True, **options),
    "sparse mla": lambda **options: sparse_layer(query_rank=4, bias=True, **options),
}
every_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
delta_layers = pytest.mark.parametrize("make", [kda_layer, gdn_layer])
RATES = ("A_log", "dt_bias")


@pytest.fixture
def raw_memory_is_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def rates_of(layer):
    rates = [value for name, value in layer.named_parameters() if name.endswith(RATES)]
    assert len(rates) == 2
    return rates


def assert_initialised(layer, make):
    """Constants are a new layer's, and random values are in their range."""
    for (name, value), new in zip(layer.named_parameters(), make().parameters(), strict=True):
        if name.endswith("dt_bias"):
            assert value.min() > -7 and value.max() < -2.2, name
        elif new.min() == new.max():
            assert torch.equal(value, new), name
        else:
            assert value.abs().max() < 1 and (value.any() or name.endswith("bias")), name


def model_class(initialise=None):
    transformers = pytest.importorskip("transformers")

    class Config(transformers.PreTrainedConfig):
        model_type = "hybrid_under_test"

    class Model(transformers.PreTrainedModel):
        config_class = Config

        def __init__(self, config, make=None):
            super().__init__(config)
            self.embedding = torch.nn.Embedding(4, HIDDEN)
            self.layer = make and make()
            self.post_init()

        def _init_weights(self, module):
            (initialise or super()._init_weights)(module)

    return Model, Config()


def only_linear_layers(module):
    if isinstance(module, torch.nn.Linear):
        for parameter in module.parameters():
            parameter.data.fill_(0.25)


@every_layer
@pytest.mark.parametrize("initialise", [None, only_linear_layers])
def test_a_pretrained_model_built_on_meta_initialises_every_parameter(make, initialise, raw_memory_is_nan):
    model, config = model_class(initialise)
    with torch.device("meta"):
        model = model(config, make)
    model.to_empty(device="cpu")
    assert all(value.isnan().all() for value in model.layer.parameters())
    model.init_weights()
    assert_initialised(model.layer, make)
    linear = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    assert all((module.weight == 0.25).all() for module in linear) == (initialise is not None)


@every_layer
def test_a_checkpoint_without_the_layer_leaves_it_initialised(make, tmp_path, raw_memory_is_nan):
    model, config = model_class()
    model(config).save_pretrained(tmp_path)
    assert_initialised(model.from_pretrained(tmp_path, make).layer, make)


@delta_layers
def test_loaded_rates_are_kept_in_float32_beside_missing_ones(make, tmp_path, raw_memory_is_nan):
    model, config = model_class()
    saved = model(config, make)
    state = {key: torch.randn_like(x) for key, x in saved.state_dict().items() if "A_log" not in key}
    saved.save_pretrained(tmp_path, state_dict=dict(state))
    loaded = model.from_pretrained(tmp_path, make, dtype=torch.bfloat16)
    for key, value in loaded.state_dict().items():
        assert value.dtype is (torch.float32 if key.endswith(RATES) else torch.bfloat16)
        assert torch.equal(value, state.get(key, torch.zeros_like(value)).to(value.dtype)), key
    assert all(rate._no_weight_decay for rate in rates_of(loaded))


@delta_layers
def test_a_models_own_start_for_the_rates_is_kept(make):
    def initialise(module):
        if hasattr(module, "A_log"):
            torch.nn.init.ones_(module.A_log)

    model, config = model_class(initialise)
    with torch.device("meta"):
        model = model(config, make)
    model.to_empty(device="cpu").init_weights()
    dt_bias, a_log = rates_of(model)
    assert (a_log == 1).all() and dt_bias.min() > -7 and dt_bias.max() < -2.2


@every_layer
def test_reset_parameters_reaches_every_part(make, raw_memory_is_nan):
    layer = make(device="meta").to_empty(device="cpu")
    layer.reset_parameters()
    assert_initialised(layer, make)


@every_layer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_constructors_take_a_device_and_a_dtype(make, dtype):
    for name, value in make(device="meta", dtype=dtype).named_parameters():
        wide = name.endswith(RATES) and dtype is torch.bfloat16
        assert value.is_meta and value.dtype is (torch.float32 if wide else dtype), name


def loaded(layer, **options):
    layer.load_state_dict(copy.deepcopy(layer.state_dict()), **options)
    return layer


@delta_layers
@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer,
        lambda layer: layer.to("meta").to_empty(device="cpu"),
        lambda layer: layer.double(),
        lambda layer: pickle.loads(pickle.dumps(layer)),
        lambda layer: loaded(layer, assign=True),
        loaded,
        copy.deepcopy,
    ],
)
def test_only_the_rates_are_exempt_from_weight_decay(make, change, swap, monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", swap)
    for name, value in change(make()).named_parameters():
        assert getattr(value, "_no_weight_decay", False) == name.endswith(RATES), name


@delta_layers
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_rates_still_learn_after_a_cast_to_16_bits(make, dtype):
    layer, x = make(), torch.randn(2, 20, HIDDEN)
    before, expected = [rate.clone() for rate in rates_of(layer)], layer(x)
    expected.sum().backward()  # The gradients that a layer holds are cast too.
    out = layer.to(dtype)(x.to(dtype))
    assert out.dtype is dtype and all(map(torch.equal, rates_of(layer), before))
    assert_close(out, expected, 0.03)
    out.sum().backward()
    torch.optim.Adam(layer.parameters(), lr=1e-4).step()
    for rate, old in zip(rates_of(layer), before):
        torch.testing.assert_close((rate - old).abs(), torch.full_like(old, 1e-4), rtol=0.05, atol=0)
