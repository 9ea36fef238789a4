"""From options to checked studies. Everything that can be refused is refused before long work."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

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
def prepare(
    options: Options, inputs: Inputs, needs: float, stored: bool
) -> Iterator[list[Prepared]]:
    """`needs` is as in `prompts.loading.load`. Unless `stored`, nothing is written."""
    source = Source(options.model, options.revision, options.dtype, options.float32)
    slurm = options.slurm and launch.Slurm(
        options.slurm, options.slurm_minutes, options.slurm_cpus, options.slurm_gb
    )
    if slurm:
        slurm.check()
        devices = [(options.device or [str(find_device(None))])[0]] * options.slurm_jobs
    else:
        devices = [str(find_device(name)) for name in options.device or [None]]
    with ExitStack() as stack:
        model = stack.enter_context(load(source, "cpu" if options.spread else devices[0]))
        device = torch.device(devices[0]) if options.spread else model.engine.device
        mixed = not options.float32 and (bool(slurm) or has_fast_bf16(device))
        weights, arithmetic = (
            model.fingerprint() if stored else "",
            f"{device.type}, {'mixed' if mixed else 'float32'}",
        )
        shelf = Shelf(Path(options.out).expanduser().resolve() / "units") if stored else None
        pool = None
        if shelf and options.spread:
            threads = None if slurm else max(1, torch.get_num_threads() // len(devices))

            def hire(queue: Path) -> list[Worker]:
                return [
                    Worker(source, weights, name, threads, shelf, queue, f"worker{index}")
                    for index, name in enumerate(devices)
                ]

            pool = stack.enter_context(closing(Pool(shelf, hire, slurm or launch.processes)))
        runner = Runner(model.engine, f"{weights}, {arithmetic}", shelf, pool)
        about = {
            "name": source.name,
            "commit": model.commit,
            "weights": weights,
            "arithmetic": arithmetic,
        }
        found = [_study(options, inputs, origin, model, runner, needs) for origin in inputs.tasks]
        yield [
            Prepared(study, about, origin.given, skipped)
            for origin, (study, skipped) in zip(inputs.tasks, found)
        ]


def _study(
    options: Options, inputs: Inputs, origin: Origin, model: Model, runner: Runner, needs: float
) -> tuple[Study, dict[int, str]]:
    engine = model.engine
    encoder = Encoder(
        model.tokenizer, not options.no_bos, engine.n_ctx, len(engine.anatomy.unembed.weight)
    )
    nodes = options.nodes or (inputs.circuit.nodes if inputs.circuit else "heads")
    level_of(engine, nodes)
    seen = loading.load_all(inputs.discovery, encoder, options.seed) if inputs.discovery else None
    task, skipped = loading.load(
        origin, encoder, options.n_prompts, options.seed, needs, seen.prompts if seen else ()
    )
    bench = Bench(runner, task, nodes, _corruption(task, options.corruption))
    found_on = None
    if seen:
        if bench.corruption and not seen.corruptions:
            raise AuditError("the --discovery-prompts have no column `corrupted`")
        named = bench.corruption if bench.corruption in seen.corruptions else None
        found_on = Bench(runner, seen, nodes, _corruption(seen, named))
        check_token_ids(found_on)
    check_token_ids(bench)
    study = Study(options, bench, inputs.circuit, found_on)
    if inputs.circuit:
        _ = study.circuit  # checks it against the model
    return study, skipped


def _corruption(task: Task, name: str | None) -> str:
    if name is None:
        return next(iter(task.corruptions), "")
    for known in task.corruptions:
        if name.lower() in (known.lower(), known.removeprefix("corrupted_")):
            return known
    choices = ", ".join(task.corruptions) or "none, as it has no column `corrupted`"
    raise AuditError(f"{task.name} has no corruption {name!r}; choose from {choices}")
