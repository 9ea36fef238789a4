"""Each component's stiff directions: the rows of its quadratic model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.optimize import isotonic_regression
from torch import Tensor

from ..components import Component
from ..engine.model import Engine
from .coordinates import whitened_blocks
from .cotangents import gaussian, principal
from .curvature import probes
from .restriction import Block, n_params
from .texts import Prompts, Texts

Components = tuple[Component, ...]

N_PROBES, N_CORPUS_PROBES = 32, 8
KEPT = 16  # of a group's directions. The rest are too many and too soft to matter
_PARTS = 8  # of a corpus's sample, each of which is held out in turn
_BYTES = 1 << 29  # for one component's probes. A constant, as their number changes results


@dataclass(frozen=True)
class Directions:
    restriction: list[Block]
    # H is near the sum of their outer products. On a task, they come group by group.
    rows: Float[Tensor, "direction weight"]


def stiff_directions(
    engine: Engine,
    texts: Texts,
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
    if isinstance(texts, Prompts):
        return Directions(restriction, torch.cat(list(map(_strongest, draws))))
    return Directions(restriction, common_directions(draws))


def _find(
    engine: Engine,
    texts: Texts,
    group_of: Int[np.ndarray, "prompt"],
    wanted: Sequence[Components],
    seed: int,
) -> list[tuple[list[Block], Float[Tensor, "group probe weight"]]]:
    """For as many as there is room for."""
    restrictions = whitened_blocks(engine, texts.sequences, wanted)
    n_groups = int(group_of.max()) + 1
    cotangents, most = (
        (principal, N_PROBES) if isinstance(texts, Prompts) else (gaussian, N_CORPUS_PROBES)
    )
    one_probe = 2 * n_groups * np.cumsum([max(1, n_params(each)) for each in restrictions])
    n_probes = int(np.clip(_BYTES // one_probe[0], 2, most))
    restrictions = restrictions[: max(1, np.sum(one_probe * most <= engine.cache_bytes // 2))]
    sizes = [n_groups * n_probes * n_params(each) for each in restrictions]
    parts = _zeros(engine, sum(sizes)).split(sizes)
    draws = [x.view(n_groups, n_probes, len(x) // n_groups // n_probes) for x in parts]
    for probe, index, g in probes(
        engine, texts, group_of, restrictions, cotangents, n_probes, seed
    ):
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


def common_directions(
    draws: Float[Tensor, "group probe weight"],
) -> Float[Tensor, "direction weight"]:
    """The sample's eigenvectors, each as stiff as those of its rank are on documents held out.

    Most of the sample's own eigenvalues are far above the corpus's: they belong to one document.
    """
    rows = draws.flatten(0, 1).float() / draws.shape[1] ** 0.5
    gram = (rows @ rows.T).double().cpu().numpy()
    together = draws.shape[1] if len(draws) > 1 else 1  # a document's rows, unless it is alone
    part_of = np.arange(len(rows)) // together % _PARTS
    floor, held_out = 1e-9 * gram.trace() + 1e-300, []
    for out in np.unique(part_of)[:, None] == part_of:
        values, vectors = np.linalg.eigh(gram[~out][:, ~out])
        held_out.append(((gram[out][:, ~out] @ vectors) ** 2).sum(0) / values.clip(min=floor))
    count = min(map(len, held_out))
    stiffness = isotonic_regression(sum(each[-count:] for each in held_out)).x
    values, vectors = np.linalg.eigh(gram)
    mixtures = vectors[:, -count:] * np.sqrt(stiffness / values[-count:].clip(min=floor))
    return rows.new_tensor(mixtures.T) @ rows
