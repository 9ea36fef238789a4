"""Agreement between circuits found on disjoint sets of prompts."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from jaxtyping import Bool, Float
from scipy.stats import hypergeom

from .intervals import Estimate, blocks_of, from_replicates
from .selection import Effects, top

Subsets = Bool[np.ndarray, "partition part prompt"]
Circuits = Bool[np.ndarray, "partition part component"]

CORE = 0.9  # the share of subsets that must select a component of the core
_BLOCKS = 10


def partitions(
    families: Sequence[int], parts: int, count: int, rng: np.random.Generator
) -> Subsets:
    family = np.unique(families, return_inverse=True)[1]
    part = np.stack([rng.permutation(family.max() + 1)[family] % parts for _ in range(count)])
    return part[:, None] == np.arange(parts)[:, None]


def jaccard(circuits: Circuits) -> float:
    """Over pairs within a partition: across partitions, shared prompts would inflate it."""
    sets = circuits[..., circuits.any((0, 1))].astype(np.float32)
    both, sizes = sets @ sets.mT, sets.sum(-1)
    first, second = np.triu_indices(circuits.shape[1], 1)
    shared = both[:, first, second].astype(float)
    union = sizes[:, first] + sizes[:, second] - shared
    return float((shared[union > 0] / union[union > 0]).mean()) if union.any() else np.nan


@np.errstate(all="ignore")
def nogueira(circuits: Circuits) -> float:
    """1 - [M/(M-1) mean_c p_c (1 - p_c)] / [(k/d)(1 - k/d)], averaged over the partitions."""
    m, p = circuits.shape[1], circuits.mean(1)
    density = p.mean(-1)
    index = 1 - m / (m - 1) * (p * (1 - p)).mean(-1) / (density * (1 - density))
    return float(np.nanmean(index)) if np.isfinite(index).any() else np.nan


def chance(circuits: Circuits) -> float:
    """The expected Jaccard of random sets of the same sizes."""
    sizes, d = circuits.sum(-1), circuits.shape[-1]
    first, second = np.triu_indices(circuits.shape[1], 1)
    pairs = zip(sizes[:, first].flat, sizes[:, second].flat)
    expected = [_chance(a, b, d) for a, b in pairs if a + b]
    return float(np.mean(expected)) if expected else np.nan


@cache
def _chance(a: int, b: int, d: int) -> float:
    shared = np.arange(min(a, b) + 1)
    return float(np.exp(hypergeom.logpmf(shared, d, a, b)) @ (shared / (a + b - shared)))


def null(effects: Effects, subsets: Subsets, signs: np.ndarray, circuits: Circuits) -> float:
    """Jaccard on a task with no signal: each prompt's effects get a random sign."""
    flipped = (subsets * signs[:, None]).astype(np.float32) @ effects.values
    return jaccard(top(np.abs(flipped), circuits.sum(-1)))


def over_the_pool(
    statistic: Callable[[Subsets], np.ndarray], subsets: Subsets, families: Sequence[int]
) -> Estimate:
    """More partitions cannot make up for a finite pool, so the jackknife is over its prompts.

    Each replicate rediscovers every circuit without one tenth of the pool.
    """
    block = blocks_of(families, _BLOCKS)
    replicates = [statistic(subsets & (block != b)) for b in range(block.max() + 1)]
    return from_replicates(statistic(subsets), np.array(replicates))


def over_the_parts(statistic: Callable[[list[int]], np.ndarray], parts: int) -> Estimate:
    """Where rediscovery is too costly to repeat: leave out one part of a partition at a time.

    This is the error of a single partition, which is no less than that of their mean.
    """
    replicates = [statistic([p for p in range(parts) if p != left]) for left in range(parts)]
    return from_replicates(statistic(list(range(parts))), np.array(replicates))


def prompts_needed(counts: np.ndarray, agreement: Float[np.ndarray, "count"], goal: float) -> float:
    """Where the curve reaches `goal` for good. Past its end, 1 - J falls as 1 / sqrt(n)."""
    if not len(counts) or not np.isfinite(agreement[-1]) or agreement[-1] <= 0:
        return np.nan
    if agreement[-1] < goal:
        return float(np.ceil(counts[-1] * ((1 - agreement[-1]) / (1 - goal)) ** 2))
    short = np.flatnonzero(~(agreement >= goal))
    if not len(short):
        return float(counts[0])
    span = slice(short[-1], short[-1] + 2)
    logarithm = np.interp(goal, np.nan_to_num(agreement[span]), np.log(counts[span]))
    return float(np.ceil(np.exp(logarithm) - 1e-9))
