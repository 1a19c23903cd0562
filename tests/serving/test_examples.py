import runpy
from pathlib import Path

import pytest

import hybridattn
from hybridattn.cache import DeltaStore

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_the_tour_runs(capsys):
    run("kda_tour.py")
    assert "6. Two gates" in capsys.readouterr().out


def test_the_tour_fails_on_a_wrong_gate(monkeypatch):
    monkeypatch.setattr(hybridattn, "kda_gate", lambda raw, *_, **__: -raw.relu())
    with pytest.raises(AssertionError):
        run("kda_tour.py")


def test_batched_serving_runs(capsys):
    run("serve_batch.py")
    assert "request 5:" in capsys.readouterr().out


def test_batched_serving_fails_on_a_wrong_rollback(monkeypatch):
    monkeypatch.setattr(DeltaStore, "replay_drafts", lambda *_: None)
    with pytest.raises(SystemExit, match="differs from running alone"):
        run("serve_batch.py")
