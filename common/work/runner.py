"""The seam between the instruments and wherever units run."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tqdm import tqdm

from ..engine.model import Engine
from .pool import Pool
from .units import Result, Shelf, Unit


@dataclass(frozen=True)
class Runner:
    engine: Engine
    model: str  # the fingerprint of the weights and the arithmetic
    shelf: Shelf | None
    pool: Pool | None = None

    def map(self, label: str, units: Sequence[Unit]) -> list[Result]:
        keys = [unit.key(self.model) for unit in units]
        todo = dict(zip(keys, units))
        done = {key: r for key in todo if self.shelf and (r := self.shelf.get(key)) is not None}
        missing = {key: unit for key, unit in todo.items() if key not in done}
        if missing:
            interval = 0.1 if sys.stderr.isatty() else 10
            with tqdm(
                desc=label, total=len(todo), initial=len(done), leave=False, mininterval=interval
            ) as bar:
                for key, result in self.pool.run(missing) if self.pool else self._here(missing):
                    done[key] = result
                    bar.update()
        return [done[key] for key in keys]

    def _here(self, units: dict[str, Unit]) -> Iterator[tuple[str, Result]]:
        for key, unit in units.items():
            result = unit.run(self.engine)
            if self.shelf:
                self.shelf.put(key, result)
            yield key, result
