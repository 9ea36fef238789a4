"""95% intervals for functions of means over prompts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.stats import t as student

_MAX_BLOCKS = 200


@dataclass(frozen=True)
class Estimate:
    """Numbers or arrays. What is undefined is NaN."""

    value: Any
    se: Any
    dof: float

    def margin(self, level: float = 0.95) -> Any:
        return student.ppf((1 + level) / 2, self.dof) * self.se

    @property
    def lo(self) -> Any:
        return self.value - self.margin()

    @property
    def hi(self) -> Any:
        return self.value + self.margin()

    def clear_of_zero(self, level: float = 0.95) -> Any:
        return np.abs(self.value) > self.margin(level)

    def __getitem__(self, index: Any) -> "Estimate":
        return Estimate(self.value[index], self.se[index], self.dof)

    def where(self, defined: Any) -> "Estimate":
        value, se = (np.where(defined, x, np.nan)[()] for x in (self.value, self.se))
        return Estimate(value, se, self.dof)

    def columns(self, name: str, within: tuple[float, float] = (-np.inf, np.inf)) -> dict[str, Any]:
        lo, hi = np.clip(self.lo, *within), np.clip(self.hi, *within)
        return {name: self.value, f"{name}_se": self.se, f"{name}_lo": lo, f"{name}_hi": hi}


UNDEFINED = Estimate(np.nan, np.nan, 1)


class Sample(NamedTuple):
    values: Float[np.ndarray, "prompt ..."]
    families: Sequence[int]  # prompts of one family are not independent, and are left out together


def blocks_of(families: Sequence[int], most: int) -> np.ndarray:
    return np.unique(families, return_inverse=True)[1] % most


@np.errstate(all="ignore")
def jackknife(statistic: Callable[..., Any], *samples: Sample) -> Estimate:
    """`statistic` takes the mean of each sample. The samples are independent of one another."""
    means = [sample.values.mean(0, dtype=float) for sample in samples]
    value = np.asarray(statistic(*means))
    variance, dof = np.zeros_like(value), np.inf
    for index, sample in enumerate(samples):
        total, squares, count = np.zeros_like(value), np.zeros_like(value), 0
        for mean in _without_each_block(sample, means[index]):
            shift = np.asarray(statistic(*means[:index], mean, *means[index + 1 :])) - value
            total, squares, count = total + shift, squares + shift**2, count + 1
        variance = variance + np.maximum(squares - total**2 / count, 0) * (count - 1) / count
        dof = min(dof, count - 1)
    return Estimate(value[()], np.sqrt(variance)[()], dof)


def _without_each_block(sample: Sample, mean: np.ndarray) -> Iterator[np.ndarray]:
    block, n = blocks_of(sample.families, _MAX_BLOCKS), len(sample.values)
    for index in range(block.max() + 1):
        inside = sample.values[block == index]
        yield (n * mean - inside.sum(0, dtype=float)) / (n - len(inside))


def mean(sample: Sample) -> Estimate:
    return jackknife(lambda means: means, sample)


def from_replicates(value: Any, replicates: np.ndarray) -> Estimate:
    """From a statistic recomputed without each of some equal blocks."""
    count = len(replicates)
    return Estimate(
        np.asarray(value)[()], np.std(replicates, axis=0) * np.sqrt(count - 1), count - 1
    )


def bootstrap_weights(
    families: Sequence[int], rng: np.random.Generator, count: int = 200
) -> Float[np.ndarray, "resample prompt"]:
    """For statistics with jumps, such as a circuit's size, where a jackknife fails."""
    family = np.unique(families, return_inverse=True)[1]
    n = family.max() + 1
    weights = rng.multinomial(n, np.full(n, 1 / n), size=count)[:, family]
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def percentiles(name: str, resampled: Float[np.ndarray, "resample ..."]) -> dict[str, Any]:
    lo, hi = np.quantile(resampled, [0.025, 0.975], axis=0)
    return {f"{name}_lo": lo, f"{name}_hi": hi}


def proportion(share: float, n: int) -> tuple[float, float]:
    """Wilson's interval, which stays wide at 0 and at n."""
    z2, successes = 1.96**2, share * n
    centre = (successes + z2 / 2) / (n + z2)
    margin = np.sqrt(z2 * (successes * (n - successes) / n + z2 / 4)) / (n + z2)
    return max(0, centre - margin), min(1, centre + margin)
