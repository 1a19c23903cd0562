"""What the layers read from their arguments, and the checks that they make before they write anything."""

from torch import Tensor

from hybridattn.cache import DeltaSpec, KeyValueSpec, LatentSpec, LayerCache
from hybridattn.cache.states import CachedRows
from hybridattn.mixers import RowState
from hybridattn.nn.rotary import default_positions
from hybridattn.ops.common import checks


def check_sizes(**sizes: int | None) -> None:
    for name, size in sizes.items():
        if size is not None:
            checks.positive(name, size)


def count_key_heads(heads: int, key_heads: int | None) -> int:
    if key_heads is not None and heads % key_heads:
        raise ValueError(f"heads is {heads}, which is no multiple of the {key_heads} key_heads")
    return key_heads or heads


def check_inputs(
    x: Tensor,
    hidden_size: int,
    spec: DeltaSpec | KeyValueSpec | LatentSpec,
    cache: LayerCache | None,
    cu_seqlens: Tensor | None,
) -> None:
    batch, tokens, _ = checks.leading("x", x, "B,T,hidden_size")
    if cache is not None:
        if not isinstance(cache, LayerCache):
            raise TypeError(f"cache must be batch.layer(index), not a {type(cache).__name__}")
        if cu_seqlens is not None:
            raise ValueError("cu_seqlens cannot go with a cache, whose batch has its own")
        # Dynamo cannot trace a dataclass's `!=` once its sizes are symbolic.
        held = cache.store.spec
        if type(held) is not type(spec) or any(
            getattr(held, key) != size for key, size in vars(spec).items()
        ):
            raise ValueError(f"cache holds a {held}, but this layer needs a {spec}")
        batch, tokens = cache.batch.tokens.shape
    device = x.device if cache is None else cache.batch.tokens.device
    checks.expect("x", x, (batch, tokens, hidden_size), checks.FLOATS, device)
    checks.count_sequences(batch, cu_seqlens, device)


def positions_of(
    x: Tensor, cache: LayerCache | None, cu_seqlens: Tensor | None, given: Tensor | None
) -> Tensor:
    if given is None:
        return default_positions(x, cu_seqlens) if cache is None else cache.batch.positions
    rows = checks.leading("positions", given, "B,T", checks.INDICES)[0]
    checks.expect("positions", given, (1 if rows == 1 else len(x), x.shape[1]), checks.INDICES, x.device)
    return given


def rows_of(x: Tensor, cache: LayerCache | None, cu_seqlens: Tensor | None) -> RowState:
    return RowState.uncached(cu_seqlens, x.shape[1]) if cache is None else CachedRows(cache)
