"""From the raw draws of one set of chains to its row of `10_llc`."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from ...inputs.corpus import Corpus
from ...slt.estimate import Plan
from ...slt.sampling import Temperature
from ...slt.texts import Data
from ...slt.work import IDLE
from ...stats import chains, intervals
from ...stats.chains import Draws, Summary
from ...storage.units import Result
from .data import mean
from .targets import Target

Level = Temperature | float  # on the relative scale, a resolution

_DETAILS = (
    *("llc_se_prompts", "work", "work_se", "n_params", "bits", "bits_se"),
    *("resolution", "n_beta", "localization", "step_size", "n_steps"),
)
_ADVICE_ON_A_CORPUS = chains.ADVICE | {
    "biased": "the step's bias is too large: raise --batch-size or --max-steps, or lower "
    "--step-size",
    "walls": "the loss has walls that the steps cannot feel, and the exact sampler reads every "
    "document at each step: lower --n-prompts and raise --max-steps",
    "idle": "it does next to no work on these documents, so it has no relative LLC",
}


def temperature_of(
    level: Level, data: Data, work: np.ndarray | None, prompts: Sequence[int]
) -> tuple[Temperature, dict[str, float]]:
    """And the columns of the work that it follows from, which the absolute scale leaves empty."""
    if isinstance(level, Temperature):
        return level, {"work": math.nan, "work_se": math.nan}
    assert work is not None
    found = mean(data, work, prompts)
    columns = {"work": found.value, "work_se": found.se}
    return Temperature.relative(level, max(found.value, IDLE)), columns


def row_of(
    data: Data, target: Target, level: Level, plan: Plan, prompts: Sequence[int], raw: Result
) -> dict[str, Any]:
    row: dict[str, Any] = {"component": target.name, "kind": target.kind}
    row |= asdict(Summary("idle")) | dict.fromkeys(_DETAILS, math.nan)
    row["parts"] = " ".join(map(str, target.parts)) if len(target.parts) > 1 else ""
    row["resolution"] = math.nan if isinstance(level, Temperature) else level
    level, of_work = temperature_of(level, data, raw.get("work"), prompts)
    row |= of_work
    if "losses" in raw:
        draws = Draws.of(raw)
        row |= asdict(chains.summarise(draws, level.gamma, plan.sampler, plan.rel_error))
        row |= {"n_beta": level.n_beta, "localization": level.gamma}
        row |= {"n_params": int(raw["n_params"]), "n_steps": int(draws.passes[-1])}
        row["step_size"] = draws.step_sizes[-1]
        if isinstance(data, Corpus):
            row["llc_se_prompts"] = _error_from_documents(data, raw, row)
        else:
            row |= _of_prompts([data.families[i] for i in prompts], raw, draws, row)
    advice = _ADVICE_ON_A_CORPUS if isinstance(data, Corpus) else chains.ADVICE
    return row | {"reason": advice[row["status"]]}


def _of_prompts(
    families: list[int], raw: Result, draws: Draws, row: dict[str, Any]
) -> dict[str, float]:
    if "left_out" in raw:
        share = intervals.from_replicates(1, raw["left_out"] / draws.modelled).se
        return {"llc_se_prompts": abs(row["llc"]) * share if len(set(families)) > 1 else math.nan}
    kept = (np.arange(len(draws.passes)) >= draws.first) & (draws.exact | ~draws.tamed.any(0))
    bits = math.log2(len(families))
    error = chains.prompt_error(raw["by_prompt"][kept], families)
    return {"bits": row["llc"] * bits, "bits_se": row["llc_se"] * bits, "llc_se_prompts": error}


@np.errstate(all="ignore")
def _error_from_documents(corpus: Corpus, raw: Result, row: dict[str, Any]) -> float:
    """An upper bound on what as many other documents would change.

    A document's mean loss has some of the chains' noise too. And an error in the work changes the
    temperature by its own share, but the LLC by less.
    """
    shares = corpus.positions[raw["documents"]] / corpus.positions.mean()
    residuals = raw["by_document"] - shares * raw["by_document"].sum() / shares.sum()
    from_work = row["llc"] * row["work_se"] / row["work"] if "work" in raw else 0
    return float(np.hypot(residuals.std(ddof=1) / math.sqrt(corpus.n), from_work))
