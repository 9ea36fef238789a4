"""A set of chains and the record of their steps."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..stats.chains import Draws
from . import metropolis
from .posterior import Dealt, Point, Posterior
from .sgld import Corrected, Published, Weights, dot

_OUTLIER = 100  # times the median force
_CLIFF = 10  # nats: the posterior's density falls by e^-10


class Step(NamedTuple):
    """A column of each array of `Draws`."""

    losses: np.ndarray
    forces: np.ndarray
    folds: np.ndarray
    tamed: np.ndarray
    unexplained: np.ndarray
    jumps: np.ndarray
    step_size: float
    passes: int


class _Reading(NamedTuple):
    """All that the host needs of a point, so that a step waits on the device once."""

    potential: np.ndarray
    loss: np.ndarray
    draw: np.ndarray
    force: np.ndarray
    unexplained: np.ndarray

    @classmethod
    def of(cls, at: Point) -> "_Reading":
        force = dot(at.gradient, at.gradient)
        unexplained = at.potential - dot(at.w, at.gradient) / 2
        return cls(*_array(torch.stack([at.potential, at.loss, at.draw, force, unexplained])))


class Chains:
    """At every step the folds are dealt to the chains afresh.

    A chain then sees independent minibatches, while one pass over the prompts moves all chains.
    """

    def __init__(
        self,
        posterior: Posterior,
        start: Weights,
        sampler: str,
        step: float,
        generator: torch.Generator,
    ) -> None:
        self.posterior, self.generator, gamma = posterior, generator, posterior.gamma
        self.kernel: Corrected | Published = (
            Corrected(gamma, generator)
            if sampler == "corrected"
            else Published(sampler, start, posterior.n_beta, gamma, generator)
        )
        self.dealer = np.random.default_rng(generator.initial_seed())
        self.watching = False  # for walls, which takes a second pass at each step
        self.exact = False
        self.history: list[Step] = []
        nothing = start.new_zeros(len(start))
        self.point = Point(0 * start, nothing, 0 * start, nothing, nothing)
        # The last deal, and the fold of each chain's point, which is older if a move was undone.
        self.dealt = self.folds = np.full(len(start), -1)
        self._arrive(start, step)

    def move(self, step: float) -> None:
        if not self.exact:
            return self._arrive(self.kernel.move(self.point.w, self._force(step), step), step)
        self.point, stayed = metropolis.move(
            self.look, self.point, step, self.posterior.gamma, self.generator
        )
        self._record(_Reading.of(self.point), stayed, np.zeros(len(stayed)), step)

    def become_exact(self, most_force: float) -> None:
        self.exact, self.folds = True, np.zeros_like(self.folds)
        self.look = partial(metropolis.look, self.posterior, most_force)
        self.point = self.look(self.point.w)

    def draws(self, first: int, last: int = 0) -> Draws:
        """Of all steps, or of the `last` few."""
        columns: list[Any] = [np.array(column).T for column in zip(*self.history[-last:])]
        modelled = self.posterior.model.llc if self.posterior.model else math.nan
        columns += [first, self.exact, modelled, self.posterior.wall_share]
        return Draws(*columns)

    def _force(self, step: float) -> Weights:
        """Damped where there are many minibatches: a few are then far stiffer than the rest."""
        if not (self.posterior.has_many_folds and isinstance(self.kernel, Corrected)):
            return self.point.gradient
        gamma = self.posterior.gamma
        damping = self.draws(0, last=5).landscape(gamma).damping(step * gamma / 2)[:, -1:]
        return self.point.gradient * self.point.gradient.new_tensor(damping)

    def _arrive(self, w: Weights, step: float) -> None:
        before, dealt = self.point, self._deal()
        self.point = self.posterior.at(w, dealt)
        jumps, seen = self._jumps(before, dealt), _Reading.of(self.point)
        fallen = capped = np.zeros(len(w), bool)
        if isinstance(self.kernel, Corrected):
            fallen = self._undo_cliffs(self.kernel, before, seen.potential)
            jumps[fallen] = np.nan
            seen = _Reading.of(self.point) if fallen.any() else seen
            capped = self._cap_forces(step, seen.force)
            seen = _Reading.of(self.point) if capped.any() else seen
        self.dealt, self.folds = dealt, np.where(fallen & (self.folds >= 0), self.folds, dealt)
        self._record(seen, fallen | capped, jumps, step)

    def _jumps(self, before: Point, dealt: Dealt) -> np.ndarray:
        """Known only from U at both ends of a move, on one minibatch."""
        if (dealt == self.dealt).all():
            after = self.point
        elif self.watching:
            after = self.posterior.at(self.point.w, self.dealt)
        else:
            return np.full(len(dealt), np.nan)
        return np.where(self.folds == self.dealt, _array(after.jump_from(before)), np.nan)

    def _deal(self) -> Dealt:
        if self.posterior.n_folds == 1:
            return np.zeros_like(self.folds)
        n_chains, n_folds = len(self.folds), self.posterior.folds_in_a_shift
        n_shifts = self.posterior.n_shifts
        places = self.dealer.permutation(max(n_chains, n_folds))[:n_chains] % n_folds
        return places * n_shifts + self.dealer.integers(n_shifts)

    def _record(self, seen: _Reading, tamed: np.ndarray, jumps: np.ndarray, step: float) -> None:
        losses, passes = seen.loss if self.exact else seen.draw, self.posterior.passes
        self.history.append(
            Step(losses, seen.force, self.folds, tamed, seen.unexplained, jumps, step, passes)
        )

    def _undo_cliffs(self, kernel: Corrected, before: Point, potential: np.ndarray) -> np.ndarray:
        """Takes back moves to where the posterior has no mass, and repeats the draw before.

        Some early heads have walls thinner than one step's noise. The gradient gives no warning
        of them, so a chain lands inside about once in a hundred steps, which doubles the mean.
        """
        excess = potential - np.median(potential)
        fallen = excess > _CLIFF / self.posterior.wall_share + 20 * np.median(np.abs(excess))
        if fallen.any():
            self.point = before.where(fallen, self.point)
            kernel.turn_around(fallen)
        return fallen

    def _cap_forces(self, step: float, forces: np.ndarray) -> np.ndarray:
        """On such a wall the gradient holds for a tiny distance, yet would fling the chain afar.

        An outlying force is cut to what moves it by 3 / sqrt(gamma). A lower cap would leave
        chains lingering on the wall, and hide its curvature from the choice of the step.
        """
        if self.posterior.has_many_folds:  # `_force` damps them
            return np.zeros(len(forces), bool)
        usual = np.median([*(entry.forces for entry in self.history[-4:]), forces])
        most = max(_OUTLIER * usual, 36 / (step**2 * self.posterior.gamma))
        if (capped := forces > most).any():
            self.point.gradient.renorm_(2, 0, math.sqrt(most))
        return capped


def _array(values: Tensor) -> np.ndarray:
    return values.cpu().numpy().astype(float)
