"""Each component's stiff directions, prompt by prompt: the rows of its quadratic model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..components import Component
from ..engine.model import Engine
from .coordinates import whitened_blocks
from .cotangents import principal
from .curvature import probes
from .restriction import Block, n_params
from .texts import Prompts

Components = tuple[Component, ...]

N_PROBES = 32
KEPT = 16  # of a group's directions. The rest are too many and too soft to matter
_BYTES = 1 << 29  # for one component's probes. A constant, as their number changes results


@dataclass(frozen=True)
class Directions:
    restriction: list[Block]
    rows: Float[Tensor, "group direction weight"]  # H is near the sum of their outer products


def stiff_directions(
    engine: Engine,
    texts: Prompts,
    group_of: Int[np.ndarray, "prompt"],
    wanted: Sequence[Components],
    seed: int,
) -> Directions:
    """Of the first of `wanted`. Those after it share the passes, and wait in the cache."""
    key = texts.key, tuple(group_of), seed, engine.max_rows
    waiting = engine.cache.get("directions", {}).get(key, {})
    if wanted[0] not in waiting:
        waiting.clear()
        waiting = dict(zip(wanted, _find(engine, texts, group_of, wanted, seed)))
        engine.cache["directions"] = {key: waiting}
    restriction, draws = waiting.pop(wanted[0])
    return Directions(restriction, torch.stack(list(map(_strongest, draws))))


def _find(
    engine: Engine,
    texts: Prompts,
    group_of: Int[np.ndarray, "prompt"],
    wanted: Sequence[Components],
    seed: int,
) -> list[tuple[list[Block], Float[Tensor, "group probe weight"]]]:
    """For as many as there is room for."""
    restrictions = whitened_blocks(engine, texts.sequences, wanted)
    n_groups = int(group_of.max()) + 1
    one_probe = 2 * n_groups * np.cumsum([max(1, n_params(each)) for each in restrictions])
    n_probes = int(np.clip(_BYTES // one_probe[0], 2, N_PROBES))
    restrictions = restrictions[: max(1, np.sum(one_probe * N_PROBES <= engine.cache_bytes // 2))]
    sizes = [n_groups * n_probes * n_params(each) for each in restrictions]
    parts = _zeros(engine, sum(sizes)).split(sizes)
    draws = [x.view(n_groups, n_probes, len(x) // n_groups // n_probes) for x in parts]
    for probe, index, g in probes(engine, texts, group_of, restrictions, principal, n_probes, seed):
        draws[index][:, probe] += g
    return list(zip(restrictions, draws))


def _zeros(engine: Engine, size: int) -> Tensor:
    """In the same memory each time: glibc seldom finds room for a large tensor in a freed one."""
    room = engine.cache.setdefault("room for probes", {})
    if len(room.get("flat", ())) < size:
        room.clear()
        room["flat"] = torch.empty(size, dtype=torch.bfloat16, device=engine.device)
    return room["flat"][:size].zero_()


def _strongest(draws: Float[Tensor, "probe weight"]) -> Float[Tensor, "direction weight"]:
    draws = draws.float() / len(draws) ** 0.5
    mixtures = torch.linalg.eigh((draws @ draws.T).double()).eigenvectors
    return mixtures[:, -KEPT:].T.float() @ draws
