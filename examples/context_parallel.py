"""Trains one packed batch across processes, and compares it with one process.

    torchrun --nproc-per-node 2 examples/context_parallel.py

Exits non-zero on a mismatch. Uses NCCL where every rank has a GPU, and gloo otherwise.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

import hybridattn
from hybridattn import distributed
from hybridattn.testing.accuracy import relative_error

HIDDEN, HEADS, WIDTH, LATENT = 64, 2, 32, 48
TOLERANCE = 1e-4


class HybridBlock(nn.Module):
    """A KDA layer, then an MLA layer. `ops` is `hybridattn` or `hybridattn.distributed`."""

    def __init__(self):
        super().__init__()
        self.to_qkv = nn.Linear(HIDDEN, 3 * HEADS * WIDTH)
        self.taps = nn.Parameter(torch.randn(3 * HEADS * WIDTH, 4) / 2)
        self.to_gate = nn.Linear(HIDDEN, HEADS * WIDTH)
        self.a_log = nn.Parameter(torch.full((HEADS,), -5.0))  # Slow decay: far ranks matter.
        self.to_beta = nn.Linear(HIDDEN, HEADS)
        self.to_query = nn.Linear(HEADS * WIDTH, HEADS * LATENT)
        self.to_latent = nn.Linear(HEADS * WIDTH, LATENT)

    def forward(self, ops, x, cu_seqlens):
        qkv, _ = ops.causal_conv1d(self.to_qkv(x), self.taps, cu_seqlens=cu_seqlens)
        q, k, v = qkv.unflatten(2, (3, HEADS, WIDTH)).unbind(2)
        g = hybridattn.kda_gate(self.to_gate(x).unflatten(2, (HEADS, WIDTH)), self.a_log)
        x, _ = ops.kda(q, k, v, g, self.to_beta(x).sigmoid(), qk_l2norm=True, cu_seqlens=cu_seqlens)
        x = x.flatten(2)
        query, latent = self.to_query(x).unflatten(2, (HEADS, LATENT)), self.to_latent(x)
        if ops is distributed:
            return distributed.mla(query, latent, scale=1.0, value_dim=LATENT, cu_seqlens=cu_seqlens)
        lengths = cu_seqlens.diff().tolist()
        sequences = zip(query.split(lengths, 1), latent.split(lengths, 1))
        return torch.cat([hybridattn.mla(*rows, scale=1.0, value_dim=LATENT) for rows in sequences], 1)


def output_and_gradients(block, ops, x, cu_seqlens):
    out = block(ops, x, cu_seqlens)
    return out.detach(), torch.autograd.grad(out.square().sum(), list(block.parameters()))


def main():
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    torch.manual_seed(0)  # The same weights and tokens on every rank.
    with torch.device("cuda" if on_gpus else "cpu"):
        block, x, cu_seqlens = HybridBlock(), torch.randn(1, 301, HIDDEN), torch.tensor([0, 40, 270, 301])

    out, gradients = output_and_gradients(block, distributed, distributed.shard(x), cu_seqlens)
    for gradient in gradients:
        dist.all_reduce(gradient)  # Each rank has the part that its own tokens cause.

    whole_out, whole_gradients = output_and_gradients(block, hybridattn, x, cu_seqlens)
    out_error = relative_error(out, distributed.shard(whole_out))
    gradient_error = torch.tensor(list(map(relative_error, gradients, whole_gradients))).max()
    matches = bool(out_error <= TOLERANCE and gradient_error <= TOLERANCE)
    print(
        f"rank {dist.get_rank()}: {out.shape[1]} tokens, output error {out_error:.1e}, "
        f"gradient error {gradient_error:.1e}: {'matches' if matches else 'DIFFERS FROM'} one process\n",
        end="",
    )
    dist.destroy_process_group()
    return 0 if matches else 1


if __name__ == "__main__":
    sys.exit(main())
