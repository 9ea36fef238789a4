"""What S draws g ~ N(0, H) tell of the spectrum of H, from their Gram matrix alone."""

import math

import numpy as np
from jaxtyping import Float

from .intervals import from_replicates

Gram = Float[np.ndarray, "probe probe"]

_BLOCKS = 16


def fisher_trace(gram: Gram) -> float:
    """tr H = E |g|^2."""
    return float(np.diag(gram).mean())


def effective_rank(gram: Gram, collisions: float) -> float:
    """tr(H)^2 / tr(H^2), where tr(H^2) = E (g . g')^2 less what the sketch adds to it."""
    apart = ~np.eye(len(gram), dtype=bool)
    trace_squared = np.outer(np.diag(gram), np.diag(gram))[apart].mean()
    trace_of_square = (gram[apart] ** 2).mean() - collisions * trace_squared
    return float(trace_squared / trace_of_square) if trace_of_square > 0 else math.nan


def quadratic_llc(gram: Gram, collisions: float, n_beta: float, gamma: float) -> float:
    """d / 2, where d = sum h / (h + gamma / n_beta) over the eigenvalues h of H.

    A sample's eigenvalues are too spread out, which is known to act like a ridge larger by
    1 / (1 - d / S). Shrinking the ridge by as much undoes it, as long as d is well below S.
    """
    sample = np.linalg.eigvalsh(gram).clip(min=0) / len(gram)
    d = 0.0
    while d < 0.8 * len(gram):
        ridge = gamma / n_beta * (1 - d / len(gram)) * (1 - d * collisions)
        before, d = d, float((sample / (sample + ridge)).sum())
        if d - before <= 1e-6 * d:
            return d / 2
    return math.nan


def summarise(gram: Gram, collisions: float, n_beta: float, gamma: float) -> dict[str, float]:
    """The three estimates, with their Monte-Carlo errors by a jackknife over the draws."""

    def estimates(kept: np.ndarray) -> list[float]:
        part = gram[np.ix_(kept, kept)].astype(float)
        llc = quadratic_llc(part, collisions, n_beta, gamma)
        return [llc, fisher_trace(part), effective_rank(part, collisions)]

    block = np.arange(len(gram)) % _BLOCKS
    replicates = np.array([estimates(block != b) for b in range(_BLOCKS)])
    found = from_replicates(estimates(block >= 0), replicates)
    found = found.where(np.isfinite(found.se))
    columns: dict[str, float] = {}
    for index, name in enumerate(("llc_quadratic", "fisher_trace", "effective_rank")):
        columns |= {name: found.value[index], f"{name}_se": found.se[index]}
    return columns
