"""Patching measurements on one task, cut into units of work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Float

from ..circuits import EMPTY, FULL, Circuit
from ..components import Nodes, names
from ..errors import AuditError
from ..inputs.task import Task
from ..patching import gates, scoring
from ..patching.ablations import Setting
from ..patching.metrics import METRICS, NEED_INCORRECT
from ..stats.intervals import Sample
from ..storage.units import Result
from ..work.runner import Runner
from ..work.units import Unit

T = TypeVar("T")

# Fixed, so that neither the memory nor the number of workers decides what a unit is.
PROMPTS_IN_A_UNIT = 40
CIRCUITS_IN_A_UNIT = 80


def chunks(items: Sequence[T], size: int) -> list[list[T]]:
    return [list(items[first : first + size]) for first in range(0, len(items), size)]


@dataclass(frozen=True)
class Patcher:
    runner: Runner
    task: Task
    nodes: Nodes
    corruption: str  # empty if the task has none
    own_metrics: tuple[str, ...] = ()  # the user's functions

    @property
    def metrics(self) -> list[str]:
        """All that this task can be scored by."""
        usable = (m for m in METRICS if self.task.has_incorrect or m not in NEED_INCORRECT)
        return [*usable, *self.own_metrics]

    @property
    def names(self) -> list[str]:
        return names(self.runner.engine.shape, self.nodes)

    def unit(
        self, name: str, function: Callable[..., Result], prompts: Sequence[int], **arguments: Any
    ) -> Unit:
        """It is stored under these prompts and their donors, whatever else the pool holds."""
        task, prompts = self.task, [int(i) for i in prompts]
        settings = (
            [arguments["setting"]] if "setting" in arguments else arguments.get("settings", [])
        )
        read = [(task.prompts[i].content, [s.donors(task, i) for s in settings]) for i in prompts]
        arguments |= {"task": task, "prompts": prompts}
        return Unit(f"{task.name}: {name}", function, arguments, {"task": None, "prompts": read})

    def run(self, label: str, units: Sequence[Unit]) -> list[Result]:
        return self.runner.map(f"{self.task.name}: {label}", units)

    def _blocks(
        self, label: str, function: Callable[..., Result], prompts: Sequence[int], **arguments: Any
    ) -> list[Unit]:
        return [
            self.unit(f"{label}, prompts {b[0]} to {b[-1]}", function, b, **arguments)
            for b in chunks(prompts, PROMPTS_IN_A_UNIT)
        ]

    def by_prompt(
        self, label: str, function: Callable[..., Result], prompts: Sequence[int], **arguments: Any
    ) -> Result:
        results = self.run(label, self._blocks(label, function, prompts, **arguments))
        return {key: np.concatenate([result[key] for result in results]) for key in results[0]}

    def unablated(self, prompts: Sequence[int], metric: str) -> Result:
        """The logit difference (without incorrect answers, `log_prob`), then `metric`."""
        metrics = ["logit_diff" if self.task.has_incorrect else "log_prob", metric]
        return self.by_prompt("task check", scoring.unablated, prompts, metrics=metrics)

    def when_corrupted(self, prompts: Sequence[int]) -> Float[np.ndarray, "prompt"]:
        """`log_prob` of the correct answers after the corrupted texts."""
        asked = {"metrics": ["log_prob"], "corruption": self.corruption}
        return self.by_prompt("task check", scoring.unablated, prompts, **asked)["values"][:, 0]

    def sample(self, values: np.ndarray, prompts: Sequence[int]) -> Sample:
        return Sample(values, [self.task.families[i] for i in prompts])

    def values(
        self,
        label: str,
        prompts: Sequence[int],
        circuits: Sequence[Circuit],
        setting: Setting,
        metrics: Sequence[str],
    ) -> Float[np.ndarray, "prompt circuit metric"]:
        """Equal circuits run once. The baselines recur, so they are stored by themselves."""
        baselines = [FULL, EMPTY] * bool(self.runner.store and EMPTY in circuits)
        index = {circuit: i for i, circuit in enumerate(dict.fromkeys([*baselines, *circuits]))}
        groups = [baselines] * bool(baselines)
        groups += chunks(list(index)[len(baselines) :], CIRCUITS_IN_A_UNIT)
        shared = {"nodes": self.nodes, "setting": setting, "metrics": list(metrics)}
        by_group = [
            self._blocks(label, scoring.evaluate, prompts, circuits=group, **shared)
            for group in groups
        ]
        # Block by block, so that a worker's donors serve several units in a row.
        results = iter(self.run(label, [unit for block in zip(*by_group) for unit in block]))
        values = np.concatenate(
            [np.hstack([next(results)["values"] for _ in groups]) for _ in by_group[0]]
        )
        return values[:, [index[circuit] for circuit in circuits]]

    def triples(
        self,
        label: str,
        prompts: Sequence[int],
        circuits: Sequence[Circuit],
        setting: Setting,
        metrics: Sequence[str],
    ) -> Float[np.ndarray, "prompt circuit metric 3"]:
        """m(C), m(full) and m(empty), as `stats.faithfulness` takes them."""
        size = len(self.names)
        whole = {False: FULL, True: EMPTY}
        circuits = [
            whole[c.complement] if len(c) == size and not c.positions else c for c in circuits
        ]
        values = self.values(label, prompts, [*circuits, FULL, EMPTY], setting, metrics)
        return np.stack(np.broadcast_arrays(values[:, :-2], values[:, -2:-1], values[:, -1:]), -1)

    def span(
        self, prompts: Sequence[int], setting: Setting, metrics: Sequence[str]
    ) -> Float[np.ndarray, "prompt metric"]:
        """m(full) - m(empty)."""
        values = self.values("baselines", prompts, [FULL, EMPTY], setting, metrics)
        return values[:, 0] - values[:, 1]

    def exact(
        self,
        prompts: Sequence[int],
        indices: Sequence[int],
        setting: Setting,
        metrics: Sequence[str],
    ) -> Float[np.ndarray, "prompt metric component"]:
        without = [Circuit((index,), complement=True) for index in indices]
        values = self.values("exact effects", prompts, [*without, FULL], setting, metrics)
        return (values[:, -1:] - values[:, :-1]).transpose(0, 2, 1)

    def effects(
        self,
        prompts: Sequence[int],
        method: str,
        settings: Sequence[Setting],
        metrics: Sequence[str],
    ) -> Float[np.ndarray, "prompt setting metric component"]:
        if method == "exact":
            if self.nodes == "edges":
                raise AuditError(
                    f"exact would take a forward pass for each of {len(self.names):,} edges; "
                    "use ig-gates, ig or ap"
                )
            every = range(len(self.names))
            return np.stack([self.exact(prompts, every, s, metrics) for s in settings], axis=1)
        if method == "ig" and not self.corruption:
            raise AuditError(f"ig starts from corrupted prompts, and {self.task.name} has none")
        label = f"{method} effects"
        asked = {"nodes": self.nodes, "settings": list(settings), "metrics": list(metrics)}
        if method == "ig-gates":
            return self.by_prompt(label, gates.gate_effects, prompts, **asked)["effects"]
        path = self.corruption if method == "ig" else None
        found = self.by_prompt(label, scoring.gradient_effects, prompts, **asked, path=path)
        return found["effects"]

    def shares(
        self,
        prompts: Sequence[int],
        paths: Sequence[tuple[Circuit, Circuit]],
        setting: Setting,
        metric: str,
        steps: int,
    ) -> Float[np.ndarray, "path component"]:
        """For each pair of circuits, each component's share of m(second) - m(first)."""
        asked = {"nodes": self.nodes, "setting": setting, "metric": metric, "steps": steps}
        units = self._blocks("shares", gates.path_shares, prompts, paths=list(paths), **asked)
        return np.sum([found["sums"] for found in self.run("shares", units)], 0) / len(prompts)
