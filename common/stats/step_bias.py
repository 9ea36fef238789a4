"""How far a finite step moves an LLC, from what the chains met. docs/llc.md derives each formula.

A step is measured by its pull, a = step * gamma / 2.
"""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Landscape:
    # n_beta h / gamma, averaged over directions by their share of the loss. Along a direction of
    # curvature h, force = 2 n_beta h loss. Measured on the chains, it includes the minibatches'
    # noise and what the weights' distance from w0 does to the landscape.
    kappa: float
    # Under a quadratic model: how much of an error in the chains' spread reaches the LLC.
    exposure: float = 0

    @classmethod
    def of(
        cls, losses: np.ndarray, forces: np.ndarray, gamma: float, modelled: float
    ) -> "Landscape":
        size = max(float(np.abs(losses).mean()), 1e-30)
        exposure = 0 if math.isnan(modelled) else 0.1 + 2 * abs(losses.mean() - modelled) / size
        return cls(float(forces.mean()) / (2 * gamma * size), min(exposure, 1))

    def bias(self, pull: float, sampler: str = "corrected") -> float:
        """As a share of the LLC."""
        if sampler == "rmsprop":
            return math.nan
        if sampler == "sgld":
            excess, room = pull * (1 + self.kappa), 2 - pull * (1 + self.kappa)
        else:
            excess, room = pull * self._noise, 4 - pull * (2 + self.kappa)
        return excess / room if room > 0 else math.inf

    def pull_for(self, bias: float) -> float:
        """The inverse of `bias`, for the corrected sampler."""
        return 4 * bias / (self._noise + bias * (2 + self.kappa))

    @property
    def _noise(self) -> float:
        return self.kappa * (self.exposure or self.kappa / (1 + self.kappa))


def wall_bias(heights: np.ndarray) -> float:
    """Chains that cannot feel a wall of height h stand on it e^h times as often as they should."""
    heights = heights.clip(min=0)
    return float(np.mean(heights * -np.expm1(-heights)))


def wall_bias_from_jumps(jumps: np.ndarray, pull: float) -> float:
    """A chain on a wall steps off it with a chance of about 0.8 sqrt(a), and so onto it."""
    return wall_bias(np.abs(jumps)) / (1.6 * math.sqrt(min(pull, 1)))
