"""Benchmark problems for what lies above the ops: the engine, and an op's problem through a drop-in."""

import copy
from functools import lru_cache
from itertools import count

import torch
from problem import DTYPES, Problem

import hybridattn
from hybridattn.compat import fla, flash_mla
from hybridattn.testing.accuracy import relative_error

# Wider than in `model_sweep`, so that the weights do not fit in a cache.
_MODEL_SIZES = {"hidden_size": 1280, "intermediate_size": 3456, "vocab_size": 32_000}
_LONGEST_ANSWER, _CHECKED = 1000, 4


@lru_cache(1)
def _models(name, dtype):
    """A model for the engine, and a stock copy in float32."""
    from model_sweep import MODELS, Preset, loading

    model_type, config = MODELS[name]
    model = loading.build_preset(Preset(name, model_type, config | _MODEL_SIZES, 0), DTYPES[dtype]).eval()
    return model, copy.deepcopy(model).float()


def engine(model="llama", sequences=1, prompt=100, decode=False, dtype="bf16"):
    """All prompts up to their first token, or one decode step behind them. The limit counts only weights."""
    from model_sweep import LARGEST_ERROR
    from whole_models import count_weights

    served, stock = _models(model, dtype)
    pages = sequences * (prompt + _LONGEST_ANSWER + 128) // 64
    engine = hybridattn.Engine(served, max_sequences=sequences, pages=pages, page_size=64)
    prompts, namespaces = torch.randint(stock.config.vocab_size, (sequences, prompt)).tolist(), count()

    def start(new_tokens):
        """Returns the first few requests, which keep their logits. A new namespace reuses no prefix."""
        options = {"max_new_tokens": new_tokens, "eos_token_id": [], "namespace": next(namespaces)}
        requests = [engine.submit(x, output_logits=n < _CHECKED, **options) for n, x in enumerate(prompts)]
        while not all(request.tokens or request.error for request in requests):
            engine.step()
        return requests[:_CHECKED]

    def step():
        engine.step()
        assert answering[0].finish_reason is None, "the answer ended before its timing did"
        return answering

    def error(requests):
        ids = torch.tensor([request.prompt + request.tokens[:-1] for request in requests])
        found = torch.stack([request.logits[-1] for request in requests])
        return relative_error(found, stock(ids, logits_to_keep=1).logits[:, 0])

    answering, tokens = start(_LONGEST_ANSWER) if decode else None, sequences * (1 if decode else prompt)
    used, read, head = count_weights(served, tokens)
    return Problem(
        step if decode else lambda: start(1),
        error,
        2 * (used * tokens + head * sequences),
        (read + head) * served.dtype.itemsize,
        uses_bf16_dot=dtype == "bf16",
        tolerance=LARGEST_ERROR[str(served.dtype).removeprefix("torch.")],
    )


FAMILIES = [engine]


def _delta_rule(q, k, v, g, beta, cu_seqlens):
    chunked = fla.chunk_kda if g.ndim == 4 else fla.chunk_gated_delta_rule
    return chunked(q, k, v, g, beta, output_final_state=True, cu_seqlens=cu_seqlens)[0]


def _delta_step(states, **tokens):
    return fla.fused_recurrent_kda(**tokens, initial_state=states, output_final_state=True)[0]


def _latent_attention(q, kv, scale, indices=None, page_table=None, seq_lens=None, **_):
    if indices is not None:
        return flash_mla.flash_mla_sparse_fwd(q[0], kv[0, :, None], indices[0, :, None], scale)[0][None]
    cache = kv[:, :, None], page_table, seq_lens, 512, *flash_mla.get_mla_metadata()
    return flash_mla.flash_mla_with_kvcache(q, *cache, softmax_scale=scale, causal=True)[0]


def _packed_attention(q, k, v, cu_seqlens, cu_seqlens_k):
    lengths = cu_seqlens, cu_seqlens_k, q.shape[1], k.shape[1]
    return flash_mla.flash_attn_varlen_func(q[0], k[0], v[0], *lengths, causal=True)[0][None]


# family -> the drop-in's call on a problem's inputs and layout
DROP_INS = {
    "kda": _delta_rule,
    "kda_decode": _delta_step,
    "conv": lambda x, weight: fla.causal_conv1d(x, weight, activation="silu")[0],
    "gate": lambda raw, a_log, dt_bias: fla.fused_kda_gate(raw, a_log, dt_bias.flatten()),
    "norm": lambda x, gate, weight: fla.rms_norm_gated(x, gate, weight, None, "sigmoid", eps=1e-6),
    "mla": _latent_attention,
    "attention": _packed_attention,
}
