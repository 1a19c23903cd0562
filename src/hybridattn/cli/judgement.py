"""Whether the patched model's logits are right.

In float32 they must be close to stock's. In 16 bits two right models drift apart as they get deeper, so
each is measured against the same weights run in float32, and ours may not be much further off than stock.
"""

from typing import Any, NamedTuple

import numpy as np

from hybridattn.cli.output import finite

TOLERANCES = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 5e-2}
_TIMES_STOCK_ERROR = 2.0
# Where a model chooses experts or keys, a near tie can go the other way in either run. That moves one token's
# logits by a third of their size, and those of the tokens after it a little.
_TIMES_STOCK_ERROR_WITH_CHOICES, _TOLERANCE_WITH_CHOICES = 3.0, 0.3

Logits = dict[str, np.ndarray]  # "prefill" and "decode" -> [batch, tokens, vocabulary]


class Exact(NamedTuple):
    """What the float32 run found."""

    logits: Logits
    makes_choices: bool  # of experts or keys


def judge(patched: Logits, stock: Logits, exact: Exact | None, tolerance: float) -> dict[str, Any]:
    """The `logits`, `judged_against`, `limits` and `agree` of a result."""
    logits: dict[str, dict[str, Any]] = {
        phase: {
            "relative_error": _errors(ours, stock[phase])["overall"],
            "same_top_token": float(np.mean(ours.argmax(-1) == stock[phase].argmax(-1))),
        }
        for phase, ours in patched.items()
    }
    if exact is None:
        agree = all(_within(found["relative_error"], tolerance) for found in logits.values())
        return {"logits": logits, "judged_against": "stock", "limits": {"overall": tolerance}, "agree": agree}
    for phase, found in logits.items():
        found["stock_error"] = _errors(stock[phase], exact.logits[phase])
        found["patched_error"] = _errors(patched[phase], exact.logits[phase])
    limits = _limits([found["stock_error"] for found in logits.values()], tolerance, exact.makes_choices)
    agree = all(
        _within(found["patched_error"][kind], limit)
        for found in logits.values()
        for kind, limit in limits.items()
    )
    return {"logits": logits, "judged_against": "float32", "limits": limits, "agree": agree}


def _limits(stock_errors: list[dict[str, Any]], tolerance: float, makes_choices: bool) -> dict[str, float]:
    if any(errors["overall"] is None for errors in stock_errors):  # Stock overflowed, so it sets no standard.
        return {"overall": tolerance}
    median, overall = (max(errors[kind] for errors in stock_errors) for kind in ("median", "overall"))
    if makes_choices:
        limit = _TIMES_STOCK_ERROR_WITH_CHOICES * overall
        return {"overall": max(limit, _TOLERANCE_WITH_CHOICES), "median": limit}
    # A trained model has a few tokens that are far more sensitive than the rest.
    return {"overall": max(_TIMES_STOCK_ERROR * overall, tolerance), "median": _TIMES_STOCK_ERROR * median}


def _within(error: float | None, limit: float) -> bool:
    return error is not None and error <= limit


def _errors(found: np.ndarray, expected: np.ndarray) -> dict[str, float | None]:
    """The relative RMS error of all tokens together, and of the median token."""
    compared = ~(np.isinf(expected) & (found == expected))  # Some models rule tokens out with -inf.
    found, expected = (np.where(compared, x, 0).astype(np.float64) for x in (found, expected))
    with np.errstate(invalid="ignore"):
        wrong, size = np.linalg.norm(found - expected, axis=-1), np.linalg.norm(expected, axis=-1) + 1e-30
        overall, median = np.linalg.norm(wrong) / np.linalg.norm(size), np.median(wrong / size)
    return {"overall": finite(float(overall)), "median": finite(float(median))}
