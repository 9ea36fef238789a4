"""What an instrument is given, and what it gives back."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import pandas as pd

from .. import components
from ..circuits import Circuit, place
from ..engine.loading import Source
from ..errors import AuditError
from ..inputs.circuit_files import Supplied
from ..inputs.given import Inputs
from ..inputs.pool import POOL, TaskFile
from ..inputs.task import Task
from ..objects import Function, unwrapped
from ..options import Options
from ..patching.ablations import Setting
from ..patching.scoring import level_of
from ..stats.intervals import Sample
from ..work.runner import Places, Runner, open_runner
from .discovery import Discovery
from .frames import frame_of
from .own_method import OwnMethod
from .own_metric import OwnMetric, settled_metric
from .patcher import Patcher
from .prompts import load_prompts

log = logging.getLogger(__name__)

Chosen = TypeVar("Chosen", bound=Options)


@dataclass
class Measured:
    tables: dict[str, pd.DataFrame]  # by file stem
    draws: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class Study(Generic[Chosen]):
    """One model, one task, and the circuit under audit."""

    options: Chosen  # of this task alone, with defaults filled in; see `settled`
    patcher: Patcher
    discovery: Discovery
    supplied: Supplied | None
    origin: Patcher | None  # the prompts that a supplied circuit was found on
    reruns: Sequence[Supplied] = ()  # further circuits from the user's own method
    show_progress: Callable[[dict[str, pd.DataFrame]], None] = lambda tables: None  # those so far

    def settled(self) -> "Study[Chosen]":
        """With the number that `--threshold auto` stands for, in a run that uses one."""
        if not self.reports_circuit or self.discovery.lacking:
            return self
        return replace(self, options=replace(self.options, threshold=self.discovery.threshold))

    @property
    def task(self) -> Task:
        return self.patcher.task

    @property
    def setting(self) -> Setting:
        return self.discovery.setting

    @property
    def reports_circuit(self) -> bool:
        """An LLC of named components goes on without one, where none is found."""
        if self.options.needs:
            return True
        splits = len(self.task.prompts) == POOL * self.task.n  # as the other scripts do
        return splits and bool(
            self.supplied or (not self.discovery.lacking and self.discovery.circuit)
        )

    @cached_property
    def own_functions(self) -> list[str]:
        """Fingerprints of the user's metric and method, on which runs must agree to be joined."""
        metric, method = self.options.metric, self.discovery.own
        found = [metric.fingerprint] if isinstance(metric, OwnMetric) else []
        return [*found, method.fingerprint] if method and self.reports_circuit else found

    @cached_property
    def circuit(self) -> Circuit:
        if self.supplied:
            return self.checked(self.supplied)
        if not self.discovery.circuit and self.discovery.chosen.choice == "own":
            raise AuditError(f"{self.task.name}: {self.options.method} found no component")
        if not self.discovery.circuit:
            raise AuditError(
                f"{self.task.name}: no component reaches the threshold "
                f"{self.discovery.threshold:g}; lower --threshold"
            )
        return self.discovery.circuit

    @cached_property
    def rerun_circuits(self) -> list[Circuit]:
        return [self._of_this_model(rerun) for rerun in self.reruns]

    def _of_this_model(self, supplied: Supplied) -> Circuit:
        engine, nodes = self.patcher.runner.engine, self.patcher.nodes
        return supplied.circuit(engine.shape, engine.anatomy.config.model_type, nodes)

    def checked(self, supplied: Supplied) -> Circuit:
        circuit = self._of_this_model(supplied)
        prompts = [p for each in (self.patcher, self.origin) if each for p in each.task.prompts]
        named = set.intersection(*(set(prompt.positions) for prompt in prompts))
        unknown = sorted({place(at)[0] for _, at in circuit.positions} - named)
        if unknown and not supplied.published:
            raise AuditError(
                f"{self.task.name} has no position {unknown[0]!r} in every prompt; choose "
                f"from {', '.join(sorted(named))}"
            )
        if unknown:
            log.warning(
                f"{self.task.name}: the prompts mark no position {unknown[0]}, so the heads "
                f"of {supplied.label} are kept at every position"
            )
            return replace(circuit, positions=())
        for index, at in circuit.positions:
            slot, steps = place(at)
            for prompt in prompts:
                if not 0 <= prompt.positions[slot] + steps < len(prompt.clean):
                    raise AuditError(
                        f"{self.patcher.names[index]}@{at} lies outside the prompt "
                        f"{prompt.row.clean!r:.80}, which has {len(prompt.clean)} tokens"
                    )
        return circuit

    @property
    def members(self) -> list[str]:
        return [self.patcher.names[index] for index in self.circuit.indices]

    def scored(self, label: str, prompts: Sequence[int], circuits: Sequence[Circuit]) -> Sample:
        """Triples [prompt, circuit, 3] under the user's own ablation and metric."""
        return self.discovery.scored(label, prompts, circuits)

    def announce(self, passes: float) -> None:
        """`passes` counts forward passes over one prompt."""
        each = self.patcher.unablated(self.task.discovery, self.options.metric)["seconds"]
        seconds = passes * np.median(each)
        time = f"{seconds / 3600:.1f} h" if seconds > 5400 else f"{np.ceil(seconds / 60):.0f} min"
        if seconds >= 10:
            log.info(f"{self.task.name}: about {time} of work for one worker, less what is stored")


def source_of(options: Options) -> Source:
    tokenizer = unwrapped(options.tokenizer)
    return Source(options.model, options.revision, options.dtype, options.float32, None, tokenizer)


def places_of(options: Options) -> Places:
    return Places(**{spec.name: getattr(options, spec.name) for spec in fields(Places)})


def runner_for(options: Options, units: Path | None) -> AbstractContextManager[Runner]:
    return open_runner(source_of(options), places_of(options), units)


def open_study(options: Chosen, inputs: Inputs, file: TaskFile, runner: Runner) -> Study[Chosen]:
    """Fills in the defaults, and refuses whatever can be refused before long work."""
    nodes = options.nodes or (inputs.circuit.nodes if inputs.circuit else "heads")
    level_of(runner.engine, nodes)  # refuses edges on a model that has none
    for name in options.named:
        components.parse(name, runner.engine.shape)
    options = replace(options, tasks=[file.given], nodes=nodes)
    patcher, origin = load_prompts(file, inputs.discovery, runner, options)
    sources = [(patcher, file)]
    if origin and inputs.discovery:
        sources.append((origin, inputs.discovery))
    metric = settled_metric(options.metric, sources)
    if isinstance(metric, OwnMetric):
        patcher = replace(patcher, own_metrics=(metric,))
        origin = origin and replace(origin, own_metrics=(metric,))
    options = replace(options, metric=metric, corruption=patcher.corruption or None)
    options = replace(options, n_prompts=patcher.task.n)
    own = None
    if isinstance(options.method, Function):
        cut = options.circuit_size, options.circuit_threshold
        own = OwnMethod(options.method, patcher, frame_of(patcher, file), *cut)
    setting = Setting.of(options.ablation, patcher.corruption)
    discovery = Discovery(patcher, options.method, metric, setting, options.threshold, own)
    study = Study(options, patcher, discovery, inputs.circuit, origin, inputs.reruns)
    if inputs.circuit:
        _ = study.circuit, study.rerun_circuits  # checks them against the model
    if options.discovers and discovery.lacking:
        raise AuditError(discovery.lacking)
    return study


def one_row(columns: dict[str, Any]) -> pd.DataFrame:
    return pd.DataFrame([columns])
