"""Chains for each target, as units of work."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd

from ...options import LLCOptions
from ...seeds import derive
from ...slt.estimate import Plan
from ...slt.sampling import Temperature, absolute_chains, relative_chains
from ...slt.texts import Data
from ...slt.work import IDLE
from ...storage.units import Result
from ...work.runner import Runner
from ...work.units import Unit
from .data import unit
from .rows import Level, row_of
from .targets import Target
from .work import Work

_TRACE_POINTS = 60
_SHARING = 32  # components that find their stiff directions in the same passes


def levels_of(options: LLCOptions, n: int) -> list[Level]:
    temperatures = [
        Temperature(n / math.log(n) if n_beta == "auto" else float(n_beta), gamma)
        for n_beta, gamma in product(options.n_beta or (), options.localization or ())
    ]
    return [*temperatures, *(options.resolution or ())]


def plan_of(options: LLCOptions) -> Plan:
    start = "gaussian" if options.sampler == "corrected" else "trained"
    return Plan(
        options.rel_error, options.max_steps, str(options.sampler), options.step_size, start
    )


class Sampler:
    """Keeps every raw draw under `<label>/<component>/<field>`, and holds no model.

    Wherever there are `plans`, there is one for each target.
    """

    def __init__(self, data: Data, options: LLCOptions, targets: Sequence[Target]) -> None:
        self.data, self.options, self.targets = data, options, targets
        self.draws: dict[str, np.ndarray] = {}

    def run(
        self,
        runner: Runner,
        label: str,
        level: Level,
        plans: Sequence[Plan],
        prompts: Sequence[int],
        work: Work,
    ) -> pd.DataFrame:
        """`work` is empty on the absolute scale."""
        units = self.units(level, plans, prompts, work)
        results = dict(zip(units, runner.map(f"{self.data.name}: LLC", list(units.values()))))
        raw = {t: results[t] if t in units else {"work": work[t.parts]} for t in self.targets}
        return self.table(label, level, plans, prompts, raw)

    def units(
        self, level: Level, plans: Sequence[Plan], prompts: Sequence[int], work: Work | None
    ) -> dict[Target, Unit]:
        """For those not known to be idle. Without `work`, a unit that needs it measures it."""
        own_plan = dict(zip(self.targets, plans))
        busy = [t for t in self.targets if not work or work[t.parts].mean() >= IDLE]
        busy.sort(key=lambda target: min(part.layer for part in target.parts))
        return {
            target: self._unit(busy[i : i + _SHARING], level, own_plan[target], prompts, work)
            for i, target in enumerate(busy)
        }

    def table(
        self,
        label: str,
        level: Level,
        plans: Sequence[Plan],
        prompts: Sequence[int],
        raw: dict[Target, Result],
    ) -> pd.DataFrame:
        for target, result in raw.items():
            self.draws |= {f"{label}/{target.name}/{key}": value for key, value in result.items()}
        return pd.DataFrame(
            row_of(self.data, target, level, plan, prompts, raw[target])
            for target, plan in zip(self.targets, plans)
        )

    def _unit(
        self,
        line: list[Target],
        level: Level,
        plan: Plan,
        prompts: Sequence[int],
        work: Work | None,
    ) -> Unit:
        """For the first of the `line`. Its seed does not depend on the model."""
        name, parts = f"LLC of {line[0].name}", line[0].parts
        seed = derive(self.options.seed, "sgld", level, plan.start, plan.step_size, prompts)
        shared = {"components": parts, "plan": plan, "seed": seed}
        if isinstance(level, Temperature):
            shared |= {"loss": self.options.loss, "temperature": level}
            return unit(self.data, name, absolute_chains, prompts, **shared)
        shared |= {"resolution": level, "work": work[parts].tolist() if work else None}
        shared |= {"families": [self.data.families[i] for i in prompts]}
        shared |= {"next_in_line": [target.parts for target in line[1:]]}
        found = unit(self.data, name, relative_chains, prompts, **shared)
        return replace(found, keyed_as=found.keyed_as | {"next_in_line": None})

    def traces(self) -> pd.DataFrame:
        """Thinned for plotting; the run's draws.npz has every step."""
        rows = []
        for name in (t.name for t in self.targets if f"plan0/{t.name}/losses" in self.draws):
            losses, first = (self.draws[f"plan0/{name}/{key}"] for key in ("losses", "first"))
            steps = np.unique(np.linspace(0, losses.shape[1] - 1, _TRACE_POINTS).astype(int))
            rows += [
                (name, chain, step, losses[chain, step], bool(step >= first))
                for step in steps
                for chain in range(len(losses))
            ]
        return pd.DataFrame(rows, columns=["component", "chain", "step", "loss", "kept"])
