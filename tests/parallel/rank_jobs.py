"""What the ranks of a `RankPool` run."""

import os
from contextlib import suppress
from unittest import mock

import torch
import torch.distributed as dist
from support import differentiable, gradients, map_tensors, tensors_in
from torch.utils.checkpoint import checkpoint

import hybridattn
from hybridattn import distributed


def forward(name, inputs):
    return map_tensors(torch.Tensor.detach, getattr(distributed, name)(**inputs))


def both_passes(name, inputs, seeds):
    return forward(name, inputs), gradients(getattr(distributed, name), inputs, seeds)


def missing_gradients(name, inputs):
    inputs = differentiable(inputs)
    tensors_in(getattr(distributed, name)(**inputs))[0].sum().backward()
    return [key for key, x in inputs.items() if getattr(x, "requires_grad", False) and x.grad is None]


def bytes_sent(name, inputs):
    """The size of each message that this rank hands to a collective, forward and backward."""
    with (
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as scatter,
    ):
        tensors_in(getattr(distributed, name)(**differentiable(inputs)))[0].sum().backward()
    return [call.args[1].nbytes for call in gather.call_args_list + scatter.call_args_list]


def in_subgroup(members, name, inputs):
    group = dist.new_group(members)
    return forward(name, {**inputs, "group": group})


def header_device(backend):
    """Where the ranks of a group with this back end put their first message."""
    group, devices = dist.new_group(backend=backend), []

    def stop(_values, *, device):  # This machine may have no such device.
        devices.append(torch.device(device).type)
        raise InterruptedError

    with mock.patch.object(torch, "tensor", stop), suppress(InterruptedError):
        distributed.gather_keys(torch.ones(1, 2, 3), group=group)
    return devices


def select_and_attend(indexer, attention):
    indices = distributed.index_topk_decode(**indexer)
    return indices, distributed.sparse_mla_decode(indices=indices, **attention)


def indexer_loss(q, k, weights, cu_seqlens, sharded=True):
    keys, layout = distributed.gather_keys(k, cu_seqlens=cu_seqlens) if sharded else (k, {})
    indices = hybridattn.index_topk(q, keys, weights, 4, **layout)
    scores = hybridattn.index_scores(q, keys, weights, indices, **layout)
    return hybridattn.indexer_kl_loss(scores, q, keys, indices, scale=0.3, reduction="sum", **layout)


def indexer_gradients(inputs):
    return gradients(indexer_loss, inputs, [torch.ones(())])


def hybrid_stack(ops, x, taps):
    """Two checkpointed blocks of convolution, delta rule and MLA, under autocast."""

    def block(x):
        q, k, v = ops.causal_conv1d(x, taps)[0].unflatten(2, (3, 2, 8)).unbind(2)
        mixed = ops.kda(q, k, v, -k.sigmoid() / 9, v[..., 0].sigmoid(), qk_l2norm=True)[0].flatten(2)
        return x + ops.mla(x.unflatten(2, (3, 16)), mixed, scale=0.5, value_dim=16).flatten(2)

    with torch.autocast("cpu", torch.bfloat16):
        return checkpoint(block, checkpoint(block, x, use_reentrant=False), use_reentrant=False)


def stack_gradients(inputs, seeds):
    return gradients(lambda **tensors: hybrid_stack(distributed, **tensors), inputs, seeds)


def shard(tokens):
    return distributed.shard(tokens)


def die_or_train(inputs, dies, when):
    if dies and when == "before the call":
        os._exit(1)
    out, _ = distributed.kda(**differentiable(inputs))
    if dies:
        os._exit(1)
    out.sum().backward()
