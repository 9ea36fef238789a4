"""Does a circuit stay faithful on other prompts, other templates and under resampling?"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ...circuits import Circuit
from ...patching.ablations import Setting
from ...stats.agreement import Circuits, Subsets
from ...stats.faithfulness import NO_SIGNAL, contrast, faithfulness, is_defined, ratio
from ...stats.intervals import UNDEFINED, Sample, jackknife
from ...stats.selection import jaccard
from ..chance import random_circuits, with_draws
from ..discovery import Search
from ..study import Study

MOST_STRUCTURES = 50
# Partitions are added until the choice among them costs the gap no more error than this.
_PARTITION_ERROR = 0.005
_LEAST_PARTITIONS = 3


@np.errstate(all="ignore")
def complement(study: Study, subsets: Subsets, circuits: Circuits) -> dict[str, Any]:
    """Each subset's circuit, on its own prompts against all the others."""
    pool = list(range(subsets.shape[-1]))
    weighted: list[np.ndarray] = []
    for turn in np.split(np.arange(len(subsets)), range(_LEAST_PARTITIONS, len(subsets), 2)):
        flat = circuits[turn].reshape(-1, circuits.shape[-1])
        sample = study.scored("complements", pool, list(map(Circuit.where, flat)))
        for inside, triples in zip(subsets[turn], np.split(sample.values, len(turn), axis=1)):
            sides = np.stack([inside.T, ~inside.T], axis=1)
            weighted.append(triples[:, None] * sides[..., None])  # [prompt, side, part, 3]
        by_partition = ratio(np.mean(weighted, axis=1, dtype=float)).mean(-1)
        if not _error(by_partition[:, 0] - by_partition[:, 1]) > _PARTITION_ERROR:
            break
    values = Sample(np.stack(weighted, axis=2), sample.families)
    over_prompts = jackknife(lambda m: _with_gap(ratio(m).mean((1, 2))), values)
    over_partitions = _error(_with_gap(by_partition.T).T)
    found = replace(over_prompts, se=np.hypot(over_prompts.se, over_partitions))
    found = found.where(is_defined(sample).all() & np.isfinite(found.se))
    columns = {"complement_subsets": len(weighted) * subsets.shape[1]}
    names = "faithfulness_subset", "faithfulness_complement", "gap_complement"
    for index, name in enumerate(names):
        columns |= found[index].columns(name)
    return columns


def _with_gap(sides: np.ndarray) -> np.ndarray:
    return np.stack([*sides, sides[0] - sides[1]])


def _error(values: np.ndarray) -> np.ndarray:
    return values.std(0, ddof=1) / np.sqrt(len(values))


def ablations(study: Study) -> dict[str, Any]:
    """Held-out faithfulness with the rest resampled, beside mean ablation and random circuits."""
    patcher, circuit, prompts = study.patcher, study.circuit, study.task.heldout

    def scored(ablation: str, circuits: list[Circuit], metrics: list[str]) -> Sample:
        setting = Setting.of(ablation, patcher.corruption)
        triples = patcher.triples(ablation, prompts, circuits, setting, metrics)
        return patcher.sample(triples[:, :, metrics.index(study.options.metric)], prompts)

    random = next(random_circuits(len(circuit), len(patcher.names), patcher.task.seed))
    resampled = scored("resample", [circuit, *random], [study.options.metric])
    each, average = faithfulness(resampled), contrast(lambda f: f[1:].mean(), resampled)
    average = with_draws(average, each.value[1:])
    under_mean = UNDEFINED
    if patcher.corruption:  # under every metric, as script 29 stores it
        under_mean = faithfulness(scored("mean", [circuit], patcher.metrics))[0]
    return (
        each[0].columns("faithfulness_resample")
        | under_mean.columns("faithfulness_mean")
        | average.columns("faithfulness_random")
    )


def reasons(row: dict[str, Any], corrupted: bool) -> list[str]:
    names = "gap_complement", "faithfulness_resample", "faithfulness_mean"
    causes = dict.fromkeys(names, NO_SIGNAL)
    if not corrupted:
        causes["faithfulness_mean"] = "there are no corrupted prompts to average"
    return [f"{name}: {cause}" for name, cause in causes.items() if np.isnan(row[name])]


def templates(study: Study) -> pd.DataFrame:
    """For each structure: the circuit found without it, beside the one found on the whole pool."""
    task, size = study.task, len(study.patcher.names)
    pool = list(range(len(task.prompts)))
    structures = np.array([prompt.row.structure for prompt in task.prompts])
    held = {name: np.flatnonzero(structures == name).tolist() for name in sorted(set(structures))}
    if not 2 <= len(held) <= MOST_STRUCTURES:
        reason = f"needs a column `structure` with 2 to {MOST_STRUCTURES} different values"
        return pd.DataFrame({"structure": [""], "faithfulness": np.nan, "reason": reason})
    families = np.array(task.families)
    rests = [
        np.flatnonzero(~np.isin(families, families[prompts])).tolist() for prompts in held.values()
    ]
    searches = [Search(rest or pool, study.discovery.threshold) for rest in [pool, *rests]]
    whole, *circuits = study.discovery.circuits(searches, pool)
    rows = []
    for (name, prompts), rest, circuit in zip(held.items(), rests, circuits):
        row: dict[str, Any] = {"structure": name, "n_prompts": len(prompts)}
        if not rest:
            rows.append(row | {"reason": "every other prompt is the mirror image of one of these"})
            continue
        sample = study.scored(f"without {name}", prompts, [circuit, whole])
        found = faithfulness(sample)
        row |= {"size": len(circuit), "jaccard": jaccard(circuit.mask(size), whole.mask(size))}
        row |= found[0].columns("faithfulness") | found[1].columns("faithfulness_seen")
        row |= contrast(lambda f: f[0] - f[1], sample).columns("change")
        rows.append(row | {"reason": NO_SIGNAL * bool(np.isnan(found.value[0]))})
    return pd.DataFrame(rows)
