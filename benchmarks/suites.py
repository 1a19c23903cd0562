"""The shapes that are benchmarked: (name, family in `cases.FAMILIES`, its keywords)."""

_QWEN = {"heads": 8, "key_heads": 2, "width": 256}

# Shapes of real models, timed beside the peers.
_HEADLINE = [
    ("KDA prefill, Kimi Linear (T=2048, H=32)", "kda", {}),
    ("KDA prefill, strong gates", "kda", {"gate": 50.0}),
    ("KDA decode, Kimi Linear (B=1)", "kda_decode", {}),
    ("KDA decode, Kimi Linear (B=16)", "kda_decode", {"batch": 16}),
    ("MLA decode, DeepSeek-V2-Lite (H=16, S=8192)", "mla", {}),
    ("MLA decode, DeepSeek-V3 (H=128, S=8192)", "mla", {"heads": 128}),
    ("Expanded prefill, DeepSeek-V2-Lite (H=16, T=4096)", "attention", {}),
    ("Grouped prefill, Qwen3.5 (8/2 x 256, T=4096)", "grouped", _QWEN | {"tokens": 4096, "keys": 4096}),
    ("Grouped prefill, Llama 3 (32/8 x 128, T=4096)", "grouped", {"tokens": 4096, "keys": 4096}),
    ("Grouped decode, Qwen3.5 (8/2 x 256, S=8192)", "grouped", _QWEN),
    ("Grouped decode, Qwen3.5 (8/2 x 256, S=8192, B=8)", "grouped", _QWEN | {"batch": 8}),
    ("Grouped decode, Llama 3 (32/8 x 128, S=8192)", "grouped", {}),
    ("Grouped decode, Llama 3 (32/8 x 128, S=8192, B=8)", "grouped", {"batch": 8}),
    (
        "Sparse MLA, GLM-5 (128 queries, H=64, 2048 of 16384)",
        "mla",
        {"tokens": 128, "heads": 64, "keys": 16384, "topk": 2048},
    ),
    ("Indexer, DeepSeek-V3.2 (128 x 16384, H=64)", "indexer", {}),
]
HEADLINE = [
    (name, family, shape | {"dtype": dtype}) for name, family, shape in _HEADLINE for dtype in ("f32", "bf16")
]

TRAINING = [
    (name, family, shape | {"backward": True})
    for name, family, shape in [
        ("KDA (T=4096, H=32)", "kda", {"tokens": 4096}),
        ("KDA (T=1024, H=32)", "kda", {"tokens": 1024}),
        ("Expanded attention (T=4096, H=16)", "attention", {}),
        (
            "Sparse MLA (128 queries, H=64, 2048 of 16384)",
            "mla",
            {"tokens": 128, "heads": 64, "keys": 16384, "topk": 2048},
        ),
        ("Convolution (T=2048, C=4096)", "conv", {}),
        ("Gate (T=2048, H=32)", "gate", {}),
        ("Gated norm (T=2048, H=32)", "norm", {}),
    ]
]


def _vary(family, base, **axes):
    shapes = [base | {axis: value} for axis, values in axes.items() for value in values]
    return [
        (" ".join([family, *(f"{key}={value}" for key, value in shape.items())]), family, shape)
        for shape in shapes
    ]


_HEADS, _WIDTHS, _HALVES = (4, 20, 40, 128), (64, 96, 128, 192), ("bf16", "f16")
_SPARSE = {"tokens": 24, "heads": 40, "keys": 30_000, "topk": 2048}
_MINIMAX = {"heads": 64, "key_heads": 4, "width": 128, "unit": 128, "topk": 15, "shared": False}
_BOTH, _DROP_IN = ("f32", "bf16"), {"drop_in": True}
_ODD_GROUPS = {"heads": 28, "key_heads": 4}
_ODD_COMPRESSED = {"tokens": 24, "heads": 20, "keys": 30_000, "every": 8, "topk": 300, "window": 100}
_ODD_SELECTIONS = _ODD_GROUPS | {"tokens": 24, "keys": 30_000, "width": 128, "unit": 16, "topk": 100}
SPARSE_MODELS = [
    (f"{name}, {dtype}", family, shape | {"dtype": dtype})
    for name, family, shape in [
        ("DeepSeek-V4, sparse", "compressed", {}),
        ("DeepSeek-V4, heavily compressed", "compressed", {"keys": 32_768, "every": 128, "topk": None}),
        ("Qwen4", "sparse_grouped", {}),
        ("MiniMax-M3", "sparse_grouped", _MINIMAX),
    ]
    for dtype in _BOTH
]
# One axis at a time, around shapes other than the headline's.
SWEEP = [
    *_vary(
        "kda", {"tokens": 1500, "heads": 20}, tokens=(100, 5000, 50_000), heads=_HEADS, width=(64, 96, 192)
    ),
    *_vary("kda", {"tokens": 3000, "heads": 20}, sequences=(7, 256), dtype=_HALVES, gate=(300.0,)),
    *_vary("kda", {"tokens": 1500, "heads": 20}, per_head=(True,), view=(True,)),
    *_vary("kda", {"tokens": 50_000, "heads": 1}, width=(128,)),
    *_vary("kda_decode", {"batch": 40, "heads": 20}, batch=(256,), tokens=(2, 3, 4, 8), width=_WIDTHS),
    *_vary(
        "attention",
        {"tokens": 1500, "heads": 20},
        tokens=(100, 5000),
        heads=(4, 40, 128),
        width=(64, 96, 128),
    ),
    *_vary("attention", {"tokens": 5000, "heads": 20}, sequences=(7, 256)),
    *_vary("attention", {"tokens": 1500, "heads": 20}, dtype=_HALVES, view=(True,)),
    *_vary("attention", {"heads": 20, "cached": 5000}, tokens=(1, 4, 8, 100)),
    *_vary("attention", {"heads": 1, "width": 64, "value": 64}, tokens=(50_000,)),
    *_vary("grouped", {"heads": 20, "key_heads": 4, "keys": 50_000}, tokens=(1, 4, 100), dtype=_HALVES),
    *_vary("grouped", {"heads": 20, "keys": 50_000}, key_heads=(1, 10)),
    *_vary("grouped", {"heads": 52, "key_heads": 4, "keys": 50_000}, dtype=_BOTH),
    *_vary(
        "grouped",
        _ODD_GROUPS | {"tokens": 1500, "keys": 1500},
        dtype=_BOTH,
        width=(64, 96),
        key_heads=(1, 14),
    ),
    *_vary("grouped", _ODD_GROUPS | {"keys": 100}, tokens=(1, 100)),
    *_vary("grouped", _ODD_GROUPS | {"keys": 1500, "batch": 40}, dtype=_BOTH),
    *SPARSE_MODELS,
    *_vary("compressed", _ODD_COMPRESSED, tokens=(1, 8, 100), heads=(128,), keys=(300,), dtype=("bf16",)),
    *_vary("compressed", _ODD_COMPRESSED | {"topk": None, "keys": 200_000}, tokens=(1, 24), dtype=("bf16",)),
    *_vary("sparse_grouped", _ODD_SELECTIONS, tokens=(1, 100), unit=(1,), shared=(False,), dtype=("bf16",)),
    *_vary("pool", {"tokens": 20_000}, tokens=(100,), dtype=_BOTH, every=(128,), overlap=(True,)),
    *_vary("pool", {"tokens": 100_000, "width": 96, "weighted": False}, dtype=_BOTH),
    *_vary("mla", {"heads": 20, "keys": 50_000}, tokens=(2, 8, 100), heads=_HEADS, latent=(128, 256)),
    *_vary(
        "mla", {"heads": 20, "keys": 50_000}, page=(1, 16, 256), dtype=(*_HALVES, "fp8"), keys=(5000, 500_000)
    ),
    *_vary("mla", {"heads": 4, "keys": 50_000}, dtype=("bf16", "fp8")),
    *_vary("mla", {"heads": 20, "keys": 200_000, "page": 64}, sequences=(7, 256)),
    *_vary("mla", _SPARSE, tokens=(1, 8, 100), heads=(4, 20, 128), unit=(16, 64), topk=(100,)),
    *_vary("mla", _SPARSE, page=(1, 256), dtype=(*_HALVES, "fp8")),
    *_vary("mla", _SPARSE | {"tokens": 1, "keys": 400_000, "page": 64}, sequences=(7, 256)),
    *_vary("indexer", {"tokens": 24, "heads": 40, "keys": 30_000}, tokens=(1, 8, 100), heads=(4, 20, 128)),
    *_vary(
        "indexer", {"tokens": 24, "heads": 40, "keys": 30_000}, width=(64, 96, 192), unit=(64,), page=(1, 256)
    ),
    *_vary("indexer", {"tokens": 1, "heads": 32, "keys": 500_000}, dtype=("f32", *_HALVES)),
    *_vary("indexer", {"tokens": 1, "heads": 32, "keys": 900_000, "page": 64}, sequences=(7, 256)),
    *_vary("conv", {"tokens": 5000, "channels": 7680}, dtype=("f32", *_HALVES), channels=(768,)),
    *_vary("gate", {"tokens": 5000, "heads": 40}, dtype=("f32", "bf16"), width=(96,)),
    *_vary("norm", {"tokens": 5000, "heads": 40}, dtype=("f32", "bf16"), width=(64, 192)),
    *_vary("write", {"tokens": 50_000}, dtype=("f32", "bf16", "fp8"), page=(1,)),
    *_vary("merge", {}, dtype=("f32", "bf16")),
    *_vary("projection", {"inputs": 2048, "outputs": 3840}, tokens=(1, 3, 8, 24, 100, 5000)),
    *_vary("projection", {"inputs": 2048, "outputs": 3840, "dtype": "bf16"}, tokens=(1, 8, 100, 1500)),
    *_vary("projection", {"tokens": 1500, "dtype": "bf16"}, inputs=(200,), outputs=(100,), dtype=("f16",)),
    *_vary("mlp", {}, tokens=(1, 8, 100, 1000)),
    *_vary("mlp", {"dtype": "bf16"}, tokens=(1, 3, 24, 100, 3000)),
    *_vary("mlp", {"width": 200, "hidden": 520, "dtype": "bf16"}, tokens=(5000,)),
    *_vary("experts", {}, tokens=(1, 100, 1000)),
    *_vary("experts", {"dtype": "bf16"}, tokens=(1, 8, 24, 100, 3000)),
    *_vary("experts", {"count": 160, "hidden": 192, "dtype": "bf16"}, tokens=(1, 500)),
    *_vary("adapter", {"tokens": 3000}, tokens=(1,), dtype=_BOTH, rank=(4, 128)),
    *_vary("activation", {"tokens": 3000}, tokens=(1,), dtype=_BOTH),
    *_vary("rms_norm", {"tokens": 10_000}, tokens=(1, 100), dtype=("f32", *_HALVES)),
    *_vary("rms_norm", {"tokens": 300_000, "width": 96}, dtype=_BOTH),
    *_vary("rope", {"tokens": 5000}, tokens=(1, 100), dtype=_BOTH, turned=(32,), interleaved=(True,)),
    *_vary("merged_streams", {"tokens": 1500}, tokens=(1, 40), dtype=_BOTH, count=(2,)),
    *_vary("gated_streams", {"tokens": 1500}, tokens=(1, 40), dtype=_BOTH),
    *_vary("routing", {"tokens": 5000}, tokens=(1, 5000), count=(24, 512)),
    *_vary("routing", {"softmax": False, "groups": 8}, tokens=(1, 5000)),
    *_vary("kda", _DROP_IN | {"tokens": 1500, "heads": 20}, tokens=(100,), per_head=(True,), sequences=(7,)),
    *_vary("kda_decode", _DROP_IN | {"heads": 20}, batch=(1, 256)),
    *_vary("conv", _DROP_IN | {"channels": 7680, "dtype": "bf16"}, tokens=(8, 5000)),
    *_vary("gate", _DROP_IN | {"heads": 40, "dtype": "bf16"}, tokens=(8, 5000)),
    *_vary("norm", _DROP_IN | {"heads": 40, "dtype": "bf16"}, tokens=(8, 5000)),
    *_vary("attention", _DROP_IN | {"heads": 20, "dtype": "bf16", "sequences": 7}, tokens=(100, 5000)),
    *_vary("mla", _DROP_IN | {"heads": 20, "page": 64, "dtype": "bf16", "sequences": 7}, keys=(500, 200_000)),
    *_vary("mla", _DROP_IN | _SPARSE | {"dtype": "bf16"}, tokens=(1, 100)),
    *(
        case
        for model in ("llama", "deepseek", "qwen3-next")
        for case in (
            *_vary("engine", {"model": model}, prompt=(20, 700)),
            *_vary("engine", {"model": model, "prompt": 40}, sequences=(24,)),
            *_vary("engine", {"model": model, "prompt": 40, "decode": True}, sequences=(1, 24)),
        )
    ),
]

_BACK = {"backward": True}
BACKWARD = [
    *_vary("kda", _BACK | {"tokens": 1500, "heads": 20}, tokens=(100,), heads=(4, 128), width=(64, 96, 192)),
    *_vary("kda", _BACK | {"tokens": 1500, "heads": 20}, sequences=(7, 256), dtype=("bf16",), gate=(300.0,)),
    *_vary("kda", _BACK | {"tokens": 1500, "heads": 20}, per_head=(True,), view=(True,)),
    *_vary("kda", _BACK | {"tokens": 50_000}, heads=(1, 4)),
    *_vary("attention", _BACK | {"tokens": 1500, "heads": 20}, tokens=(100,), heads=(1, 4), width=(64, 96)),
    *_vary(
        "attention", _BACK | {"tokens": 1500, "heads": 20}, sequences=(7, 256), dtype=_HALVES, view=(True,)
    ),
    *_vary(
        "mla", _BACK | {"tokens": 100, "heads": 20, "keys": 5000}, tokens=(1, 8), heads=(4, 40), page=(16,)
    ),
    *_vary("mla", _BACK | _SPARSE, tokens=(100,), heads=(4, 20, 128), unit=(64,), dtype=("bf16",)),
    *_vary("grouped", _BACK | _ODD_GROUPS | {"tokens": 1000, "keys": 1000}, dtype=_BOTH, key_heads=(1,)),
    *_vary("grouped", _BACK | _ODD_GROUPS | {"keys": 100}, tokens=(100,)),
    *_vary("compressed", _BACK | _ODD_COMPRESSED | {"tokens": 500, "keys": 5000}, dtype=_BOTH, topk=(None,)),
    *_vary("sparse_grouped", _BACK | _ODD_SELECTIONS | {"tokens": 300, "keys": 5000}, dtype=_BOTH),
    *_vary("pool", _BACK | {"tokens": 20_000}, dtype=_BOTH, overlap=(True,)),
    *_vary("projection", _BACK | {"inputs": 2048, "outputs": 3840}, tokens=(100, 1000)),
    *_vary("projection", _BACK | {"inputs": 2048, "outputs": 3840, "dtype": "bf16"}, tokens=(100, 1000)),
    *_vary("adapter", _BACK | {"tokens": 3000}, tokens=(100,), dtype=_BOTH, rank=(4, 128)),
    *_vary("activation", _BACK | {"tokens": 3000}, dtype=_BOTH),
    *_vary("rms_norm", _BACK | {"tokens": 10_000}, dtype=_BOTH, width=(96,)),
    *_vary("rope", _BACK | {"tokens": 5000}, dtype=_BOTH),
    *_vary("kda", _BACK | _DROP_IN | {"tokens": 1500, "heads": 20}, dtype=("bf16",)),
    *_vary("attention", _BACK | _DROP_IN | {"tokens": 1500, "heads": 20}, dtype=("bf16",)),
    *_vary("conv", _BACK | {"tokens": 5000, "channels": 7680}, dtype=("f32", "bf16")),
    *_vary("gate", _BACK | {"tokens": 5000, "heads": 40}, dtype=("f32", "bf16")),
    *_vary("norm", _BACK | {"tokens": 5000, "heads": 40}, dtype=("f32", "bf16")),
]

# The usual length, and ten times or more.
GROWTH = [
    *_vary("kda", {}, tokens=(2048, 20_480)),
    *_vary("kda", {"backward": True}, tokens=(4096,)),
    *_vary("mla", {"heads": 128}, keys=(8192, 81_920)),
    *_vary("attention", {"heads": 2}, tokens=(4096, 40_960)),
    *_vary("mla", {"tokens": 128, "heads": 64, "topk": 2048}, keys=(16_384, 65_536, 262_144)),
    *_vary("indexer", {}, keys=(16_384, 163_840)),
    *_vary("indexer", {"heads": 8, "keys": 131_072}, tokens=(4096,)),
]

SUITES = {"headline": HEADLINE, "training": TRAINING, "sweep": SWEEP, "backward": BACKWARD, "growth": GROWTH}
