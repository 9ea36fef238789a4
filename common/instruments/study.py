"""What the three instruments share: the user's baseline choices, and the circuit they lead to."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from ..errors import AuditError
from ..options import THRESHOLDS, Options
from ..patching import scoring
from ..patching.ablations import ABLATIONS, Setting
from ..patching.circuit_files import Supplied
from ..patching.circuits import Circuit, place
from ..patching.masks import learn_mask
from ..patching.metrics import FLAT_AT_CLEAN
from ..seeds import derive
from ..stats.intervals import Estimate, Sample, mean
from ..stats.selection import Effects
from .bench import Bench

log = logging.getLogger(__name__)


@dataclass
class Findings:
    tables: dict[str, pd.DataFrame]  # by file stem
    draws: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class Search:
    """One discovery of a circuit."""

    prompts: Sequence[int]
    threshold: float
    repeat: int = 0  # masks depend on a seed, and each repeat has its own


@dataclass(frozen=True)
class Study:
    options: Options
    bench: Bench
    supplied: Supplied | None
    origin: Bench | None  # the prompts that a supplied circuit was found on
    splits: bool  # the first n prompts are those on which the other scripts discover

    @property
    def setting(self) -> Setting:
        return Setting.of(self.options.ablation, self.bench.corruption)

    @property
    def threshold(self) -> float:
        return self.options.threshold or THRESHOLDS[self.bench.nodes]

    @property
    def score_method(self) -> str:
        """A mask has no effects of its own, so another method stands in where effects are shown."""
        if self.options.method != "mask":
            return self.options.method
        if self.bench.corruption:
            return "ig"
        return "exact" if self.options.metric in FLAT_AT_CLEAN else "ap"

    @property
    def can_ablate(self) -> bool:
        return bool(self.bench.corruption) or not ABLATIONS[self.options.ablation].takes_corruption

    @property
    def lacking(self) -> str:
        """Why no circuit can be discovered as asked on these prompts, if none can."""
        if self.can_ablate and (self.bench.corruption or self.options.method != "ig"):
            return ""
        return (
            f"{self.bench.task.name} has no column `corrupted`, which --method ig and the corrupt "
            "and mean ablations need; add it, use --method ap --ablation resample, or run llc "
            "with --components named"
        )

    def effect_values(self, prompts: Sequence[int]) -> Float[np.ndarray, "prompt component"]:
        if self.lacking:
            raise AuditError(self.lacking)
        metrics = [self.options.metric]
        return self.bench.effects(prompts, self.score_method, [self.setting], metrics)[:, 0, 0]

    def mean_effects(self) -> Estimate:
        """On the discovery prompts."""
        prompts = self.bench.task.discovery
        return mean(self.bench.sample(self.effect_values(prompts), prompts))

    def effects(self, prompts: Sequence[int]) -> Effects:
        return Effects(self.effect_values(prompts), self._scale(prompts))

    def _scale(self, prompts: Sequence[int]) -> np.ndarray:
        if self.options.metric == "logit_diff":
            return self.unablated(prompts)["values"][:, 0]
        return self.bench.span(prompts, self.setting, [self.options.metric])[:, 0]

    def unablated(self, prompts: Sequence[int]) -> dict[str, np.ndarray]:
        """The logit difference, then the user's metric."""
        metrics = ["logit_diff", self.options.metric]
        return self.bench.by_prompt("task check", scoring.unablated, prompts, metrics=metrics)

    def discover(self, searches: Sequence[Search], pool: Sequence[int]) -> list[Circuit]:
        """`pool` holds every search's prompts, so that their effects are computed once."""
        if self.options.method == "mask":
            return [Circuit.where(logits > 0) for logits in self.masks(searches, pool)]
        effects = self.effects(pool)
        return [
            Circuit.where(effects.select(np.isin(pool, s.prompts), s.threshold)) for s in searches
        ]

    def masks(self, searches: Sequence[Search], pool: Sequence[int]) -> list[np.ndarray]:
        if self.lacking:
            raise AuditError(self.lacking)
        scale = self._scale(pool)
        units = [
            self.bench.unit(
                f"mask {index}",
                learn_mask,
                prompts=[int(i) for i in search.prompts],
                nodes=self.bench.nodes,
                setting=self.setting,
                metric=self.options.metric,
                scale=abs(float(scale[np.isin(pool, search.prompts)].mean())),
                penalty=float(search.threshold),
                seed=derive(self.options.seed, "mask", search.repeat),
            )
            for index, search in enumerate(searches)
        ]
        return [result["logits"] for result in self.bench.run("masks", units)]

    @cached_property
    def discovered(self) -> Circuit:
        prompts = self.bench.task.discovery
        return self.discover([Search(prompts, self.threshold)], prompts)[0]

    @cached_property
    def scores(self) -> np.ndarray:
        """What ranks the components on the discovery prompts."""
        prompts = self.bench.task.discovery
        if self.options.method == "mask":
            return self.masks([Search(prompts, self.threshold)], prompts)[0]
        return self.effect_values(prompts).mean(0, dtype=float)

    @property
    def reports_circuit(self) -> bool:
        """An LLC of named components goes on without one, where none is found."""
        if self.options.needs:
            return True
        return self.splits and bool(self.supplied or (not self.lacking and len(self.discovered)))

    @cached_property
    def circuit(self) -> Circuit:
        """The circuit under audit."""
        if self.supplied:
            return self._checked(self.supplied)
        if not len(self.discovered):
            raise AuditError(
                f"{self.bench.task.name}: no component reaches the threshold {self.threshold:g}; "
                "lower --threshold"
            )
        return self.discovered

    def _checked(self, supplied: Supplied) -> Circuit:
        engine = self.bench.runner.engine
        circuit = supplied.circuit(engine.shape, engine.anatomy.config.model_type, self.bench.nodes)
        tasks = [bench.task for bench in (self.bench, self.origin) if bench]
        named = set.intersection(*(set(p.positions) for task in tasks for p in task.prompts))
        unknown = sorted({place(at)[0] for _, at in circuit.positions} - named)
        if unknown and not supplied.roles:
            raise AuditError(
                f"{self.bench.task.name} has no position {unknown[0]!r} in every prompt; choose "
                f"from {', '.join(sorted(named))}"
            )
        if unknown:
            log.warning(
                f"{self.bench.task.name}: the prompts mark no position {unknown[0]}, so the heads "
                f"of {supplied.label} are kept at every position"
            )
            return replace(circuit, positions=())
        return circuit

    @property
    def members(self) -> list[str]:
        return [self.bench.names[index] for index in self.circuit.indices]

    def scored(self, label: str, prompts: Sequence[int], circuits: Sequence[Circuit]) -> Sample:
        """Triples [prompt, circuit, 3] under the user's own ablation and metric."""
        triples = self.bench.triples(label, prompts, circuits, self.setting, [self.options.metric])
        return self.bench.sample(triples[:, :, 0], prompts)

    def announce(self, passes: float) -> None:
        """`passes` counts forward passes over one prompt."""
        seconds = passes * np.median(self.unablated(self.bench.task.discovery)["seconds"])
        time = f"{seconds / 3600:.1f} h" if seconds > 5400 else f"{np.ceil(seconds / 60):.0f} min"
        if seconds >= 10:
            name = self.bench.task.name
            log.info(f"{name}: about {time} of work for one worker, less what is stored")

    def discovery_passes(self, n_prompts: int, searches: int) -> float:
        if self.options.method == "mask":
            return searches * 1500
        each = {"ap": 3, "ig": 9, "exact": len(self.bench.names) / 3}
        return n_prompts * each[self.options.method]


def one_row(columns: dict[str, Any]) -> pd.DataFrame:
    return pd.DataFrame([columns])
