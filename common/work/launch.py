"""Starting workers, as processes on this machine or as a Slurm job array."""

import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ..errors import AuditError, first_line
from . import worker
from .worker import Worker


class Job(Protocol):
    def done(self) -> bool: ...
    def cancel(self, check: bool) -> None: ...
    def stderr(self) -> str | None: ...


Launcher = Callable[[Sequence[Worker]], list[Job]]


class _Process:
    def __init__(self, job: Worker) -> None:
        self.log = job.queue / f"{job.name}.log"
        root = str(Path(__file__).parents[2])
        program = (
            f"import sys; sys.path.insert(0, {root!r}); import {worker.__name__} as w; w.main()"
        )
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", program], stdin=subprocess.PIPE, stdout=log, stderr=log
            )
        assert self.process.stdin
        with self.process.stdin as pipe:
            pickle.dump(job, pipe)

    def done(self) -> bool:
        return self.process.poll() is not None

    def cancel(self, check: bool) -> None:
        self.process.kill()
        self.process.wait()

    def stderr(self) -> str:
        return self.log.read_text(errors="replace") or f"exit status {self.process.returncode}"


def processes(workers: Sequence[Worker]) -> list[Job]:
    return [_Process(job) for job in workers]


@dataclass(frozen=True)
class Slurm:
    partition: str
    minutes: int
    cpus: int
    gigabytes: int
    cluster = "slurm"  # submitit's name for the executor

    def check(self) -> None:
        self._executor(Path.cwd())

    def __call__(self, workers: Sequence[Worker]) -> list[Job]:
        executor = self._executor(workers[0].queue / "slurm")
        executor.update_parameters(
            name="circuit-audit",
            slurm_partition=self.partition,
            timeout_min=self.minutes,
            cpus_per_task=self.cpus,
            mem_gb=self.gigabytes,
            **({"gpus_per_node": 1} if workers[0].device == "cuda" else {}),
        )
        try:
            return list(executor.submit_array(workers))
        except RuntimeError as error:
            raise AuditError(f"Slurm refused the jobs: {first_line(error)}") from error

    def _executor(self, folder: Path) -> Any:
        try:
            import submitit
        except ImportError as error:
            raise AuditError("--slurm needs submitit: install the extra `slurm`") from error
        try:
            return submitit.AutoExecutor(folder, self.cluster, slurm_max_num_timeout=100)
        except RuntimeError as error:
            raise AuditError("--slurm needs Slurm's commands, and srun is not here") from error
