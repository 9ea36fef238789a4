"""Starting workers, as processes on this machine or as a Slurm job array."""

import pickle
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ..errors import AuditError, first_line
from . import worker
from .worker import Worker

_ROOT = str(Path(__file__).parents[2])  # from which a worker imports this package
_SQUEUE_SECONDS = 10


class Job(Protocol):
    def done(self) -> bool: ...
    def cancel(self, check: bool) -> None: ...
    def stderr(self) -> str | None: ...


Launcher = Callable[[Sequence[Worker]], list[Job]]


class _Process:
    def __init__(self, job: Worker) -> None:
        self.log = job.queue / f"{job.name}.log"
        program = (
            f"import sys; sys.path.insert(0, {_ROOT!r}); import {worker.__name__} as w; w.main()"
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


class _Queued:
    """A job lives while squeue lists it. submitit would ask sacct, which a cluster may lack."""

    def __init__(self, job: Any) -> None:
        self.job, self.asked = job, time.monotonic()

    def done(self) -> bool:
        if time.monotonic() - self.asked < _SQUEUE_SECONDS:
            return False
        self.asked = time.monotonic()
        command = ["squeue", "--noheader", "--jobs", self.job.job_id]
        answer = subprocess.run(command, capture_output=True, text=True)
        return "Invalid job id" in answer.stderr or not (answer.returncode or answer.stdout.strip())

    def cancel(self, check: bool) -> None:
        subprocess.run(["scancel", self.job.job_id], capture_output=True)

    def stderr(self) -> str | None:
        return self.job.stderr()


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
            slurm_setup=[f"export PYTHONPATH={shlex.quote(_ROOT)}${{PYTHONPATH:+:$PYTHONPATH}}"],
            **({"gpus_per_node": 1} if workers[0].device == "cuda" else {}),
        )
        try:
            jobs = executor.submit_array(workers)
        except RuntimeError as error:
            raise AuditError(f"Slurm refused the jobs: {first_line(error)}") from error
        return [_Queued(job) if self.cluster == "slurm" else job for job in jobs]

    def _executor(self, folder: Path) -> Any:
        try:
            import submitit
        except ImportError as error:
            raise AuditError("--slurm needs submitit: install the extra `slurm`") from error
        try:
            return submitit.AutoExecutor(folder, self.cluster, slurm_max_num_timeout=100)
        except RuntimeError as error:
            raise AuditError("--slurm needs Slurm's commands, and srun is not here") from error
