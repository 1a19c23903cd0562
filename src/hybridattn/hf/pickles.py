"""Loading a pickled patched module. Pickles name `blank`, so it keeps its name and its place."""

from typing import Any

from transformers import PreTrainedModel

from hybridattn.hf.api import share_notices
from hybridattn.hf.batch.stack import Stack
from hybridattn.hf.kinds import patch_module
from hybridattn.hf.loss import FusedLoss
from hybridattn.hf.patches import install


def blank(stock_class: Any) -> Any:
    """An empty module of a stock class, which patches itself once it is given its state.

    Given a model in place of a class, it returns that model's loss, so that pickles need no second name.
    """
    if not isinstance(stock_class, type):
        return FusedLoss(stock_class)
    module: Any = object.__new__(stock_class)

    def load(state: dict[str, Any]) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        if isinstance(module, PreTrainedModel):
            install(module, Stack)
            share_notices(module)
        else:
            patch_module(module)

    vars(module)["__setstate__"] = load
    return module
