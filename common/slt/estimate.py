"""Runs chains until the LLC is precise, with a step that follows the loss's own curvature."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from ..stats.chains import MIN_DRAWS, MIN_EXACT_DRAWS, Draws, Summary, summarise
from ..stats.step_bias import Landscape
from .chains import Chains
from .posterior import Posterior
from .sgld import normal

# A step is measured by its pull, step * gamma / 2: the share of w that localisation removes.
_MAX_PULL = 0.75
_MAX_GUIDED_PULL = 0.36  # a warm-up of one step cannot vouch for more
_SHORT_PULL = 0.01  # at which a run takes about 200 steps
_LARGEST_BIAS = 0.03  # that a step aims at: half the error of the shortest run without a model
# Total pull after which under 1% of the LLC is left of the start, whatever the spectrum.
_WARM_UP = {"gaussian": 1.4, "trained": 2.4}
_SETTLE = 0.7  # total pull after a change of step
_SPIKY = 5  # times the median force
_MOST_REJECTED = 0.7  # halving a step spares only 30% of the moves into a wall, so they stay long
_EXACT_PULL = 15  # the exact kernel is tried if the budget holds this much


@dataclass(frozen=True)
class Plan:
    rel_error: float = 0.1
    max_steps: int = 1000  # passes over the prompts
    sampler: str = "corrected"
    step_size: float | None = None  # None: from the curvature
    # `gaussian` is one step of size 1 / gamma from the trained weights, which puts every flat
    # direction in equilibrium at once. `trained` is the trained weights themselves.
    start: str = "gaussian"


def sample(
    posterior: Posterior, shape: tuple[int, int], plan: Plan, generator: torch.Generator
) -> Draws:
    """`shape` is (chains, weights)."""
    run = _Run(posterior, shape, plan, generator)
    step = run.warm_up()
    while run.going:
        least = MIN_EXACT_DRAWS if run.chains.exact else MIN_DRAWS
        run.advance(step, max(math.ceil(least / shape[0]) - run.kept, run.kept // 8, 2))
        found = summarise(run.draws(), posterior.gamma, plan.sampler, plan.rel_error)
        if not (following := run.next_step(step, found)):
            break
        step = following
    return run.draws()


class _Run:
    def __init__(
        self, posterior: Posterior, shape: tuple[int, int], plan: Plan, generator: torch.Generator
    ) -> None:
        self.plan, self.posterior, self.gamma = plan, posterior, posterior.gamma
        start = normal(shape, self.gamma**-0.5 if plan.start == "gaussian" else 0, generator)
        step = plan.step_size or 1 / self.gamma
        self.chains = Chains(posterior, start, plan.sampler, step, generator)
        self.history, self.first = self.chains.history, 1
        self.aim, self.ceiling = min(plan.rel_error / 2, _LARGEST_BIAS), math.inf
        self.setbacks, self.shortened = 0, False

    @property
    def going(self) -> bool:
        finite = np.isfinite([self.history[-1].losses, self.history[-1].forces]).all()
        # Give up once the step is so short that the budget cannot hold a warm-up and one draw.
        reach = (
            self._pull(max(entry.step_size for entry in self.history[-50:])) * self.plan.max_steps
        )
        hopeless = not self.plan.step_size and reach < _WARM_UP[self.plan.start] + 1
        return bool(finite) and self.posterior.passes < self.plan.max_steps and not hopeless

    @property
    def kept(self) -> int:
        return len(self.history) - self.first

    def draws(self) -> Draws:
        return self.chains.draws(self.first)

    def advance(self, step: float, count: int) -> None:
        for _ in range(count):
            if self.going:
                self.chains.move(step)

    def warm_up(self) -> float:
        """Retunes the step after every move, from what the chains have seen lately."""
        plan, pulled = self.plan, 0.0
        needed = _WARM_UP[plan.start]
        if (model := self.posterior.model) and model.is_of_all_folds:
            # The start is then a draw from the model's own posterior, which is near the true one.
            needed /= 2 if plan.start == "gaussian" else 1
        elif (self.history[0].losses < 0).any():  # away from a minimum the mean has to settle too
            needed *= 2
        while True:
            recent = self.chains.draws(0, last=min((len(self.history) + 1) // 2, 24))
            # Undamped, one outlier would set a step that never ends the warm-up.
            if not self.posterior.has_many_folds:
                forces = np.minimum(recent.forces, 16 * np.median(recent.forces))
                recent = replace(recent, forces=forces)
            seen = self._landscape(recent)
            # Bias sits in stiff directions, which forget it fast, so early steps may be longer.
            slack = 4 if pulled < 0.6 * needed and seen.kappa() > 1 else 1
            step = plan.step_size or self._step_for(slack * self.aim, seen)
            pulled += self._pull(step)
            # The move to the first kept draw is the last of the warm-up.
            if pulled >= needed or not self.going:
                self.first = len(self.history)
                return step
            self.advance(step, 1)

    def next_step(self, step: float, found: Summary) -> float | None:
        """None once more draws would not help."""
        self.chains.watching &= not self.draws().watched
        status, precise = found.status, found.llc_se <= self.plan.rel_error * abs(found.llc)
        is_short = self.posterior.has_many_folds and self._pull(step) < 1.5 * _SHORT_PULL
        if status == "biased" and is_short and not precise:
            status = "imprecise"  # one rare draw can make both, and a shorter step is dear
        if status in ("walls", "biased") and self.plan.sampler == "corrected":
            self.setbacks += 1
            # Not under a model: its minibatches' forces differ widely with no wall.
            spiky = self.setbacks > 1 and not self.posterior.model and self._spiky()
            if spiky and (exact := self._become_exact()):
                return exact
            if status == "walls":
                return self._meet_walls(step)
        if status == "biased" and not self.plan.step_size:
            return self._shorten(step)
        if status in ("unchecked", "walls", "biased"):
            return None if precise else step  # at the user's step, only precision is left to gain
        return self._retune(step, found) if status in ("not mixed", "imprecise") else None

    def _retune(self, step: float, found: Summary) -> float:
        if self.plan.step_size or self.chains.exact or not found.curvature > 0:
            return step
        seen = self._landscape(self.draws())  # now better known than in the warm-up
        least = step if seen.damped else step / 2
        return min(self.ceiling, max(least, self._step_for(self.aim, seen)))

    def _shorten(self, step: float) -> float | None:
        """Starts again. If that cannot fit, a biased value says more than an unfinished run."""
        self.aim, self.ceiling = self.aim / 1.5, step / 1.5
        seen = self._landscape(self.draws())
        least = min(step / 3, 2 * _SHORT_PULL / self.gamma) if seen.damped else step / 3
        step = min(self.ceiling, max(least, self._step_for(self.aim, seen)))
        if self.posterior.passes + (_SETTLE + 1) / self._pull(step) > self.plan.max_steps:
            return None
        self._discard(step, total_pull=_SETTLE)
        return step

    def _meet_walls(self, step: float) -> float | None:
        """Look closer, then with a shorter step. If they are still there, sample exactly."""
        if not self.draws().watched:
            self.chains.watching = True
            return step
        if self.shortened or self.plan.step_size:
            return self._become_exact()
        # A smooth bend looks like a wall only to a long step.
        self.shortened, self.ceiling = True, step / 3
        self._discard(step / 3, total_pull=0.35)
        self.chains.watching = True
        return step / 3

    def _spiky(self) -> bool:
        """Whether a few draws on the sides of walls make most of the force, whatever the step."""
        forces = self.draws().forces
        return bool(forces.mean() > _SPIKY * np.median(forces))

    def _become_exact(self) -> float | None:
        """The exact kernel's step, which suits the ground between walls. None if it cannot fit."""
        draws = self.draws()
        usual = float(np.median(draws.forces))
        ground = Landscape.of(draws.losses, np.array(usual), self.gamma, draws.modelled, False)
        step = self.plan.step_size or self._step_for(_LARGEST_BIAS, ground)
        moves = (self.plan.max_steps - self.posterior.passes) / self.posterior.folds_in_a_shift
        if moves * self._pull(step) < _EXACT_PULL or moves * len(draws.losses) < MIN_EXACT_DRAWS:
            return None
        self.chains.become_exact(most_force=_SPIKY * usual)
        for _ in range(4):
            self.advance(step, 3)
            if np.mean([entry.tamed for entry in self.history[-3:]]) < _MOST_REJECTED:
                break
            step /= 2
        self._discard(step, total_pull=_WARM_UP["gaussian"])
        return step

    def _discard(self, step: float, total_pull: float) -> None:
        self.advance(step, math.ceil(total_pull / self._pull(step)))
        self.first = len(self.history)

    def _landscape(self, draws: Draws) -> Landscape:
        return draws.reweighted(self.gamma).landscape(self.gamma)

    def _pull(self, step: float) -> float:
        return step * self.gamma / 2

    def _step_for(self, bias: float, seen: Landscape) -> float:
        most = _MAX_GUIDED_PULL if self.posterior.model else _MAX_PULL
        pull = seen.pull_for(bias, most)
        if seen.damped:
            # Under a heavy tail the bias falls only as the root of the step, and the error is large
            # too. So a longer step is tried first, unless it is far off. `summarise` judges it.
            tried = _SHORT_PULL * (bias / _LARGEST_BIAS) ** 2
            pull = max(pull, min(tried, seen.pull_for(10 * bias, most)))
        return 2 * pull / self.gamma
