"""Results that the next unit of work is likely to need again, within a budget of memory."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

from torch import Tensor

from ..engine.model import Engine

T = TypeVar("T")


def recall(
    engine: Engine, kind: str, key: Hashable, make: Callable[[], T], size: int, budget: int
) -> T:
    """`make()`, which takes `size` bytes. The least recently used of its kind make room first."""
    known = engine.cache.setdefault("recent", {}).setdefault(kind, {})
    if (entry := known.pop(key, None)) is None:
        while known and size + sum(taken for _, taken in known.values()) > budget:
            del known[next(iter(known))]
        entry = make(), size
    if size <= budget:
        known[key] = entry
    return entry[0]


def release(engine: Engine) -> None:
    """Between two calls, a user's process holds only the latest of each kind."""
    for known in engine.cache.get("recent", {}).values():
        for key in list(known)[:-1]:
            del known[key]


def nbytes(tensors: Mapping[Any, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())
