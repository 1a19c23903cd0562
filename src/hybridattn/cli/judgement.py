"""Whether the patched model's logits are right.

In float32 they must be close to stock's. In 16 bits two right models drift apart as they get deeper, so
each is measured against the same weights run in float32, and ours may not be much further off than stock.
"""

from typing import Any

import numpy as np

from hybridattn.cli.output import finite

# Both runs round at every layer, and a near tie may send a token to another expert or key.
TOLERANCES = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 5e-2}
TIMES_STOCK_ERROR = 2.0

Logits = dict[str, np.ndarray]  # "prefill" and "decode" -> [batch, tokens, vocabulary]


def judge(patched: Logits, stock: Logits, exact: Logits | None, tolerance: float) -> dict[str, Any]:
    """The `logits`, `judged_against` and `agree` of a result. `exact` is from the float32 run, if any."""
    logits: dict[str, dict[str, Any]] = {
        phase: {
            "relative_error": _errors(ours, stock[phase])["overall"],
            "same_top_token": float(np.mean(ours.argmax(-1) == stock[phase].argmax(-1))),
        }
        for phase, ours in patched.items()
    }
    if exact is None:
        agree = all(_within(found["relative_error"], tolerance) for found in logits.values())
        return {"logits": logits, "judged_against": "stock", "agree": agree}
    for phase, found in logits.items():
        found["stock_error"] = _errors(stock[phase], exact[phase])
        found["patched_error"] = _errors(patched[phase], exact[phase])
    limits = _limits([found["stock_error"] for found in logits.values()], tolerance)
    agree = all(
        _within(found["patched_error"][kind], limit)
        for found in logits.values()
        for kind, limit in limits.items()
    )
    return {"logits": logits, "judged_against": "float32", "agree": agree}


def _limits(stock_errors: list[dict[str, Any]], tolerance: float) -> dict[str, float]:
    if any(errors["overall"] is None for errors in stock_errors):  # Stock overflowed, so it sets no standard.
        return {"overall": tolerance}
    limits = {
        kind: TIMES_STOCK_ERROR * max(errors[kind] for errors in stock_errors)
        for kind in ("median", "overall")
    }
    # One token that a near tie sent to another expert can outweigh all others, in either run.
    return {**limits, "overall": max(limits["overall"], tolerance)}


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
