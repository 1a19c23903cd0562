"""Wrote the files beside it, which every later version must open.

They come from version 0.1.0 (commit cd39300), so run this only with that version on the path:

    git worktree add ../released cd39300 && PYTHONPATH=../released/src python tests/stored/write_files.py
"""

import gzip
import sys
from pathlib import Path

import torch
import transformers

import hybridattn
from hybridattn.nn import IndexerConfig, KimiDeltaAttention, MultiHeadLatentAttention

FOLDER = Path(__file__).parent
HIDDEN, VOCAB, PROMPT = 8, 16, 10

_MLA = {"heads": 2, "latent_dim": 6, "nope_dim": 4, "rope_dim": 2, "value_dim": 3}
LAYERS = {
    "kda": lambda: KimiDeltaAttention(HIDDEN, heads=2, head_dim=4),
    "kda with full gates": lambda: KimiDeltaAttention(
        HIDDEN, heads=2, head_dim=4, lower_bound=-5.0, low_rank_gates=False
    ),
    "mla": lambda: MultiHeadLatentAttention(HIDDEN, **_MLA),
    "gated mla": lambda: MultiHeadLatentAttention(HIDDEN, **_MLA, query_rank=5, bias=True, output_gate=True),
    "dsa": lambda: MultiHeadLatentAttention(
        HIDDEN, **_MLA, query_rank=5, indexer=IndexerConfig(heads=16, head_dim=4, topk=4)
    ),
}

_COMMON = {"vocab_size": VOCAB, "hidden_size": HIDDEN, "intermediate_size": 8, "num_hidden_layers": 2}
_COMMON |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
_COMMON |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_LATENT = {"kv_lora_rank": 6, "q_lora_rank": 5, "qk_nope_head_dim": 4, "qk_rope_head_dim": 2, "v_head_dim": 3}
_DENSE = {"mlp_layer_types": ["dense", "dense"]}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_GATED = {**_HYBRID, "linear_key_head_dim": 4, "linear_value_head_dim": 6}
_GATED |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
MODELS = {
    "kimi_linear": {
        **_LATENT,
        **_DENSE,
        **_HYBRID,
        "q_lora_rank": None,
        "linear_head_dim": 4,
        "linear_num_heads": 2,
    },
    "olmo_hybrid": _GATED,
    "qwen3_next": {**_GATED, "head_dim": 8, "mlp_only_layers": [0, 1]},
    "qwen3_5_text": {**_GATED, "head_dim": 32},
    "deepseek_v3": {**_LATENT, "first_k_dense_replace": 2},
    "deepseek_v32": {**_LATENT, **_DENSE, "index_topk": 4, "index_head_dim": 4, "index_n_heads": 24},
}


def save(name, content):
    with gzip.GzipFile(FOLDER / f"{name}.pt.gz", "wb", mtime=0) as file:
        torch.save(content, file)


def layers():
    x, stored = torch.randn(2, 9, HIDDEN), {}
    for name, make in LAYERS.items():
        layer = make()
        stored[name] = {"state_dict": layer.state_dict(), "x": x, "output": layer(x)}
    return stored


def fp8_rows():
    latent, rope = torch.randn(8, 256) * torch.logspace(-2, 2, 8)[:, None], torch.randn(8, 16)
    cache = torch.zeros(2, 4, hybridattn.fp8_row_bytes(256, 16), dtype=torch.uint8)
    hybridattn.write_cache(cache, (latent, rope), torch.arange(8))
    q = torch.randn(1, 1, 2, 272) / 100
    layout = {
        "page_table": torch.tensor([[1, 0]]),
        "seq_lens": torch.tensor([8]),
        "value_dim": 256,
        "scale": 0.1,
    }
    output = hybridattn.mla(q, cache, **layout)
    return {"latent": latent, "rope": rope, "cache": cache, "q": q, "layout": layout, "output": output}


def patched_model(name):
    config = transformers.CONFIG_MAPPING[name](**_COMMON, **MODELS[name])
    model = hybridattn.patch(transformers.AutoModelForCausalLM.from_config(config).eval())
    ids = torch.randint(2, VOCAB, (2, PROMPT + 3))
    return {"model": model, "ids": ids, "logits": model(ids).logits, "cache": model(ids[:, :PROMPT]).cache}


if __name__ == "__main__":
    if not (Path(hybridattn.__file__).parent / "hf" / "layer.py").exists():
        sys.exit("put version 0.1.0 on the path")
    torch.manual_seed(0)
    with torch.no_grad():
        save("layers", layers())
        save("fp8_rows", fp8_rows())
        for model_type in MODELS:
            save(model_type, patched_model(model_type))
