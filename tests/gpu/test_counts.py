"""The simulator's counts, on kernels whose counts are known, and the command that prints them."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from ahead_of_time import in_compiling_process
from simulator.launch import run_launch, simulated
from simulator.program import Program
from support import kda_inputs, sparse_inputs

import hybridattn

# Block n loops `trips[n]` times. The count reaches the loop through shared memory, as a reduction's would.
PTX = """
.entry loop(.param .u64 loop_param_0, .param .u64 loop_param_1, .param .u64 loop_param_2) {
    ld.param.b64 %rd1, [loop_param_0];
    mad.wide.u32 %rd2, %ctaid.x, 4, %rd1;
    ld.global.b32 %r1, [%rd2];
    setp.eq.s32 %p1, %r1, 0;
    @%p1 ret;
    mad.lo.s32 %r2, %tid.x, 4, global_smem;
    st.shared.b32 [%r2], %r1;
    ld.shared.b32 %r3, [%r2];
    ld.param.b64 %rd3, [loop_param_1];
    mad.wide.u32 %rd4, %tid.x, 16, %rd3;
    setp.lt.s32 %p2, %tid.x, 40;
$again:
    @%p2 ld.global.v4.b32 {%r4, %r5, %r6, %r7}, [%rd4];
    mov.b32 %r8, 0;
    mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
        {%r9, %r10, %r11, %r12}, {%r4, %r5, %r6, %r7}, {%r8, %r8}, {%r8, %r8, %r8, %r8};
    mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32
        {%r9, %r10, %r11, %r12}, {%r4, %r5, %r6, %r7}, {%r8, %r8}, {%r8, %r8, %r8, %r8};
    sub.s32 %r3, %r3, 1;
    setp.gt.s32 %p3, %r3, 0;
    @%p3 bra $again;
    ld.param.b64 %rd5, [loop_param_2];
    mad.wide.u32 %rd6, %tid.x, 4, %rd5;
    st.global.b32 [%rd6], %r8;
    ret;
}"""


def launch_loop(trips, sampled):
    tensors = {"trips": trips.int(), "rows": torch.zeros(40, 4), "out": torch.ones(64)}
    metadata, addresses = SimpleNamespace(num_warps=2, shared=256), [x.data_ptr() for x in tensors.values()]
    return run_launch(Program(PTX), metadata, addresses, tensors, len(trips), sampled), tensors["out"]


@pytest.mark.parametrize("sampled", [False, True])
def test_counts_are_exact(sampled):
    counts, out = launch_loop(torch.tensor([3, 0, 2]), sampled)
    assert (counts.blocks, counts.simulated_blocks, counts.writing_blocks) == (3, 3, 2)
    assert counts.read == {"trips": 3 * 4, "rows": 5 * 40 * 16}
    assert counts.written == {"out": 2 * 64 * 4}
    assert counts.uncached_bytes == 3 * 4 + 40 * 16 + 64 * 4
    assert counts.tensor_flops == 5 * 2 * (2 * 16 * 8 * 16 + 2 * (2 * 16 * 8 * 8))
    assert counts.instructions == 2 * (3 * 5 + 2 * 10 + 5 * 6)
    assert out.tolist() == [float(sampled)] * 64


def test_a_sample_scales_up_to_idle_blocks_and_to_growing_ones(monkeypatch):
    monkeypatch.setattr("simulator.sampling._EFFORT", 500)
    index = torch.arange(4096)
    counts, _ = launch_loop(index % 8 == 5, sampled=True)
    assert counts.simulated_blocks < 500
    assert counts.writing_blocks == 512
    counts, _ = launch_loop(1 + index // 256, sampled=True)
    assert counts.simulated_blocks < 500
    assert counts.read["rows"] == 4096 * 8.5 * 40 * 16


def count_whole_and_sampled(op):
    """A small call's launches that use tensor cores, with every instruction run and with a slice of them."""
    torch.manual_seed(0)
    inputs = {
        "kda": kda_inputs((1, 40), heads=1, key_dim=128, value_dim=128, dtype=torch.bfloat16),
        "sparse_mla": sparse_inputs(
            (1, 2), [90], 70, latent=512, rope=64, page_size=16, dtype=torch.bfloat16
        ),
    }[op]
    found = []
    for sampled in (False, True):
        with simulated(90, sampled=sampled) as launches:
            getattr(hybridattn, op)(**inputs, backend="triton")
        found.append([launch for launch in launches if launch.tensor_flops])
    return found


@pytest.mark.parametrize("op", ["kda", "sparse_mla"])
def test_skipping_instructions_changes_no_count_of_a_compiled_kernel(op):
    whole, sampled = in_compiling_process(90, count_whole_and_sampled, op)
    assert whole and sampled == whole


def count_busy_blocks(batch, tokens, heads):
    """Of latent attention over 8,192 keys, the blocks that multiply."""
    q, kv = torch.zeros(batch, tokens, heads, 576).bfloat16(), torch.zeros(1, 8192, 576).bfloat16()
    with simulated(90, sampled=True) as launches:
        hybridattn.mla(q, kv.expand(batch, -1, -1), scale=0.1, backend="triton")
    return sum(launch.writing_blocks for launch in launches if launch.tensor_flops)


@pytest.mark.parametrize(("batch", "tokens", "heads"), [(4, 1, 16), (4, 1, 128), (1, 32, 16)])
def test_a_small_batch_fills_the_gpu(batch, tokens, heads):
    assert in_compiling_process(90, count_busy_blocks, batch, tokens, heads) >= 128


def test_the_command_counts_a_compiled_kernel_at_its_full_size():
    script = Path(__file__).parents[2] / "benchmarks" / "gpu_counts.py"
    command = [sys.executable, script, "--launches", "--match", "^norm tokens=8192 heads=64$"]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    header, row = (next(x for x in lines if x.startswith(start)) for start in ("| Case", "| `norm tokens"))
    cells = dict(zip(header.split(" | "), row.split(" | "), strict=True))
    assert cells["Least MB"] == cells["MB uncached"] == f"{3 * 8192 * 64 * 128 * 2 / 1e6:.0f}"
    assert cells["Tensor GFLOP"] == "0"
