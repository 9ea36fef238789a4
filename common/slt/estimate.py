"""Runs chains until the LLC is precise, with a step that follows the loss's own curvature."""

import math
from collections.abc import Callable
from dataclasses import dataclass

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
_OUTLIER = 16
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
        self.history: list[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, float]] = []
        self._observe(0)
        self.first = 1

    @property
    def going(self) -> bool:
        finite = np.isfinite(self.history[-1][:2]).all()
        return bool(finite) and len(self.history) < self.plan.max_steps

    @property
    def kept(self) -> int:
        return len(self.history) - self.first

    def warm_up(self, allowed_bias: float) -> float:
        """Retunes the step after every move, from what the chains have seen lately.

        A chain may start on a cliff that the posterior never visits. So that it sets no step and
        is not flung afar, outlying forces are capped here, and only here: at what would move a
        chain by 1 / sqrt(gamma), the width of the localisation.
        """
        plan, pulled = self.plan, 0.0
        # Away from a minimum the mean has to settle too, which takes twice as long.
        needed = _WARM_UP[plan.start] * (2 if (self.history[0][0] < 0).any() else 1)
        while True:
            window = min((len(self.history) + 1) // 2, 24)
            recent = np.array([entry[:2] for entry in self.history[-window:]])
            caps = _OUTLIER * np.median(np.abs(recent), axis=(0, 2))
            losses, forces = np.minimum(recent, caps[:, None]).transpose(1, 0, 2)
            kappa = curvature(losses, forces, plan.gamma)
            # Bias sits in stiff directions, which forget it fast, so early steps may be longer.
            slack = 4 if pulled < 0.6 * needed and kappa > 1 else 1
            step = plan.step_size or _step_for(slack * allowed_bias, kappa, plan.gamma)
            pull = step * plan.gamma / 2
            # The move to the first kept draw is the last of the warm-up.
            if pulled + pull >= needed or not self.going:
                self.first = len(self.history)
                return step
            if plan.sampler == "corrected":
                self.chains.cap_force(max(caps[1], plan.gamma / pull**2))
            self.advance(step, 1)
            pulled += pull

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
        undone = _on_a_cliff(losses) & (self.plan.sampler == "corrected")
        if undone.any():
            self.chains.undo(undone)
            losses[undone], forces[undone] = (
                self.history[-1][i][undone] if self.history else 0 for i in (0, 1)
            )
        self.history.append((losses, forces, self.fold(), undone, step))

    def draws(self) -> Draws:
        losses, forces, folds, undone, steps = (np.array(x).T for x in zip(*self.history))
        return Draws(losses, forces, folds, undone, steps, self.first)


def _on_a_cliff(losses: np.ndarray) -> np.ndarray:
    """Chains whose loss is so far above the others' that the posterior has no mass there.

    Some early heads have walls thinner than one step's noise. The gradient gives no warning of
    them, so a chain lands inside about once in a hundred steps, which would double the mean.
    """
    excess = losses - np.median(losses)
    return excess > _CLIFF + 20 * np.median(np.abs(excess))
