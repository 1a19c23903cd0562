"""`hybridattn check`."""

import json

import pytest
import torch
from typer.testing import CliRunner

import hybridattn
from hybridattn.backends.cpu import target
from hybridattn.cli import app, check_blocks, self_check

NOT_KERNELS = {"Engine", "Summary", "cache", "distributed", "fp8_row_bytes", "indexer_kl_loss", "nn"}
NOT_KERNELS |= {"BetaLogits", "RawGate"}
NOT_KERNELS |= {"latent_attention"}  # It calls `attention` or `mla`.


RECORDS = {"RecentRows", "BetaLogits", "RawGate"}


def check(*arguments):
    return CliRunner().invoke(app, ["check", *arguments], catch_exceptions=False, env={"COLUMNS": "200"})


@pytest.fixture
def only_the_norm(monkeypatch):
    every_case = self_check.cases
    monkeypatch.setattr(self_check, "block_cases", lambda _: [])
    monkeypatch.setattr(
        self_check, "cases", lambda dtype: [c for c in every_case(dtype) if c.op == "gated_rms_norm"]
    )


def test_every_op_passes_on_the_cpu(capsys):
    finished = check("--backend", "cpu", "--dtype", "float32", "--json")
    result = json.loads(finished.stdout)
    assert (finished.exit_code, result["passed"]) == (0, True)
    checked = {row["op"] for row in result["devices"][0]["results"]}
    assert checked >= {name for name in hybridattn.__all__ if "patch" not in name} - NOT_KERNELS - RECORDS
    assert checked >= {"linear", "mlp", "mix_experts", "route", "add_low_rank", "rms_norm", "rotate"}
    self_check.show(result)
    assert target.describe() in capsys.readouterr().out


def wrong_gradient(out):
    return out.detach() + 1.01 * (out - out.detach())


def one_wrong_element(out):
    """Too little for the RMS error to show."""
    gap = torch.zeros_like(out)
    gap.view(-1)[out.abs().argmin()] = 5e-6 * out.detach().norm()
    return out + gap


def crash(out):
    raise RuntimeError("[/no] such kernel")


@pytest.mark.parametrize(
    ("fault", "message", "count"),
    [
        (lambda out: out + 1e-3, "FAILED gated_rms_norm, forward, float32: error", 1),
        (one_wrong_element, "FAILED gated_rms_norm, forward, float32: error 5.0e-06", 1),
        (wrong_gradient, "FAILED gated_rms_norm, backward, float32: error 1.0e-02", 1),
        (lambda out: out * torch.nan, "not finite", 2),
        (crash, "RuntimeError: [/no] such kernel", 2),
    ],
)
def test_a_faulty_kernel_is_found(monkeypatch, only_the_norm, fault, message, count):
    norm = hybridattn.gated_rms_norm

    def faulty(*, backend, **inputs):
        out = norm(**inputs, backend=backend)
        return out if backend == "reference" else fault(out)

    monkeypatch.setattr(hybridattn, "gated_rms_norm", faulty)
    finished = check("--backend", "cpu", "--dtype", "float32")
    assert finished.exit_code == 1
    assert message in finished.stdout and f"{count} of 2 checks FAILED" in finished.stdout


def test_a_faulty_kernel_of_the_rest_of_a_model_is_found(monkeypatch):
    mix_experts = check_blocks.mix_experts
    monkeypatch.setattr(self_check, "cases", lambda _: [])
    monkeypatch.setattr(check_blocks, "mix_experts", lambda **inputs: 1.02 * mix_experts(**inputs))
    finished = check("--backend", "cpu", "--json")
    failed = [row for row in json.loads(finished.stdout)["devices"][0]["results"] if not row["passed"]]
    assert finished.exit_code == 1
    assert [row["op"] for row in failed] == ["mix_experts, one token", "mix_experts"] * 3
    assert [row["error"] for row in failed] == pytest.approx([0.02] * 6, rel=0.1)


def test_a_back_end_without_a_device_is_reported_and_not_passed(monkeypatch, only_the_norm):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    finished = check("--no-gradients", "--dtype", "float32")
    assert finished.exit_code == 0 and "Back end triton was not checked" in finished.stdout
    finished = check("--backend", "triton")
    assert finished.exit_code == 2 and "not available" in finished.stderr
