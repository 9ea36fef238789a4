"""Every component's curvature, and the quadratic LLC that follows from it. It needs no chains."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ..options import LLCOptions
from ..slt.curvature import gradient_grams
from ..slt.estimate import Plan
from ..stats import intervals, spectrum
from .bench import chunks
from .llc_targets import Target, all_nodes
from .study import Findings, Study

_COMPONENTS_IN_A_UNIT = 300  # each holds a sketch for every probe


def measure(study: Study, options: LLCOptions, targets: list[Target], plan: Plan) -> Findings:
    bench, prompts = study.bench, study.bench.task.discovery
    named = [target.parts[0] for target in targets if len(target.parts) == 1]
    every = list(dict.fromkeys(all_nodes(study) + named))
    shared = {"prompts": prompts, "n_probes": options.n_probes, "seed": options.seed}
    units = [
        bench.unit(f"spectrum from {group[0]}", gradient_grams, components=group, **shared)
        for group in chunks(every, _COMPONENTS_IN_A_UNIT)
    ]
    results = bench.run("spectrum", units)
    grams = np.concatenate([result["gram"] for result in results])
    collisions = np.concatenate([result["collisions"] for result in results])
    table = pd.DataFrame(
        {"component": str(component)} | spectrum.summarise(gram, chance, plan.n_beta, plan.gamma)
        for component, gram, chance in zip(every, grams, collisions)
    )
    table = table.join(_effects(study), on="component")
    table["reason"] = np.select(
        [table["fisher_trace"] == 0, table[["llc_quadratic", "effective_rank"]].isna().any(axis=1)],
        ["nothing that it does reaches the output", "too many directions count: raise --n-probes"],
        "",
    )
    draws = {"spectrum/gram": grams, "spectrum/collisions": collisions}
    return Findings({"10_spectrum": table}, draws)


def _effects(study: Study) -> pd.DataFrame:
    """Of heads and MLPs, also where the circuit is one of edges."""
    if study.bench.nodes == "edges":
        study = replace(study, bench=replace(study.bench, nodes="heads+mlps"))
    found = intervals.UNDEFINED if study.lacking else study.mean_effects()
    return pd.DataFrame({"effect": found.value, "effect_se": found.se}, study.bench.names)
