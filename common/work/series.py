"""The same units on several checkpoints of one model, of which one is in memory at a time."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ..engine.loading import Source
from ..engine.model import Engine
from ..errors import AuditError
from ..storage.units import Result, UnitStore
from .runner import Places, Runner, open_runner, progress
from .units import Unit

if TYPE_CHECKING:
    from .cluster import Cluster, Order

About = dict[str, str | None]
Build = tuple[object, ...]


def build_of(engine: Engine) -> Build:
    """What the checkpoints of one model have in common."""
    return engine.shape, engine.d_head, engine.n_ctx, engine.n_vocab


class Series:
    """One cluster gets the units of all checkpoints at once, so that few units keep it busy too."""

    def __init__(self, places: Places, folder: Path, stack: ExitStack) -> None:
        self.places, self.folder, self.stack = places, folder, stack
        self.store = UnitStore(folder.resolve())
        self._orders: dict[str, Order] = {}

    @cached_property
    def cluster(self) -> "Cluster":
        from .cluster import Cluster

        return Cluster(self.places, self.stack)

    def open(self, source: Source) -> AbstractContextManager[Runner]:
        gc.collect()  # the model before, whose modules refer to one another
        return open_runner(source, self.places, self.folder, lambda: self.cluster)

    def run(
        self, sources: Sequence[Source], lists: Sequence[Sequence[Unit]], build: Build
    ) -> tuple[list[About], list[list[list[Result]]]]:
        """The models, and `results[list][checkpoint][unit]`."""
        abouts, keys = zip(*(self._begin(source, lists, build) for source in sources))
        if self._orders:
            with progress("checkpoints", len(self._orders)) as bar:
                for key, result in self.cluster.fill(self._orders):
                    self.store.put(key, result)
                    bar.update()
        return list(abouts), [[list(map(self._stored, own)) for own in each] for each in zip(*keys)]

    def _begin(
        self, source: Source, lists: Sequence[Sequence[Unit]], build: Build
    ) -> tuple[About, list[list[str]]]:
        """Runs the units here, or notes them for the cluster, and returns their keys."""
        units = [unit for each in lists for unit in each]
        with self.open(source) as runner:
            if build_of(runner.engine) != build:
                raise AuditError(
                    f"{runner.name} has other layers, heads, widths or tokens than the last "
                    "checkpoint; a trajectory follows one model"
                )
            if runner.spread:
                orders = {runner.key(unit): (unit, runner.ticket) for unit in units}
                self._orders |= {k: x for k, x in orders.items() if self.store.get(k) is None}
            else:
                runner.map(runner.name, units)
            return runner.about, [list(map(runner.key, each)) for each in lists]

    def _stored(self, key: str) -> Result:
        if (result := self.store.get(key)) is None:
            raise AuditError("stored units were removed during the run; the same command goes on")
        return result


@contextmanager
def open_series(places: Places, folder: Path) -> Iterator[Series]:
    with ExitStack() as stack:
        yield Series(places, folder, stack)
