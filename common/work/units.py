"""A unit is one call of a pure function of the model. Its result is stored under its inputs."""

import hashlib
import io
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import disk
from ..engine.model import Engine
from ..errors import AuditError
from ..prompts.task import Task

log = logging.getLogger(__name__)

Result = dict[str, np.ndarray]

LIBRARIES = (
    "torch",
    "transformers",
    "transformer-lens",
    "devinterp",
    "numpy",
    "scipy",
    "arviz-stats",
)
_UNIT_CODE = "engine", "patching", "slt", "stats", "components.py", "seeds.py"


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@cache
def code_version(*parts: str) -> str:
    """Changes with these parts of the package (default: all) and with the numerical libraries."""
    root = Path(__file__).parents[1]
    files = [
        p for p in sorted(root.rglob("*.py")) if not parts or p.relative_to(root).parts[0] in parts
    ]
    return digest([path.read_bytes() for path in files], [version(name) for name in LIBRARIES])


@dataclass(frozen=True)
class Unit:
    name: str  # for people
    function: Callable[..., Result]
    task: Task
    arguments: dict[str, Any]

    def key(self, model: str) -> str:
        inputs = self.function.__name__, self.task.fingerprint, sorted(self.arguments.items())
        return digest(code_version(*_UNIT_CODE), model, inputs)[:32]

    def run(self, engine: Engine) -> Result:
        """Out of memory, it halves the packs and starts again."""
        while True:
            try:
                return self.function(engine, self.task, **self.arguments)
            except (MemoryError, RuntimeError) as error:
                is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
                if not is_memory and "can't allocate memory" not in str(error):
                    raise
                if engine.max_rows == 1:
                    raise AuditError(
                        f"out of memory on {self.name}, even one prompt at a time; try "
                        "--dtype bfloat16 or a larger device"
                    ) from error
            engine.max_rows //= 2
            engine.cache.clear()
            log.info("Out of memory: going on with packs of %d tokens", engine.max_rows)


@dataclass(frozen=True)
class Shelf:
    folder: Path

    def path(self, key: str) -> Path:
        return self.folder / f"{key}.npz"

    def put(self, key: str, result: Result) -> None:
        disk.write_arrays(self.path(key), result | {"_contents": np.array(_contents(result))})

    def get(self, key: str) -> Result | None:
        """None if it is missing or damaged."""
        if not self.path(key).exists():
            return None
        with suppress(Exception):  # damage shows as any of a dozen errors of zipfile and numpy
            with np.load(io.BytesIO(self.path(key).read_bytes())) as stored:
                result = dict(stored)
            if str(result.pop("_contents")) == _contents(result):
                return result
        self.path(key).unlink(missing_ok=True)
        return None


def _contents(arrays: Result) -> str:
    """Zip checks each array's bytes, but would not notice one gone from its directory."""
    return digest(sorted((name, array.shape) for name, array in arrays.items()))
