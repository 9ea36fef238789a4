"""How complex is each component? Local learning coefficients, by SGLD and from the curvature."""

from dataclasses import replace

import pandas as pd

from ...components import Component
from ...inputs.corpus import Corpus
from ...options import LLCOptions
from ...stats import intervals
from ...work.runner import Runner
from ..study import Measured, Study
from . import comparisons, cuts, data, spectrum
from .sampler import Sampler, levels_of, plan_of
from .targets import all_nodes, members_of, of_study
from .work import Work, measure_work


def measure(study: Study[LLCOptions]) -> Measured:
    options, task, runner = study.options, study.task, study.patcher.runner
    sampler = Sampler(task, options, of_study(study))
    runs = len(levels_of(options, task.n)) + 3 * options.robustness
    each = 4 if options.scale == "relative" else 12
    study.announce(task.n * (each * len(sampler.targets) * runs + 120))
    nodes = all_nodes(runner.engine, study.patcher.nodes)
    return _measure(runner, sampler, nodes, _effects(study), members_of(study))


def measure_corpus(runner: Runner, sampler: Sampler) -> Measured:
    """Every head's work and curvature take long here, and serve only the relative scale's cut."""
    options = sampler.options
    assert isinstance(sampler.data, Corpus)
    has_cut = options.scale == "relative" and options.has_sets
    nodes = all_nodes(runner.engine, options.nodes) if has_cut else []
    effects = pd.DataFrame(columns=["effect", "effect_se"], dtype=float)
    found = _measure(runner, sampler, nodes, effects, None)
    return Measured({"10_corpus": data.corpus_table(sampler.data)} | found.tables, found.draws)


def _measure(
    runner: Runner,
    sampler: Sampler,
    nodes: list[Component],
    effects: pd.DataFrame,
    members: list[str] | None,
) -> Measured:
    """Without `nodes` there is no spectrum."""
    options, prompts = sampler.options, data.chosen(sampler.data)
    levels, sets = levels_of(options, sampler.data.n), [target.parts for target in sampler.targets]
    work: Work = {}
    if options.scale == "relative":
        work = measure_work(runner, sampler.data, prompts, [(node,) for node in nodes], sets)
    named = [parts[0] for parts in sets if len(parts) == 1 and parts[0].in_layer and nodes]
    every = list(dict.fromkeys(nodes + named))
    curvature, draws = spectrum.measure(runner, sampler, every, levels[0], work, effects)
    runs = [
        sampler.run(runner, f"plan{i}", level, [plan_of(options)] * len(sets), prompts, work)
        for i, level in enumerate(levels)
    ]
    table = runs[0].join(effects, on="component")
    table = table.assign(**comparisons.given_depth_and_effect(table))
    table = table.join(cuts.at_equal_work(table, curvature, sampler.draws, options.seed))
    for frame in table, curvature:
        inside = [None if members is None else name in members for name in frame["component"]]
        frame.insert(1, "in_circuit", pd.Series(inside, dtype="boolean"))
    tables = {"10_llc": table} | ({"10_spectrum": curvature} if every else {})
    tables["10_traces"] = sampler.traces()
    if len(levels) > 1:
        tables["10_curves"] = pd.concat(runs, ignore_index=True)
    variants = _variants(runner, sampler, table, work) if options.robustness else {}
    if variants:
        tables["10_robustness"] = comparisons.robustness(table, variants)
    tables["10_summary"] = comparisons.summary(table, curvature, variants)
    for frame in tables.values():
        frame.insert(1, "scale", options.scale)
    return Measured(tables, sampler.draws | draws)


def _variants(
    runner: Runner, sampler: Sampler, table: pd.DataFrame, work: Work
) -> dict[str, pd.DataFrame]:
    plan, sets = plan_of(sampler.options), [target.parts for target in sampler.targets]
    prompts, others = data.chosen(sampler.data), data.others(sampler.data)
    halved = [replace(plan, step_size=step / 2) for step in table["step_size"].tolist()]
    restarted = replace(plan, start="trained" if plan.start == "gaussian" else "gaussian")
    other_work = work and measure_work(runner, sampler.data, others, sets)
    changes = {
        "half_step": (halved, prompts, work),
        "other_prompts": ([plan] * len(sets), others, other_work),
        "other_start": ([restarted] * len(sets), prompts, work),
    }
    level = levels_of(sampler.options, sampler.data.n)[0]
    return {name: sampler.run(runner, name, level, *each) for name, each in changes.items()}


def _effects(study: Study) -> pd.DataFrame:
    """Of heads and MLPs, also where the circuit is one of edges."""
    discovery = study.discovery
    if study.patcher.nodes == "edges":
        discovery = replace(discovery, patcher=replace(study.patcher, nodes="heads+mlps"))
    found = intervals.UNDEFINED if discovery.lacking else discovery.mean_effects()
    return pd.DataFrame({"effect": found.value, "effect_se": found.se}, discovery.patcher.names)
