"""Tries the neighbours of the tiles that a case uses, one change at a time."""

import sys
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from gpu_timing import measure, problem_of

from hybridattn.backends.triton.plans import forget_plans


def _neighbours(field, value):
    """Only these fields can change without the others following."""
    if field.endswith("stages"):
        return [other for other in (value - 1, value + 1) if other > 0]
    if field.endswith("warps") or field == "keys":
        least, most = (16, 128) if field == "keys" else (2, 16)
        return [other for other in (value // 2, value * 2) if least <= other <= most]
    return []


@contextmanager
def _intercepted(edit):
    """Passes every tiling that a Triton launcher chooses through `edit`."""
    with ExitStack() as undo:
        undo.callback(forget_plans)
        forget_plans()
        for name, module in list(sys.modules.items()):
            if name.startswith("hybridattn.ops.") and (choose := vars(module).get("choose_tiling")):
                edited = lambda *facts, choose=choose: edit(choose(*facts))  # noqa: E731
                undo.enter_context(patch.object(module, "choose_tiling", edited))
        yield


def changes_of(problem):
    """Each (field, old value, new value) that is worth a try."""
    used = []
    problem.run()  # This imports the launchers.
    with _intercepted(lambda tiling: used.append(tiling) or tiling):
        problem.run()
    # The layouts of a Gluon kernel are written for its own tiles.
    free = [tiling for tiling in used if not getattr(tiling, "on_hopper", False)]
    fields = {pair for tiling in free for pair in tiling._asdict().items()}
    return sorted((field, old, new) for field, old in fields for new in _neighbours(field, old))


def measure_change(problem, change, timed=True):
    field, old, new = change

    def edit(tiling):
        is_meant = getattr(tiling, field, None) == old and not getattr(tiling, "on_hopper", False)
        return tiling._replace(**{field: new}) if is_meant else tiling

    with _intercepted(edit):
        return measure(problem, timed=timed)


def compile_change(build, shape, change):
    problem = problem_of(build, shape)
    problem.run()
    measure_change(problem, change, timed=False)
