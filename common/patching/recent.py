"""Results that the next unit of work is likely to need again, within a budget of memory."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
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


@contextmanager
def keeping(engine: Engine, packs: int) -> Iterator[None]:
    """For work that returns to the same prompts again and again."""
    usual, engine.kept_packs = engine.kept_packs, packs
    try:
        yield
    finally:
        engine.kept_packs = usual
        engine.cache.pop("recent", None)


def nbytes(tensors: Mapping[Any, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())
