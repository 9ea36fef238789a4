"""From options to checked studies. Everything that can be refused is refused before long work."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from . import components
from .engine.linear import has_fast_bf16
from .engine.loading import Model, Source, find_device, load
from .errors import AuditError
from .instruments.bench import Bench
from .instruments.overview import check_token_ids
from .instruments.study import Study
from .options import Options
from .patching.scoring import level_of
from .prompts import loading
from .prompts.loading import Origin
from .prompts.task import Task
from .prompts.tokens import Encoder
from .request import Inputs
from .work import launch
from .work.pool import Pool
from .work.runner import Runner
from .work.units import Shelf
from .work.worker import Worker


@dataclass(frozen=True)
class Prepared:
    study: Study
    model: dict[str, str | None]  # its name, commit, weights and arithmetic
    given: str  # the task as the user named it
    skipped: dict[int, str]


@contextmanager
def prepare(options: Options, inputs: Inputs, stored: bool) -> Iterator[list[Prepared]]:
    """Unless `stored`, nothing is written."""
    source = Source(options.model, options.revision, options.dtype, options.float32)
    devices, start = _workplaces(options)
    with ExitStack() as stack:
        model = stack.enter_context(load(source, "cpu" if options.spread else devices[0]))
        device = torch.device(devices[0]) if options.spread else model.engine.device
        # What hardware Slurm will hand out cannot be known from here.
        mixed = not options.float32 and (bool(options.slurm) or has_fast_bf16(device))
        arithmetic = f"{device.type}, {'mixed' if mixed else 'float32'}"
        weights, shelf, pool = "", None, None
        if stored:
            weights = model.fingerprint()
            shelf = Shelf(Path(options.out).expanduser().resolve() / "units")
        if shelf and options.spread:
            threads = None if options.slurm else max(1, torch.get_num_threads() // len(devices))
            hire = partial(Worker, source, weights, threads, shelf)
            pool = stack.enter_context(closing(Pool(shelf, devices, hire, start)))
        for name in options.named:
            components.parse(name, model.engine.shape)
        runner = Runner(model.engine, f"{weights}, {arithmetic}", shelf, pool)
        about = {"name": source.name, "commit": model.commit}
        about |= {"weights": weights, "arithmetic": arithmetic}
        found = [_study(options, inputs, origin, model, runner) for origin in inputs.tasks]
        yield [
            Prepared(study, about, origin.given, skipped)
            for origin, (study, skipped) in zip(inputs.tasks, found)
        ]


def _workplaces(options: Options) -> tuple[list[str], launch.Launcher]:
    """A device for each worker, and how to start them."""
    if not options.slurm:
        return [str(find_device(name)) for name in options.device or [""]], launch.processes
    slurm = launch.Slurm(options.slurm, options.slurm_minutes, options.slurm_cpus, options.slurm_gb)
    slurm.check()
    return list(options.device or [str(find_device(""))]) * options.slurm_jobs, slurm


def _study(
    options: Options, inputs: Inputs, origin: Origin, model: Model, runner: Runner
) -> tuple[Study, dict[int, str]]:
    engine = model.engine
    encoder = Encoder(
        model.tokenizer, not options.no_bos, engine.n_ctx, len(engine.anatomy.unembed.weight)
    )
    nodes = options.nodes or (inputs.circuit.nodes if inputs.circuit else "heads")
    level_of(engine, nodes)  # refuses edges on a model that has none
    seen = loading.load_all(inputs.discovery, encoder, options.seed) if inputs.discovery else None
    n, barred = options.n_prompts, seen.prompts if seen else ()
    task, skipped = loading.load(origin, encoder, n, options.seed, options.needs, barred)
    bench = Bench(runner, task, nodes, _corruption(task, options.corruption))
    found_on = _discovery_bench(bench, seen) if seen else None
    check_token_ids(bench)
    splits = options.needs > 0 or len(task.prompts) == loading.POOL * task.n
    study = Study(options, bench, inputs.circuit, found_on, splits)
    if inputs.circuit:
        _ = study.circuit  # checks it against the model
    if options.discovers and study.lacking:
        raise AuditError(study.lacking)
    return study, skipped


def _discovery_bench(bench: Bench, seen: Task) -> Bench:
    """The --discovery-prompts, under the corruption that corresponds to the task's."""
    if bench.corruption and not seen.corruptions:
        raise AuditError("the --discovery-prompts have no column `corrupted`")
    same = _matching(seen, bench.corruption)
    if bench.corruption and not same and len(seen.corruptions) > 1:
        raise AuditError(
            f"the --discovery-prompts have no corruption {bench.corruption!r} to compare with "
            f"the task's; they have {', '.join(seen.corruptions)}"
        )
    found_on = Bench(bench.runner, seen, bench.nodes, same or _corruption(seen, None))
    check_token_ids(found_on)
    return found_on


def _corruption(task: Task, name: str | None) -> str:
    if name is None:
        return next(iter(task.corruptions), "")
    if known := _matching(task, name):
        return known
    choices = ", ".join(task.corruptions) or "none, as it has no column `corrupted`"
    raise AuditError(f"{task.name} has no corruption {name!r}; choose from {choices}")


def _matching(task: Task, name: str) -> str:
    """A file has the corruption `swap` in the column `corrupted_swap`."""
    by_short_name = {known.lower().removeprefix("corrupted_"): known for known in task.corruptions}
    return by_short_name.get(name.lower().removeprefix("corrupted_"), "")
