"""How complex is each component? Local learning coefficients, by SGLD and from the curvature."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from .. import components
from ..components import Component
from ..options import LLCOptions
from ..seeds import derive, stream
from ..slt.curvature import gradient_grams
from ..slt.estimate import Plan
from ..slt.llc import draw_chains
from ..stats import chains, intervals, spectrum
from ..stats.chains import Draws
from . import llc_context
from .bench import chunks
from .study import Findings, Study

N_CONTROLS = 8
N_RANDOM_SETS = 4
_TRACE_POINTS = 60


@dataclass(frozen=True)
class Target:
    """What one set of chains moves."""

    name: str
    parts: tuple[Component, ...]
    kind: str  # circuit, control, other, joint or random set


def measure(study: Study, options: LLCOptions) -> Findings:
    members = components.touched(study.members) if study.has_circuit or study.supplied else None
    targets = _targets(study, options, members)
    plans = _plans(options, study.bench.task.n)
    study.announce(
        study.bench.task.n * (15 * len(targets) * (len(plans) + 3 * options.robustness) + 70)
    )
    sampler = _Sampler(study, options)
    prompts = study.bench.task.discovery
    runs = [
        sampler.run(f"plan{i}", targets, [plan] * len(targets), prompts)
        for i, plan in enumerate(plans)
    ]
    curvature = _spectrum(study, options, targets, plans[0], sampler.draws)
    table = runs[0].merge(curvature[["component", "effect", "effect_se"]], how="left")
    table = table.assign(**llc_context.relative(table))
    for frame in table, curvature:
        inside = [None if members is None else name in members for name in frame["component"]]
        frame.insert(1, "in_circuit", pd.Series(inside, dtype="boolean"))
    tables = {"10_llc": table, "10_spectrum": curvature, "10_traces": sampler.traces(table)}
    if len(plans) > 1:
        tables["10_curves"] = pd.concat(runs, ignore_index=True)
    variants = sampler.variants(targets, plans[0], table) if options.robustness else {}
    if variants:
        tables["10_robustness"] = llc_context.robustness(table, variants)
    tables["10_summary"] = llc_context.summary(table, curvature, variants)
    return Findings(tables, sampler.draws)


def _plans(options: LLCOptions, n: int) -> list[Plan]:
    return [
        Plan(
            n / math.log(n) if n_beta == "auto" else float(n_beta),
            gamma,
            options.rel_error,
            options.max_steps,
            options.sampler,
            options.step_size,
            "gaussian" if options.sampler == "corrected" else "trained",
        )
        for n_beta, gamma in product(options.n_beta, options.localization)
    ]


def _targets(study: Study, options: LLCOptions, members: list[str] | None) -> list[Target]:
    shape, words = study.bench.runner.engine.shape, options.components
    every = components.nodes(shape, mlps=study.bench.nodes != "heads")
    inside = [c for c in every if str(c) in (members or ())]
    outside = [c for c in every if c not in inside and c.kind == "head"]
    order = stream(options.seed, "controls").permutation(len(outside))
    controls = [outside[i] for i in sorted(order[:N_CONTROLS])]
    sets = {"circuit": inside, "joint": inside, "controls": controls, "all": every}
    chosen = [
        c
        for word in words
        for c in (sets[word] if word in sets else [components.parse(word, shape)])
    ]
    compared = outside if "all" in words else controls * ("controls" in words)
    targets = [
        Target(str(c), (c,), "circuit" if c in inside else "control" if c in compared else "other")
        for c in dict.fromkeys(chosen)
    ]
    if "joint" in words and inside:
        targets.append(Target("circuit", tuple(inside), "joint"))
        for index in range(N_RANDOM_SETS):
            rng, parts = stream(options.seed, "random set", index), []
            for kind in "head", "mlp":  # as many of each kind, and so as many weights
                pool = [c for c in every if c.kind == kind]
                parts += [
                    pool[i]
                    for i in rng.permutation(len(pool))[: sum(c.kind == kind for c in inside)]
                ]
            targets.append(Target(f"random set {index + 1}", tuple(parts), "random set"))
    return targets


class _Sampler:
    """Runs chains, and keeps every raw draw under `<label>/<component>/<field>`."""

    def __init__(self, study: Study, options: LLCOptions) -> None:
        self.bench, self.options = study.bench, options
        self.draws: dict[str, np.ndarray] = {}

    def run(
        self, label: str, targets: Sequence[Target], plans: Sequence[Plan], prompts: Sequence[int]
    ) -> pd.DataFrame:
        seed = derive(self.options.seed, "sgld", label)
        shared = {"prompts": list(prompts), "loss": self.options.loss, "seed": seed}
        units = [
            self.bench.unit(
                f"LLC of {t.name}", draw_chains, components=t.parts, plan=plan, **shared
            )
            for t, plan in zip(targets, plans)
        ]
        rows, families = [], [self.bench.task.families[i] for i in prompts]
        for target, plan, raw in zip(targets, plans, self.bench.run("LLC", units)):
            self.draws |= {f"{label}/{target.name}/{key}": value for key, value in raw.items()}
            rows.append({"component": target.name, "kind": target.kind} | _row(raw, plan, families))
            rows[-1]["parts"] = " ".join(map(str, target.parts)) if len(target.parts) > 1 else ""
        return pd.DataFrame(rows)

    def variants(
        self, targets: list[Target], plan: Plan, baseline: pd.DataFrame
    ) -> dict[str, pd.DataFrame]:
        task = self.bench.task
        halved = [replace(plan, step_size=step / 2) for step in baseline["step_size"].tolist()]
        restarted = replace(plan, start="trained" if plan.start == "gaussian" else "gaussian")
        others = task.heldout[: task.n] if len(task.heldout) >= task.n else task.discovery[::2]
        variants = {
            "half_step": (halved, task.discovery),
            "other_prompts": ([plan] * len(targets), others),
            "other_start": ([restarted] * len(targets), task.discovery),
        }
        return {name: self.run(name, targets, *variant) for name, variant in variants.items()}

    def traces(self, table: pd.DataFrame) -> pd.DataFrame:
        """Thinned for plotting; the run's draws.npz has every step."""
        frames = []
        for name in table["component"]:
            losses, first = (self.draws[f"plan0/{name}/{key}"] for key in ("losses", "first"))
            steps = np.unique(np.linspace(0, losses.shape[1] - 1, _TRACE_POINTS).astype(int))
            chain, step = (x.flatten() for x in np.meshgrid(range(len(losses)), steps))
            columns = {
                "chain": chain,
                "step": step,
                "loss": losses[chain, step],
                "kept": step >= first,
            }
            frames.append(pd.DataFrame({"component": name} | columns))
        return pd.concat(frames, ignore_index=True)


def _row(raw: dict[str, np.ndarray], plan: Plan, families: list[int]) -> dict[str, Any]:
    draws = Draws.of(raw)
    found = chains.summarise(draws, plan.gamma, plan.sampler, plan.rel_error)
    steps, n = raw["by_prompt"].shape
    kept = (np.arange(steps) >= draws.first) & ~draws.tamed.any(0)
    return asdict(found) | {
        "llc_se_prompts": chains.prompt_error(raw["by_prompt"][kept], families),
        "n_params": int(raw["n_params"]),
        "bits": found.llc * math.log2(n),
        "bits_se": found.llc_se * math.log2(n),
        "n_beta": plan.n_beta,
        "localization": plan.gamma,
        "step_size": draws.step_sizes[-1],
        "n_steps": len(draws.step_sizes),
        "reason": chains.ADVICE[found.status],
    }


def _spectrum(
    study: Study,
    options: LLCOptions,
    targets: list[Target],
    plan: Plan,
    draws: dict[str, np.ndarray],
) -> pd.DataFrame:
    bench, prompts = study.bench, study.bench.task.discovery
    every = components.nodes(bench.runner.engine.shape, mlps=bench.nodes != "heads")
    every = list(dict.fromkeys(every + [t.parts[0] for t in targets if len(t.parts) == 1]))
    shared = {"prompts": prompts, "n_probes": options.n_probes, "seed": options.seed}
    units = [
        bench.unit(f"spectrum from {group[0]}", gradient_grams, components=group, **shared)
        for group in chunks(every, 300)
    ]
    results = bench.run("spectrum", units)
    grams, collisions = (
        np.concatenate([r[key] for r in results]) for key in ("gram", "collisions")
    )
    draws |= {"spectrum/gram": grams, "spectrum/collisions": collisions}
    table = pd.DataFrame(
        spectrum.summarise(*pair, plan.n_beta, plan.gamma) for pair in zip(grams, collisions)
    )
    table.insert(0, "component", list(map(str, every)))
    effects = pd.DataFrame(np.nan, table["component"], ["effect", "effect_se"])
    if not study.lacking:
        by_node = (
            replace(study, bench=replace(bench, nodes="heads+mlps"))
            if bench.nodes == "edges"
            else study
        )
        found = intervals.mean(bench.sample(by_node.effect_values(prompts), prompts))
        effects.loc[by_node.bench.names] = np.column_stack([found.value, found.se])
    table = table.join(effects, on="component")
    table["reason"] = np.select(
        [table["fisher_trace"] == 0, table[["llc_quadratic", "effective_rank"]].isna().any(axis=1)],
        ["nothing that it does reaches the output", "too many directions count: raise --n-probes"],
        "",
    )
    return table
