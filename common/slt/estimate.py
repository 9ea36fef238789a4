"""Runs chains until the LLC is precise, with a step that follows the loss's own curvature."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ..stats.chains import MIN_DRAWS, Draws, curvature, pull_for, summarise
from .sgld import Chains, Loss, normal

# A step is measured by its pull, step * gamma / 2: the share of w that localisation removes.
_MAX_PULL = 0.75
# Total pull after which under 1% of the LLC is left of the start, whatever the spectrum.
_WARM_UP = {"gaussian": 1.4, "trained": 2.4}
# The shortest run ends near this error, and the step's bias has to stay below that too.
_SMALLEST_ERROR = 0.06
_OUTLIER = 100  # times the median force
_CLIFF = 10  # nats: the posterior's density falls by e^-10


@dataclass(frozen=True)
class Plan:
    n_beta: float
    gamma: float
    rel_error: float = 0.1
    max_steps: int = 1000
    sampler: str = "corrected"
    step_size: float | None = None  # None: from the curvature
    # `gaussian` is one step of size 1 / gamma from the trained weights, which puts every flat
    # direction in equilibrium at once. `trained` is the trained weights themselves.
    start: str = "gaussian"


def sample(
    loss: Loss,
    shape: tuple[int, int],
    plan: Plan,
    generator: torch.Generator,
    fold: Callable[[], np.ndarray] | None = None,
) -> Draws:
    """`shape` is (chains, weights), and `fold` tells each chain's latest minibatch."""
    run = _Run(loss, shape, plan, generator, fold or (lambda: np.zeros(shape[0], int)))
    allowed_bias = min(plan.rel_error, _SMALLEST_ERROR) / 2
    step, ceiling = run.warm_up(allowed_bias), math.inf
    while run.going:
        run.advance(step, max(MIN_DRAWS // shape[0] - run.kept, run.kept // 8, 4))
        found = summarise(run.draws(), plan.gamma, plan.sampler, plan.rel_error)
        if found.status == "biased" and not plan.step_size:
            allowed_bias = min(allowed_bias, found.llc_se / abs(found.llc) / 2)
            ceiling = step / 1.5
            step = min(ceiling, max(step / 3, _step_for(allowed_bias, found.curvature, plan.gamma)))
            run.discard(step, total_pull=0.7)
        elif found.status == "biased":  # at the user's step: only precision is left to gain
            if found.llc_se <= plan.rel_error * abs(found.llc):
                break
        elif found.status not in ("not mixed", "imprecise"):
            break
        elif not plan.step_size and found.curvature > 0:  # now better known than in the warm-up
            step = min(ceiling, max(step / 2, _step_for(allowed_bias, found.curvature, plan.gamma)))
    return run.draws()


def _step_for(bias: float, kappa: float, gamma: float) -> float:
    return 2 * min(pull_for(bias, kappa), _MAX_PULL) / gamma


class _Step(NamedTuple):
    """A column of each array of `Draws`."""

    losses: np.ndarray
    forces: np.ndarray
    folds: np.ndarray
    tamed: np.ndarray
    step_size: float


class _Run:
    def __init__(
        self,
        loss: Loss,
        shape: tuple[int, int],
        plan: Plan,
        generator: torch.Generator,
        fold: Callable[[], np.ndarray],
    ) -> None:
        start = normal(shape, plan.gamma**-0.5 if plan.start == "gaussian" else 0, generator)
        self.chains = Chains(loss, start, plan.n_beta, plan.gamma, generator, plan.sampler)
        self.plan, self.fold = plan, fold
        self.history: list[_Step] = []
        self._observe(plan.step_size or 1 / plan.gamma)
        self.first = 1

    @property
    def going(self) -> bool:
        finite = np.isfinite([self.history[-1].losses, self.history[-1].forces]).all()
        left = self.plan.max_steps - len(self.history)
        # Give up once the step is so short that the budget cannot hold a warm-up and one draw.
        longest = max(entry.step_size for entry in self.history[-50:])
        reach = longest * self.plan.gamma / 2 * self.plan.max_steps
        hopeless = not self.plan.step_size and reach < _WARM_UP[self.plan.start] + 1
        return bool(finite) and left > 0 and not hopeless

    @property
    def kept(self) -> int:
        return len(self.history) - self.first

    def warm_up(self, allowed_bias: float) -> float:
        """Retunes the step after every move, from what the chains have seen lately."""
        plan, pulled = self.plan, 0.0
        # Away from a minimum the mean has to settle too, which takes twice as long.
        needed = _WARM_UP[plan.start] * (2 if (self.history[0].losses < 0).any() else 1)
        while True:
            recent = self.draws(last=min((len(self.history) + 1) // 2, 24))
            # From so few draws, one outlier would set a step that never ends the warm-up.
            forces = np.minimum(recent.forces, 16 * np.median(recent.forces))
            kappa = curvature(recent.losses, forces, plan.gamma)
            # Bias sits in stiff directions, which forget it fast, so early steps may be longer.
            slack = 4 if pulled < 0.6 * needed and kappa > 1 else 1
            step = plan.step_size or _step_for(slack * allowed_bias, kappa, plan.gamma)
            pulled += step * plan.gamma / 2
            # The move to the first kept draw is the last of the warm-up.
            if pulled >= needed or not self.going:
                self.first = len(self.history)
                return step
            self.advance(step, 1)

    def discard(self, step: float, total_pull: float) -> None:
        self.advance(step, math.ceil(total_pull / (step * self.plan.gamma / 2)))
        self.first = len(self.history)

    def advance(self, step: float, count: int) -> None:
        for _ in range(count):
            if not self.going:
                return
            self.chains.move(step)
            self._observe(step)

    def _observe(self, step: float) -> None:
        losses, forces = self.chains.observe()
        tamed = np.zeros(len(losses), bool)
        if self.plan.sampler == "corrected":
            tamed = self._undo_cliffs(losses, forces) | self._cap_forces(forces, step)
        self.history.append(_Step(losses, forces, self.fold(), tamed, step))

    def _undo_cliffs(self, losses: np.ndarray, forces: np.ndarray) -> np.ndarray:
        """Takes back moves to where the posterior has no mass, and repeats the draw before.

        Some early heads have walls thinner than one step's noise. The gradient gives no warning
        of them, so a chain lands inside about once in a hundred steps, which doubles the mean.
        """
        excess = losses - np.median(losses)
        fallen = excess > _CLIFF + 20 * np.median(np.abs(excess))
        if fallen.any():
            self.chains.undo(fallen)
            before = self.history[-1][:2] if self.history else (0 * losses, 0 * forces)
            losses[fallen], forces[fallen] = before[0][fallen], before[1][fallen]
        return fallen

    def _cap_forces(self, forces: np.ndarray, step: float) -> np.ndarray:
        """On such a wall the gradient holds for a tiny distance, yet would fling the chain afar.

        An outlying force is cut to what moves it by 3 / sqrt(gamma). A lower cap would leave
        chains lingering on the wall, and hide its curvature from the choice of the step.
        """
        usual = np.median([*(entry.forces for entry in self.history[-4:]), forces])
        most = max(_OUTLIER * usual, 36 / (step**2 * self.plan.gamma))
        capped = forces > most
        if capped.any():
            self.chains.cap_force(most)
            forces[capped] = most
        return capped

    def draws(self, last: int = 0) -> Draws:
        losses, forces, folds, tamed, steps = (np.array(x).T for x in zip(*self.history[-last:]))
        return Draws(losses, forces, folds, tamed, steps, 0 if last else self.first)
