"""Units on a Dask cluster: the user's own, or one that lasts for the run."""

import gc
import os
import shlex
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import ExitStack
from pathlib import Path
from subprocess import Popen, call
from tempfile import TemporaryDirectory
from threading import Lock

import dask
import torch
from distributed import Client, KilledWorker, LocalCluster

from ..engine.host import own_settings
from ..engine.loading import Model, Source, find_device, load
from ..errors import AuditError, first_line
from ..storage.units import Result
from .runner import Places
from .units import Unit
from .versions import code_version

Order = tuple[Unit, tuple]  # with the ticket that says which model it runs on

TRIES = 3
_FLAGS = ["--nthreads=1", "--memory-limit=0", "--no-nanny", "--death-timeout=60", "--no-dashboard"]
_FLAGS += ["--dashboard-address=127.0.0.1:0"]  # Dask opens that port even with nothing to serve
# As `process.tune_process`, and with one arena, since units run outside the main thread.
_MALLOC = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_MAX_": "0", "MALLOC_ARENA_MAX": "1"}
_DEVICE = "CIRCUIT_AUDIT_DEVICE"
_loaded: dict[str, Model] = {}
_one_at_a_time = Lock()  # a user's own workers may have several threads


class Cluster:
    def __init__(self, places: Places, stack: ExitStack) -> None:
        self.places, self.ended = places, 0  # jobs that have ended since a unit last did
        self.jobs: dict[int, Popen] = {}  # each is a worker, or the `sbatch --wait` of one
        self.folder = Path(stack.enter_context(TemporaryDirectory(prefix="circuit-audit-")))
        try:
            where = places.scheduler or stack.enter_context(self._scheduler())
            self.client = stack.enter_context(Client(where, set_as_default=False))
            self.client.run_on_scheduler(code_version)  # fails where this package is missing
            self.client.run(code_version)
        except (OSError, ValueError, TypeError, RuntimeError, ImportError) as error:
            raise AuditError(f"cannot use the cluster: {first_line(error)}") from error
        stack.callback(self._end_jobs)

    def run(self, ticket: tuple, units: dict[str, Unit]) -> Iterator[tuple[str, Result]]:
        return self.fill({key: (unit, ticket) for key, unit in units.items()})

    def fill(self, orders: dict[str, Order]) -> Iterator[tuple[str, Result]]:
        """They are begun in their order, so a worker seldom has to load another model."""
        waiting, lost, pool = list(orders), [], self.client.get_executor(pure=False)
        running: dict[Future, str] = {}
        try:
            while waiting or running:
                if not self.places.scheduler:
                    self._replace_ended_jobs()
                # One unit a worker, since Dask blames a death on all that the worker was given.
                while waiting and len(running) < max(1, len(self.client.nthreads())):
                    unit, ticket = orders[key := waiting.pop(0)]
                    running[pool.submit(_perform, unit, *ticket)] = key
                for future in wait(running, 0.5, FIRST_COMPLETED).done:
                    key, self.ended = running.pop(future), 0
                    try:
                        yield key, future.result()
                    except KilledWorker:
                        lost.append(orders[key][0].name)
        except (OSError, CancelledError) as error:
            raise AuditError(f"the cluster failed: {first_line(error)}") from error
        if lost:
            raise AuditError(f"workers kept dying on {'; '.join(lost)}. The rest is stored")

    def _scheduler(self) -> LocalCluster:
        """It runs whatever it is sent, so only holders of this run's key may talk to it."""
        named = dask.config.get("jobqueue.slurm.scheduler-options.host", socket.gethostname())
        with dask.config.set({"distributed.scheduler.http.routes": []}):
            return LocalCluster(
                n_workers=0,
                host=named if self.places.slurm else "127.0.0.1",
                security=True,
                dashboard_address="127.0.0.1:0",
                silence_logs="critical",
                scheduler_kwargs={"dashboard": False, "allowed_failures": TRIES - 1},
            )

    def _replace_ended_jobs(self) -> None:
        alive = {slot: job for slot, job in self.jobs.items() if job.poll() is None}
        self.ended, self.jobs = self.ended + len(self.jobs) - len(alive), alive
        if self.ended < TRIES * len(devices := self.places.devices):
            self.jobs |= {i: self._start(on) for i, on in enumerate(devices) if i not in alive}
        elif not alive:
            said = (self.folder / "log").read_text(errors="replace").strip().rpartition("\n")[2]
            raise AuditError(f"workers keep ending before a unit is done ({said})")

    def _start(self, device: str) -> Popen:
        python, address = [sys.executable, "-P"], self.client.scheduler.address
        command = [*python, "-mdistributed.cli.dask_worker", address, "--host=127.0.0.1", *_FLAGS]
        if self.places.slurm:
            from dask_jobqueue.slurm import SLURMJob

            job = SLURMJob(
                address,
                name="$SLURM_JOB_ID-$$",
                queue=self.places.slurm,
                walltime=self.places.slurm_minutes,
                cores=self.places.slurm_cpus,
                processes=1,
                memory=f"{self.places.slurm_gb}GiB",
                python=f"exec {shlex.join(python)}",  # or ending the job may orphan the worker
                worker_extra_args=_FLAGS,
            )
            (script := self.folder / "job.sh").write_text(job.job_script())
            command = ["sbatch", "--wait", "--export=ALL", f"--job-name={self.folder.name}"]
            command += ["--gpus-per-node=1"] * (device == "cuda") + [str(script)]
        with (self.folder / "log").open("a") as log:
            return Popen(command, stdout=log, stderr=log, env=self._environment(device))

    def _environment(self, device: str) -> dict[str, str]:
        # A run inside a Slurm job must not hand that job's settings on to its own.
        env = {k: v for k, v in os.environ.items() if k == "SLURM_CONF" or k[:6] != "SLURM_"}
        for name in "CA_FILE", "WORKER__CERT", "WORKER__KEY":  # in no file, and on no command line
            text = getattr(self.client.security, f"tls_{name.lower().replace('__', '_')}")
            env[f"DASK_DISTRIBUTED__COMM__TLS__{name}"] = text
        path = filter(None, [str(Path(__file__).parents[2]), env.get("PYTHONPATH")])
        share = max(1, torch.get_num_threads() // len(self.places.devices))
        env["OMP_NUM_THREADS"] = str(self.places.slurm_cpus if self.places.slurm else share)
        env["DASK_DISTRIBUTED__WORKER__HTTP__ROUTES"] = "[]"
        return env | _MALLOC | {"PYTHONPATH": os.pathsep.join(path), _DEVICE: device}

    def _end_jobs(self) -> None:
        for job in self.jobs.values():
            job.kill()
            job.wait()
        if self.places.slurm and self.jobs:
            call(["scancel", f"--name={self.folder.name}"], env=self._environment(""))


def _perform(unit: Unit, source: Source, device: str, weights: str, code: str) -> Result:
    """On a worker, which loads the model for its first unit and keeps it."""
    on = find_device(os.environ.get(_DEVICE, device))
    with _one_at_a_time, own_settings(on):
        if (wanted := repr((source, on, weights, code))) not in _loaded:
            _loaded.clear()
            gc.collect()  # a model's modules refer to one another
            with load(source, str(on)) as model:
                if (model.fingerprint(), code_version()) != (weights, code):
                    raise AuditError("a worker has other weights, code or libraries than this run")
            _loaded[wanted] = model
        return unit.run(_loaded[wanted].engine)
