"""Would other reasonable choices give the same scores, circuit and faithfulness?"""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ... import components
from ...options import SensitivityOptions
from ...patching.metrics import FLAT_AT_CLEAN
from ...stats import intervals
from ..patcher import Patcher
from ..study import Measured, Study
from . import gap, merits, methods, sweep
from .cells import Cells, by_writer, measure_cells, with_exact

log = logging.getLogger(__name__)

# Each exact effect is a forward pass, and an edge circuit has hundreds of members.
MOST_EXACT_EDGES = 48


def measure(study: Study[SensitivityOptions]) -> Measured:
    """What the verdicts rest on comes first, and the long work of the CVs last."""
    options, patcher, n = study.options, study.patcher, study.task.n
    cv_passes = {"exact": len(patcher.names) * 3, "ig-gates": 90}.get(options.cv_method, 16)
    slower = 2 if patcher.nodes == "edges" else 1
    study.announce(n * (450 + 3.5 * cv_passes) * slower + study.discovery.passes(n, 1))
    if len(patcher.task.corruptions) < 2:
        name = patcher.task.name
        log.warning(f"{name} has no second corruption, so its share of the variance is undefined")
    tables: dict[str, pd.DataFrame] = {}
    for part in merits, gap, sweep, methods:
        tables |= part.measure(study)
        study.show_progress(tables)
    tables = _variation(study) | tables
    return Measured(tables, {"effects": study.discovery.effect_values(patcher.task.discovery)})


def _variation(study: Study[SensitivityOptions]) -> dict[str, pd.DataFrame]:
    """For edges, only the circuit's are listed cell by cell: GPT-2 would have 780,000 rows."""
    patcher, options, members = study.patcher, study.options, study.circuit.indices
    own, of_edges = study.discovery.mean_effects(), patcher.nodes == "edges"
    shown: Sequence[int] = members if of_edges else range(len(patcher.names))
    strongest = sorted(members, key=lambda i: -abs(own.value[i]))[:MOST_EXACT_EDGES]
    # For nodes under every metric, so that the comparison of methods finds this work done.
    metrics = [options.metric] if of_edges else patcher.metrics
    checks = _ap_against_exact(study, patcher, sorted(strongest) if of_edges else shown, metrics)
    distrusted = _distrusted(study, checks, members)
    cells = measure_cells(patcher, options.cv_method, options.metric, distrusted)
    table = cells.variation(study.members).assign(**own.columns("effect")).join(checks)
    tables = {"29_hyperparam_sensitivity": table, "29_effects": cells.effects(shown)}
    return tables | {"29_nodes": _nodes(study, cells)} if of_edges else tables


def _ap_against_exact(
    study: Study, patcher: Patcher, checked: Sequence[int], metrics: list[str]
) -> pd.DataFrame:
    """Effects under the user's own choices, and where `ap` is wrong about them."""
    prompts, metric = study.task.discovery, study.options.metric
    exact = patcher.exact(prompts, checked, study.setting, metrics)[:, metrics.index(metric)]
    true = intervals.mean(patcher.sample(exact, prompts))
    table = pd.DataFrame(true.columns("effect_exact"), index=list(checked))
    if metric not in FLAT_AT_CLEAN:
        ap = patcher.effects(prompts, "ap", [study.setting], [metric])[:, 0, 0][:, checked]
        table = table.assign(**intervals.mean(patcher.sample(ap, prompts)).columns("effect_ap"))
        error = intervals.mean(patcher.sample(ap - exact, prompts))
        larger = np.maximum(table["effect_ap"].abs(), table["effect_exact"].abs())
        wrong = error.clear_of_zero() & (np.abs(error.value) > larger / 2)
        table["ap_disagrees"] = pd.array(wrong, dtype="boolean")
    return table


def _distrusted(study: Study, checks: pd.DataFrame, members: Sequence[int]) -> list[int]:
    """The members whose CV would describe `ap`'s error and not the component."""
    if study.options.cv_method != "ap":
        return []
    return sorted(set(checks.index[checks["ap_disagrees"]]) & set(members))


def _nodes(study: Study[SensitivityOptions], edges: Cells) -> pd.DataFrame:
    """The reading needs the CV of each node at an end of the circuit's edges."""
    options, nodes = study.options, replace(study.patcher, nodes="heads+mlps")
    touched = components.touched(study.members)
    members = [nodes.names.index(name) for name in touched]
    cells = by_writer(study.patcher, options.cv_method, options.metric, edges)
    if options.cv_method != "ap" or not members:
        return cells.variation(touched)
    checks = _ap_against_exact(study, nodes, members, [options.metric])
    cells = with_exact(cells, nodes, options.metric, _distrusted(study, checks, members))
    return cells.variation(touched).join(checks)
