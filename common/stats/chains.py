"""An LLC, its errors and its status, as pure functions of raw SGLD draws."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from arviz_stats.base import array_stats
from jaxtyping import Bool, Float, Int
from scipy.stats import t as student

from .step_bias import Landscape, wall_bias, wall_bias_from_jumps

MIN_DRAWS = 96
MIN_EXACT_DRAWS = 480  # walls are seldom stood on, and a short run would miss their share
MIN_STEPS = 6
MIN_ESS = 50
MAX_R_HAT = 1.1

ADVICE = {
    "ok": "",
    "diverged": "the loss left the finite range: lower --step-size or raise --localization",
    "not mixed": "the chains do not agree: raise --max-steps, or on the absolute scale "
    "--localization",
    "imprecise": "the budget ended above --rel-error: raise --max-steps",
    "negative": "the trained weights are no minimum of this loss: use --loss kl",
    "biased": "the step's bias is too large: lower --step-size or raise --max-steps",
    "walls": "the loss has walls that the steps cannot feel: raise --max-steps, so that the exact "
    "sampler fits",
    "idle": "it does next to no work on these prompts, so it has no relative LLC",
    "unchecked": "RMSProp-SGLD has a bias of unknown size: compare with the default --sampler",
}
USABLE = "ok", "imprecise"  # the error bar can be believed


@dataclass(frozen=True)
class Draws:
    """One run of the sampler. Steps before `first` are warm-up, or had too long a step."""

    losses: Float[np.ndarray, "chain step"]  # n_beta (L(w) - L(w0)) on the chain's minibatch
    forces: Float[np.ndarray, "chain step"]  # |n_beta grad L(w)|^2
    folds: Int[np.ndarray, "chain step"]  # which minibatch
    tamed: Bool[np.ndarray, "chain step"]  # on a cliff: the move was undone, or the force capped
    unexplained: Float[np.ndarray, "chain step"]  # U - w . grad U / 2, which is 0 on a quadratic
    jumps: Float[np.ndarray, "chain step"]  # the change in U that no gradient foretold, or NaN
    step_sizes: Float[np.ndarray, "step"]
    passes: Int[np.ndarray, "step"]  # over the prompts, so far
    first: int
    exact: bool  # the kept steps had a Metropolis test, and `tamed` marks its rejections
    modelled: float  # the LLC of the quadratic model that guided the chains, or NaN
    wall_share: float  # of a minibatch's wall that is in U. Below 1, forces were damped too

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "Draws":
        return cls(*(stored[field.name][()] for field in fields(cls)))

    @property
    def watched(self) -> bool:
        """Whether enough `jumps` are known to tell walls from smooth bends."""
        return bool(np.isfinite(self.jumps[:, self.first :]).sum() >= MIN_DRAWS // 2)

    def reweighted(self, gamma: float) -> "Draws":
        """A damped chain has not felt a minibatch's steep wall. The posterior has: it stands on
        one that adds h to U only e^-h times as often, so that is how much the wall counts."""
        if self.wall_share == 1 or self.exact:
            return self
        seen = Landscape.of(self.losses, self.forces, gamma, self.modelled, damped=True)
        walls = (self.losses - np.median(np.abs(self.losses))).clip(min=0)
        heights = self.wall_share * walls * seen.lost(self.step_sizes * gamma / 2)
        kept = 1 + walls * np.expm1(-heights) / np.abs(self.losses).clip(min=1e-30)
        return replace(self, losses=kept * self.losses, forces=kept * self.forces)

    def landscape(self, gamma: float) -> Landscape:
        losses, forces = self.losses[:, self.first :], self.forces[:, self.first :]
        return Landscape.of(losses, forces, gamma, self.modelled, self.wall_share < 1)


@dataclass(frozen=True)
class Summary:
    status: str
    llc: float = math.nan
    llc_se: float = math.nan
    llc_lo: float = math.nan
    llc_hi: float = math.nan
    r_hat: float = math.nan
    ess: float = math.nan
    step_bias: float = math.nan
    curvature: float = math.nan


def summarise(draws: Draws, gamma: float, sampler: str, rel_error: float) -> Summary:
    if not (np.isfinite(draws.losses[:, -1]).all() and np.isfinite(draws.forces[:, -1]).all()):
        return Summary("diverged")
    draws = draws.reweighted(gamma) if sampler == "corrected" else draws
    losses, folds = draws.losses[:, draws.first :], draws.folds[:, draws.first :]
    if losses.shape[1] < MIN_STEPS:
        return Summary("not mixed")
    llc = float(losses.mean())
    if not np.ptp(losses):  # nothing that the component does reaches the output
        return Summary("ok", llc, 0, llc, llc, step_bias=0, curvature=0)
    # Where every step uses every minibatch, their differences add nothing to the mean's error.
    if draws.folds.max() >= len(folds):
        folds = np.zeros_like(folds)
    fold_means = np.bincount(folds.flat, losses.flat) / np.bincount(folds.flat)
    residuals = losses - fold_means[folds]
    ess = min(float(array_stats.ess(residuals, method="mean")), losses.size)
    r_hat = float(array_stats.rhat(residuals))
    se = float(residuals.std(ddof=len(fold_means))) / math.sqrt(ess)
    pull = draws.step_sizes[draws.first :].mean() * gamma / 2
    # Flat directions forget their past in about 1 / pull steps. In a run of few such spans the
    # autocorrelation cannot show them, and only the differences between chains do.
    spans = losses.shape[1] * pull
    if spans < 4:
        se = max(se, float(residuals.mean(1).std(ddof=1)) / math.sqrt(len(losses)))
    landscape = draws.landscape(gamma)
    smooth, walls = _biases(draws, abs(llc) * landscape.bias(pull, sampler), pull)
    tolerated = max(se, rel_error / 2 * abs(llc))  # the interval includes it
    # A quadratic model goes with a loss that is never negative. A long step has flung a chain afar.
    flung = llc < 0 and not math.isnan(draws.modelled)
    failures = {
        "biased": smooth > tolerated or flung,
        "walls": walls > tolerated,
        "not mixed": not (r_hat < MAX_R_HAT and ess >= MIN_ESS and spans >= 1),
        "negative": llc < 0,
        "unchecked": math.isnan(smooth),
        "imprecise": se > rel_error * llc,
    }
    failures["not mixed"] |= draws.exact and losses.size < MIN_EXACT_DRAWS
    status = next((name for name, failed in failures.items() if failed), "ok")
    margin = float(student.ppf(0.975, max(min(ess / 2, len(losses) * spans - 1), 1))) * se
    # Losses are skewed to the right, so the interval is symmetric in the logarithm.
    ends = np.array([-margin, margin])
    lo, hi = llc * np.exp(ends / llc) if llc > margin else llc + ends
    # Without a quadratic model, a step and a wall can only raise the loss.
    bias = smooth + walls
    widen = 0 if math.isnan(bias) else bias
    lo, hi = lo - widen, hi + (0 if math.isnan(draws.modelled) else widen)
    if draws.exact:  # a wall that none of N draws stood on has a height of about ln N
        hi += math.log(losses.size) / losses.size
    return Summary(status, llc, se, lo, hi, r_hat, ess, bias, landscape.kappa())


def _biases(draws: Draws, of_the_step: float, pull: float) -> tuple[float, float]:
    """That of the step and of the moves that were tamed, then that of walls."""
    if draws.exact:
        return 0, 0
    kept = np.s_[:, draws.first :]
    smooth = of_the_step + abs(draws.losses[kept].mean()) * draws.tamed[kept].mean()
    # The wall that one of many minibatches has is that much lower in U, and as many more go unseen.
    share = draws.wall_share
    jumps, unexplained = share * draws.jumps[kept], share * draws.unexplained[kept]
    if draws.watched:
        return smooth, wall_bias_from_jumps(jumps[np.isfinite(jumps)], pull) / share
    # At worst, all that is not quadratic is a wall. A large LLC also has smooth bends of both
    # signs that add up to several nats, and there only the excess of one sign can tell.
    bends = 0 if math.isnan(draws.modelled) else wall_bias(-unexplained)
    return smooth, max(0, wall_bias(unexplained) - bends) / share


def prompt_error(losses: Float[np.ndarray, "step prompt"], families: Sequence[int]) -> float:
    """The standard error due to the choice of prompts.

    The two halves of the run have independent noise, so their covariance over prompts is the
    variance of the prompts' true mean losses. Prompts of one family count as one.
    """
    family = np.unique(families, return_inverse=True)[1]
    if len(losses) < 2 or not family.any() or not np.isfinite(losses).all():
        return math.nan
    early, late = (
        np.bincount(family, half.mean(0) - half.mean()) for half in np.array_split(losses, 2)
    )
    return math.sqrt(max(np.cov(early, late)[0, 1], 0) * len(early)) / len(family)
