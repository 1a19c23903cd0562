"""PTX's number types in NumPy. Those that NumPy lacks are kept as their bits."""

import numpy as np
import torch

BITS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
TYPES = {
    **{f"{kind}{8 * size}": np.dtype(f"{code}{size}") for kind, code in zip("bus", "uui") for size in BITS},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **dict.fromkeys(["tf32", "f16x2", "bf16x2"], BITS[4]),
    **dict.fromkeys(["bf16", "e4m3x2"], BITS[2]),
    "e4m3": BITS[1],
    "pred": np.dtype(bool),
}
_NARROW = {"bf16": (torch.bfloat16, torch.uint16), "e4m3": (torch.float8_e4m3fn, torch.uint8)}


def parts_of(words, kind):
    """Splits words into numbers of that kind along a new last axis, as float64."""
    if kind == "tf32":
        return (words & np.uint32(0xFFFFE000)).view(np.float32)[..., None].astype(np.float64)
    parts = words[..., None].copy().view(TYPES[kind])
    if kind in _NARROW:
        return torch.from_numpy(parts).view(_NARROW[kind][0]).double().numpy()
    return parts.astype(np.float64)


def rounded(numbers, kind):
    """To the nearest number of a float kind."""
    if kind == "tf32":
        return (numbers.astype(np.float32).view(np.uint32) + 0x1000) & np.uint32(0xFFFFE000)
    if kind not in _NARROW:
        return numbers.astype(TYPES[kind])
    finite = numbers.clip(-448, 448) if kind == "e4m3" else numbers
    return torch.from_numpy(finite.copy()).to(_NARROW[kind][0]).view(_NARROW[kind][1]).numpy()


def joined(parts):
    """The reverse of `parts_of`, for bits."""
    return np.ascontiguousarray(parts).view(BITS[parts.itemsize * parts.shape[-1]])[..., 0]


def toward(target, numbers):
    """Rounds float64 to float32 in the direction of `target`, which is 0 or infinite."""
    nearest = numbers.astype(np.float32)
    overshot = np.where(numbers > target, nearest > numbers, nearest < numbers)
    return np.where(overshot, np.nextafter(nearest, np.float32(target)), nearest)
