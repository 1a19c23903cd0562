"""Other CPU implementations. Each takes a problem's inputs, sets itself up and returns what to time.

Changes of layout happen during set-up, outside the timer. A name's first word is the library.
"""

import inspect
from functools import partial

import torch
from cases import SCALE
from torch.nn.functional import pad, scaled_dot_product_attention

from hybridattn.backends.cpu.target import BF16_DOT


def _onnx_runtime(node, inputs, outputs):
    import onnx.parser
    import onnxruntime

    def declared(tensors):
        return ", ".join(f"float{list(x.shape)} {name}" for name, x in tensors.items())

    header = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(
        f"{header} peer ({declared(inputs)}) => ({declared(outputs)}) {{ {node} }}"
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    for name, x in (inputs | outputs).items():
        bind = binding.bind_input if name in inputs else binding.bind_output
        bind(name, "cpu", 0, onnx.TensorProto.FLOAT, list(x.shape), x.data_ptr())

    def run(_alive=(inputs, outputs), out=outputs["o"]):
        session.run_with_iobinding(binding)
        return out

    return run


def linear_attention(q, k, v, g, beta, states=None):
    """With `states`, it updates them in place."""
    batch, _, heads, width = q.shape
    before = torch.zeros(batch, heads, width, width) if states is None else states
    outputs = {"o": torch.empty_like(v).flatten(2), "after": before.clone() if states is None else states}
    inputs = {name: x.flatten(2) for name, x in zip("qkvgb", (q, k, v, g, beta))} | {"before": before}
    attributes = f'q_num_heads={heads}, kv_num_heads={heads}, update_rule="gated_delta"'
    node = f"o, after = com.microsoft.LinearAttention <{attributes}> (q, k, v, before, g, b)"
    run, out = _onnx_runtime(node, inputs, outputs), outputs["o"].view_as(v)
    return lambda: (run(), out)[1]


def multi_head_attention(q, k, v):
    node = f"o = com.microsoft.MultiHeadAttention <num_heads={q.shape[2]}, unidirectional=1> (q, k, v)"
    inputs = {"q": q.flatten(2), "k": k.flatten(2), "v": v.flatten(2)}
    run = _onnx_runtime(node, inputs, {"o": torch.empty_like(inputs["v"])})
    return lambda: run().view_as(v)


def transformers_chunks(q, k, v, g, beta):
    from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention

    chunks = inspect.unwrap(chunk_kimi_delta_attention)
    return lambda: chunks(q, k, v, g, beta)[0]


def _fused_attention(library):
    if library == "torch":
        return partial(scaled_dot_product_attention, scale=SCALE)
    import zentorch  # noqa: F401

    return lambda q, k, v, is_causal=False: torch.ops.zentorch.zentorch_sdpa(
        q, k, v, 0.0, is_causal, scale=SCALE
    )[0]


def padded_attention(library, q, k, v):
    """Fused attention needs values as wide as keys."""
    attend, width = _fused_attention(library), v.shape[3]
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, pad(v, (0, k.shape[3] - width))))
    return lambda: attend(q, k, v, is_causal=True)[..., :width].transpose(1, 2)


def grouped_attention(q, k, v):
    """In decoding, a group's heads go in as the queries of one head, so that SDPA too reads a key once."""
    tokens, key_heads = q.shape[1], k.shape[2]
    queries, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    if tokens == 1:
        queries = queries.view(len(q), key_heads, -1, q.shape[3])
        return lambda: scaled_dot_product_attention(queries, k, v).reshape(q.shape)
    return lambda: scaled_dot_product_attention(queries, k, v, is_causal=True, enable_gqa=True).transpose(
        1, 2
    )


def _by_matmuls(q, rows):
    return (rows @ (q * SCALE).T).T.softmax(-1) @ rows[:, :512]


def latent_attention(library, q, kv, indices=None):
    """A query at a time with its heads as rows, over gathered keys if sparse. `library=None` uses matmuls."""
    fused, out = library and _fused_attention(library), q.new_empty(*q.shape[:3], 512)
    rows = kv[0] if indices is None else kv.new_empty(indices.shape[2], kv.shape[2])

    def run():
        for token, query in enumerate(q[0]):
            if indices is not None:
                torch.index_select(kv[0], 0, indices[0, token], out=rows)
            if fused:
                out[0, token] = fused(query[None, None], rows[None, None], rows[None, None])[0, 0, :, :512]
            else:
                out[0, token] = _by_matmuls(query, rows)
        return out

    return run


def scores_then_topk(library, q, k, weights):
    """It skips the causal mask, which would cost it more time."""
    if library == "zentorch":
        import zentorch  # noqa: F401
    multiply = torch.mm if library == "torch" else torch.ops.zentorch.zentorch_mm
    keys, weights = k[0].T.contiguous(), weights.to(q.dtype)

    def run():
        scores = [weight @ multiply(query, keys).relu_() for query, weight in zip(q[0], weights[0])]
        return torch.stack(scores).topk(2048, sorted=False).indices[None]

    return run


FLOAT32, BOTH = ["f32"], ["f32", "bf16"]
MATMUL = BOTH if BF16_DOT else FLOAT32  # Without those instructions, a bfloat16 matmul is 30 times slower.
# family -> name -> (set-up, dtypes)
PEERS = {
    "kda": {
        "onnxruntime LinearAttention": (linear_attention, FLOAT32),
        "transformers chunks": (transformers_chunks, FLOAT32),
    },
    "kda_decode": {"onnxruntime LinearAttention": (linear_attention, FLOAT32)},
    "attention": {
        "onnxruntime MultiHeadAttention": (multi_head_attention, FLOAT32),
        "torch SDPA": (partial(padded_attention, "torch"), BOTH),
        "zentorch SDPA": (partial(padded_attention, "zentorch"), BOTH),
    },
    "grouped": {"torch SDPA": (grouped_attention, BOTH)},
    "mla": {
        "torch matmuls": (partial(latent_attention, None), MATMUL),
        "torch SDPA": (partial(latent_attention, "torch"), BOTH),
        "zentorch SDPA": (partial(latent_attention, "zentorch"), BOTH),
    },
    "indexer": {
        "torch matmul + topk": (partial(scores_then_topk, "torch"), MATMUL),
        "zentorch matmul + topk": (partial(scores_then_topk, "zentorch"), MATMUL),
    },
}
