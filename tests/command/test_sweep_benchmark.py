"""The CPU sweep's own logic, rehearsed on tiny shapes. Its times mean nothing here."""

import importlib
import inspect
from pathlib import Path

import pytest
import torch
from support import without

TINY = {"tokens": 70, "keys": 2500, "sequences": 1, "heads": 4, "key_heads": 2}
TINY |= {"channels": 32, "hidden": 32, "outputs": 32}


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    with torch.no_grad():
        yield importlib.import_module


def test_each_kind_of_case_runs_and_its_check_can_fail(load, monkeypatch):
    cases, suites, run = load("cases"), load("suites"), load("run")
    monkeypatch.setattr(load("interface_cases"), "_MODEL_SIZES", {"hidden_size": 160, "vocab_size": 64})
    kinds = {}
    for _, family, shape in suites.SWEEP + suites.BACKWARD:
        variant = {name: True for name in ("backward", "drop_in") if name in shape}
        taken = (
            inspect.signature(cases.FAMILIES[family]).bind(**without(shape, *variant)).signature.parameters
        )
        tiny = {name: size for name, size in TINY.items() if name in taken}
        kinds.setdefault((family, *variant), shape | tiny)
    assert {family for family, *_ in kinds} == set(cases.FAMILIES)
    for (family, *_), shape in kinds.items():
        problem = cases.build(family, **shape)
        result, bound = (
            problem.run(),
            problem.tolerance or run.tolerance(family, shape.get("dtype", "f32"), True),
        )
        assert problem.error(result) <= bound, (family, shape)
        if isinstance(result, torch.Tensor):
            assert problem.error(-result) > bound, (family, shape)


def test_the_ranking_lists_what_is_under_its_bar_worst_first(load):
    common = {"family": "kda", "shape": {}, "machine": "a CPU", "threads": 2, "bound": "memory"}
    common |= {"peak_flops": 1e9, "bandwidth": 1e9}
    rows = [
        {"case": name, "seconds": seconds, "limit_seconds": share * seconds, **common}
        for name, seconds, share in [
            ("good", 1, 0.6),
            ("fair", 1, 0.4),
            ("poor", 1, 0.3),
            ("short", 1e-4, 0.1),
        ]
    ]
    for suite, listed in [("sweep", ["poor", "fair"]), ("backward", ["short", "poor"])]:
        text = load("sweep_tables").ranking(suite, rows)
        assert text.split("`")[3::2] == listed
        assert text.count("a CPU, 2 threads") == 2
