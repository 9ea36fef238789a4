"""How far a finite step moves an LLC, from what the chains met. docs/llc.md derives each formula.

A step is measured by its pull, a = step * gamma / 2.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq


@dataclass(frozen=True)
class Landscape:
    # Each draw's n_beta h / gamma, averaged over directions by their share of its loss. Along a
    # direction of curvature h, force = 2 n_beta h loss. Measured on the chains, it includes the
    # minibatches' noise and what the weights' distance from w0 does to the landscape.
    kappas: np.ndarray
    shares: np.ndarray  # of the loss, by which they count
    exposure: float = 0  # under a quadratic model: how much of an error in spread reaches the LLC
    damped: bool = False  # whether the chains' forces are multiplied by `damping`

    @classmethod
    def of(
        cls, losses: np.ndarray, forces: np.ndarray, gamma: float, modelled: float, damped: bool
    ) -> "Landscape":
        size = max(float(np.abs(losses).mean()), 1e-30)
        exposure = 0 if math.isnan(modelled) else 0.1 + 2 * abs(losses.mean() - modelled) / size
        sizes = np.abs(losses).clip(min=max(np.median(np.abs(losses)), 1e-30))
        return cls(forces / (2 * gamma * sizes), sizes / size, min(exposure, 1), damped)

    def kappa(self, pull: float = 0) -> float:
        """As far as a step of this pull follows it."""
        return float(np.mean(self.shares * self._followed(pull)))

    def damping(self, pull: float | np.ndarray) -> np.ndarray:
        """Ends each move at the latest where the minibatch's loss would be least."""
        return 1 / np.maximum(1, self.damped * pull * self.kappas)

    def lost(self, pull: np.ndarray) -> np.ndarray:
        """The share of each draw's force that its step loses. If damped, at most all of it."""
        return pull * self._followed(pull) / 2

    def _followed(self, pull: float | np.ndarray) -> np.ndarray:
        kept = self.damping(pull)
        return self.kappas * kept * (2 - kept)

    def bias(self, pull: float, sampler: str = "corrected") -> float:
        """As a share of the LLC."""
        if sampler == "rmsprop":
            return math.nan
        excess, room = self._excess_and_room(pull, sampler)
        return excess / room if room > 0 else math.inf

    def pull_for(self, bias: float, most: float) -> float:
        """The inverse of `bias`, for the corrected sampler."""

        def surplus(log_pull: float) -> float:
            excess, room = self._excess_and_room(math.exp(log_pull), "corrected")
            return excess - bias * room

        ends = math.log(1e-30), math.log(most)
        return math.exp(brentq(surplus, *ends)) if surplus(ends[0]) < 0 < surplus(ends[1]) else most

    def _excess_and_room(self, pull: float, sampler: str) -> tuple[float, float]:
        if sampler == "sgld":  # which is never damped
            return pull * (1 + self.kappa()), 2 - pull * (1 + self.kappa())
        kappa = self.kappa(pull)
        return pull * kappa * (self.exposure or kappa / (1 + kappa)), 4 - pull * (2 + kappa)


def wall_bias(heights: np.ndarray) -> float:
    """Chains that cannot feel a wall of height h stand on it e^h times as often as they should."""
    heights = heights.clip(min=0)
    return float(np.mean(heights * -np.expm1(-heights)))


def wall_bias_from_jumps(jumps: np.ndarray, pull: float) -> float:
    """A chain on a wall steps off it with a chance of about 0.8 sqrt(a), and so onto it."""
    return wall_bias(np.abs(jumps)) / (1.6 * math.sqrt(min(pull, 1)))
