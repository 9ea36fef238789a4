"""Every component's curvature, and the quadratic LLC that follows from it. It needs no chains."""

import numpy as np
import pandas as pd

from ...components import Component
from ...slt.curvature import gradient_grams
from ...slt.work import IDLE
from ...stats import spectrum
from ...stats.chains import ADVICE
from ...work.runner import Runner
from ..patcher import chunks
from .data import chosen, unit
from .rows import Level, temperature_of
from .sampler import Sampler
from .work import Work

_DRAWS_IN_A_UNIT = 40_000  # over its components; each draw holds a sketch
_GROUPS = 8  # of prompts, each of which gives a draw of its own. Relative LLCs need that many


def measure(
    runner: Runner,
    sampler: Sampler,
    every: list[Component],
    level: Level,
    work: Work,
    effects: pd.DataFrame,
) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
    """The table, and its raw draws."""
    if not every:
        empty = pd.DataFrame(columns=["component", "work", "llc_quadratic"], dtype=float)
        return empty.astype({"component": str}), {}
    data, prompts, options = sampler.data, chosen(sampler.data), sampler.options
    n_probes, n_groups = options.n_probes or 0, min(_GROUPS, len(prompts)) if work else 1
    shared = {
        "scale": options.scale,
        "n_probes": n_probes,
        "n_groups": n_groups,
        "seed": options.seed,
    }
    units = [
        unit(data, f"spectrum from {part[0]}", gradient_grams, prompts, components=part, **shared)
        for part in chunks(every, max(1, _DRAWS_IN_A_UNIT // (n_probes * n_groups)))
    ]
    results = runner.map(f"{data.name}: spectrum", units)
    grams = np.concatenate([result["gram"] for result in results])
    collisions = np.concatenate([result["collisions"] for result in results])
    rows = []
    for component, gram, chance in zip(every, grams, collisions):
        temperature, of_work = temperature_of(level, data, work.get((component,)), prompts)
        found = spectrum.summarise(gram, n_probes, chance, temperature.gamma / temperature.n_beta)
        rows.append({"component": str(component), **of_work, **found})
    table = pd.DataFrame(rows).join(effects, on="component")
    table.loc[table["work"] < IDLE, ["llc_quadratic", "llc_quadratic_se"]] = np.nan
    causes = {
        ADVICE["idle"]: table["work"] < IDLE,
        "nothing that it does reaches the output": table["fisher_trace"] == 0,
        "too many directions count: raise --n-probes": (
            table[["llc_quadratic", "effective_rank"]].isna().any(axis=1)
        ),
    }
    table["reason"] = np.select(list(causes.values()), list(causes), "")
    return table, {"spectrum/gram": grams, "spectrum/collisions": collisions}
