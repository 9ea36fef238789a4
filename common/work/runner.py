"""The seam between the instruments and wherever units run."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from tqdm.auto import tqdm

from ..engine.handle import opened
from ..engine.linear import has_fast_bf16
from ..engine.loading import Model, Source, find_device
from ..engine.model import Engine
from ..errors import AuditError
from ..storage.units import Result, UnitStore
from .units import Unit
from .versions import code_version

if TYPE_CHECKING:
    from .cluster import Cluster


@dataclass(frozen=True)
class Places:
    """The options that say where units run."""

    device: Sequence[str] | None
    scheduler: str | None
    slurm: str | None
    slurm_jobs: int
    slurm_minutes: int
    slurm_cpus: int
    slurm_gb: int

    @property
    def devices(self) -> list[str]:
        """One for each worker. Those of other machines cannot be checked from here."""
        remote = self.slurm or self.scheduler
        named = [n if n and remote else str(find_device(n)) for n in self.device or [""]]
        return named * (self.slurm_jobs if self.slurm else 1)


@dataclass(frozen=True)
class Runner:
    model: Model
    name: str = ""
    weights: str = ""  # their fingerprint
    arithmetic: str = ""
    store: UnitStore | None = None
    spread: Callable[[dict[str, Unit]], Iterator[tuple[str, Result]]] | None = None
    ticket: tuple = ()  # tells a worker which model a unit runs on
    _passing: dict[str, Result] = field(default_factory=dict, repr=False)  # kept off the disk

    @property
    def engine(self) -> Engine:
        return self.model.engine

    @property
    def about(self) -> dict[str, str | None]:
        """The model, as a manifest records it."""
        found = {"name": self.name, "commit": self.model.commit}
        return found | {"weights": self.weights, "arithmetic": self.arithmetic}

    def key(self, unit: Unit) -> str:
        return unit.key(f"{self.weights}, {self.arithmetic}")

    def map(self, label: str, units: Sequence[Unit]) -> list[Result]:
        keys = [self.key(unit) for unit in units]
        todo = dict(zip(keys, units))
        done = {key: found for key in todo if (found := self._known(key)) is not None}
        missing = {key: unit for key, unit in todo.items() if key not in done}
        here = ((key, unit.run(self.engine)) for key, unit in missing.items())
        with progress(label, len(todo), len(done)) as bar:
            for key, result in self.spread(missing) if self.spread else here:
                if not todo[key].lasts:
                    self._passing[key] = result
                elif self.store:
                    self.store.put(key, result)
                done[key] = result
                bar.update()
        return [done[key] for key in keys]

    def _known(self, key: str) -> Result | None:
        return self._passing.get(key) or (self.store.get(key) if self.store else None)


def progress(label: str, total: int, done: int = 0) -> tqdm:
    """A bar, or a notebook's widget, that shows only for work that takes a second."""
    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    timing: dict = {"delay": 1, "mininterval": 0.1 if watched else 10}
    return tqdm(desc=label, total=total, initial=done, leave=False, disable=done == total, **timing)


@contextmanager
def open_runner(
    source: Source,
    places: Places,
    folder: Path | None,
    cluster: Callable[[], "Cluster"] | None = None,
) -> Iterator[Runner]:
    """Units are stored in `folder`. Without one, nothing is written."""
    device, remote = torch.device(places.devices[0]), bool(places.slurm or places.scheduler)
    spread, run = remote or len(places.devices) > 1, None
    ticket: tuple = ()
    extra, needs = ("slurm", "dask_jobqueue") if places.slurm else ("dask", "distributed")
    if spread and not (find_spec(needs) and find_spec("cryptography")):
        raise AuditError(f"work on several devices or on a cluster needs the extra `{extra}`")
    with ExitStack() as stack:
        model = stack.enter_context(opened(source, "cpu" if spread else str(device)))
        if remote or (spread and device.type != "cpu"):  # the workers' hardware is not this model's
            mixed = not source.float32 and (remote or has_fast_bf16(device))
        else:
            device, mixed = model.engine.device, model.engine.fast != torch.float32
        arithmetic = f"{device.type}, {'mixed' if mixed else 'float32'}"
        weights = model.fingerprint() if folder else ""
        store = UnitStore(folder.resolve()) if folder else None
        if store and spread:
            from .cluster import Cluster

            same = replace(source, commit=model.commit, float32=not mixed, tokenizer=None)
            ticket = same, str(device), weights, code_version()
            run = partial((cluster() if cluster else Cluster(places, stack)).run, ticket)
        yield Runner(model, source.name, weights, arithmetic, store, run, ticket)
