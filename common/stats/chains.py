"""An LLC, its errors and its status, as pure functions of raw SGLD draws."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from arviz_stats.base import array_stats
from jaxtyping import Bool, Float, Int
from scipy.stats import t as student

MIN_DRAWS = 96
MIN_ESS = 50
MAX_R_HAT = 1.1

ADVICE = {
    "ok": "",
    "diverged": "the loss left the finite range: lower --step-size or raise --localization",
    "not mixed": "the chains do not agree: raise --max-steps, or --localization (to 1e5 on Pythia)",
    "imprecise": "the budget ended above --rel-error: raise --max-steps",
    "negative": "the trained weights are no minimum of this loss: use --loss kl",
    "biased": "the step's bias may pass the standard error: lower --step-size or raise --max-steps",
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
    step_sizes: Float[np.ndarray, "step"]
    first: int

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "Draws":
        return cls(*(stored[field.name][()] for field in fields(cls)))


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


def curvature(losses: np.ndarray, forces: np.ndarray, gamma: float) -> float:
    """kappa: n_beta h / gamma, averaged over directions by their share of the loss.

    Along a direction of curvature h, force = 2 n_beta h loss. Measured on the chains, it includes
    the minibatches' noise and what the weights' distance from w0 does to the landscape.
    """
    return float(forces.mean() / max(2 * gamma * np.abs(losses).mean(), 1e-30))


def relative_bias(pull: float, kappa: float, sampler: str) -> float:
    """The share of the LLC that is due to the step, where pull = step * gamma / 2.

    docs/llc.md derives both formulas.
    """
    if sampler == "rmsprop":
        return math.nan
    if sampler == "sgld":
        excess, room = pull * (1 + kappa), 2 - pull * (1 + kappa)
    else:
        excess, room = pull * kappa**2 / (1 + kappa), 4 - pull * (2 + kappa)
    return excess / room if room > 0 else math.inf


def pull_for(bias: float, kappa: float) -> float:
    """The inverse of `relative_bias`, for the corrected sampler."""
    return 4 * bias / (kappa**2 / (1 + kappa) + bias * (2 + kappa))


def summarise(draws: Draws, gamma: float, sampler: str, rel_error: float) -> Summary:
    if not (np.isfinite(draws.losses[:, -1]).all() and np.isfinite(draws.forces[:, -1]).all()):
        return Summary("diverged")
    losses, forces, folds = (x[:, draws.first :] for x in (draws.losses, draws.forces, draws.folds))
    if losses.shape[1] < 8:
        return Summary("not mixed")
    llc = float(losses.mean())
    if not np.ptp(losses):  # nothing that the component does reaches the output
        return Summary("ok", llc, 0, llc, llc, step_bias=0, curvature=0)
    # Every step uses every minibatch, so their differences add nothing to the mean's error.
    fold_means = np.bincount(folds.flat, losses.flat) / np.bincount(folds.flat)
    residuals = losses - fold_means[folds]
    ess = min(float(array_stats.ess(residuals, method="mean")), losses.size)
    r_hat = float(array_stats.rhat(residuals))
    se = float(residuals.std(ddof=len(fold_means))) / math.sqrt(ess)
    pull = draws.step_sizes[draws.first :].mean() * gamma / 2
    kappa = curvature(losses, forces, gamma)
    # Flat directions forget their past in about 1 / pull steps. In a run of few such spans the
    # autocorrelation cannot show them, and only the differences between chains do.
    spans = losses.shape[1] * pull
    if spans < 4:
        se = max(se, float(residuals.mean(1).std(ddof=1)) / math.sqrt(len(losses)))
    bias = abs(llc) * (relative_bias(pull, kappa, sampler) + draws.tamed[:, draws.first :].mean())
    failures = {
        "biased": bias > se,
        "not mixed": not (r_hat < MAX_R_HAT and ess >= MIN_ESS and spans >= 1),
        "negative": llc < 0,
        "imprecise": se > rel_error * llc,
        "unchecked": math.isnan(bias),
    }
    status = next((name for name, failed in failures.items() if failed), "ok")
    margin = float(student.ppf(0.975, max(min(ess / 2, len(losses) * spans - 1), 1))) * se
    # Losses are skewed to the right, so the interval is symmetric in the logarithm.
    ends = np.array([-margin, margin])
    lo, hi = llc * np.exp(ends / llc) if llc > margin else llc + ends
    return Summary(status, llc, se, lo, hi, r_hat, ess, bias, kappa)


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
