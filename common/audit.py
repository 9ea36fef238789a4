"""The flow of a run: a study for each task or corpus, the instrument's tables, and storage."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import pandas as pd

from .inputs import corpus
from .inputs.corpus import CorpusFile
from .inputs.given import Inputs
from .inputs.pool import POOL
from .instruments import manifests
from .instruments.circuit_summary import circuit_table, saved_files
from .instruments.llc import measure as llc
from .instruments.llc import targets
from .instruments.llc.data import load_corpus
from .instruments.llc.sampler import Sampler
from .instruments.llc.trajectory import Trajectory
from .instruments.resample import measure as resample
from .instruments.sensitivity import measure as sensitivity
from .instruments.study import Measured, Study, open_study, places_of, runner_for, source_of
from .instruments.task_check import task_table
from .options import LLCOptions, Options
from .patching.recent import keeping
from .storage.runs import Store, StoredRun
from .storage.top_level import TopLevel
from .verdicts.early import EarlyVerdicts
from .verdicts.evidence import shown_tables
from .work import series
from .work.runner import Runner

_MEASURES: dict[str, Callable[[Study[Any]], Measured]] = {
    "llc": llc.measure,
    "sensitivity": sensitivity.measure,
    "resample": resample.measure,
}


@dataclass(frozen=True)
class _Job:
    """One run, which is measured only if it is not stored."""

    manifest: manifests.Manifest
    measure: Callable[[], Measured]
    files: Callable[[], dict[str, str]]
    sampler: Callable[[], Sampler]  # of script 10


def run(options: Options, inputs: Inputs, store: Store) -> Iterator[StoredRun]:
    documents = None
    if isinstance(options, LLCOptions):
        if options.data:
            documents = corpus.find(options.data, options.n_prompts, options.context, options.seed)
        if options.has_checkpoints:
            yield from _over_checkpoints(options, inputs, documents, store)
            return
    with runner_for(options, store.root / "units") as runner:
        for job in _jobs(options, inputs, documents, runner):
            if not store.has(job.manifest["run"]):
                measured = job.measure()
                store.add(job.manifest, measured.tables, measured.draws, job.files())
            yield _publish(store, job.manifest["run"])
        runner.engine.cache.clear()  # a handle lives on, and these can be gigabytes


def _publish(store: Store, run: str) -> StoredRun:
    with store.lock():
        finished = store.mark_latest(run)
        TopLevel(store.root).publish(shown_tables(store.runs()))
    return finished


def _jobs(
    options: Any, inputs: Inputs, documents: CorpusFile | None, runner: Runner
) -> Iterator[_Job]:
    """Before the first, whatever can be refused is refused, and each circuit has been scored."""
    found = documents and load_corpus(documents, runner, options)
    of_tasks = options.without_corpus if found and inputs.tasks else options
    opened = [open_study(of_tasks, inputs, file, runner) for file in inputs.tasks]
    checks, studies, jobs = [task_table(study) for study in opened], [], []
    for study, check in zip(map(Study.settled, opened), checks):
        studies.append(study)
        jobs.append(_task_job(study, check))
    yield from jobs
    if found:
        sampler = Sampler(found, options, targets.of_corpus(runner.engine, options, studies))
        measure = partial(llc.measure_corpus, runner, sampler)
        fresh = partial(Sampler, found, options, sampler.targets)
        yield _Job(manifests.of_corpus(runner, sampler), measure, dict, fresh)


def _task_job(study: Study[Any], check: pd.DataFrame) -> _Job:
    tables = {"task_check": check}
    if study.reports_circuit:
        tables["circuit_summary"] = circuit_table(study)
        study = replace(study, show_progress=EarlyVerdicts(study.task.name, tables))

    def measure() -> Measured:
        with keeping(study.patcher.runner.engine, POOL):  # of the default size, if there is room
            measured = _MEASURES[study.options.instrument](study)
        if skipped := study.task.skipped.items():
            measured.tables["skipped_rows"] = pd.DataFrame(skipped, columns=["row", "reason"])
        return Measured(tables | measured.tables, measured.draws)

    def sampler() -> Sampler:
        return Sampler(study.task, study.options, targets.of_study(study))

    return _Job(manifests.of_study(study), measure, partial(saved_files, study), sampler)


class _Last(NamedTuple):
    """A run on the last checkpoint, which waits for the others. It holds no model."""

    manifest: manifests.Manifest
    measured: Measured
    files: dict[str, str]
    trajectory: Trajectory


def _over_checkpoints(
    options: LLCOptions, inputs: Inputs, documents: CorpusFile | None, store: Store
) -> Iterator[StoredRun]:
    """The last checkpoint gets a run like any other. The others then repeat its chains."""
    *earlier, last = options.checkpoints
    with series.open_series(places_of(options), store.root / "units") as checkpoints:
        runs, build = _on_the_last(checkpoints, last, inputs, documents)
        units = [run.trajectory.units for run in runs]
        abouts, results = checkpoints.run(list(map(source_of, earlier)), units, build)
    for run, found in zip(runs, results):
        manifest = manifests.of_trajectory(run.manifest, options, abouts)
        names = [checkpoint["name"] for checkpoint in manifest["checkpoints"]]
        added = run.trajectory.measured(names, found, run.measured.tables["10_llc"])
        tables, draws = run.measured.tables | added.tables, run.measured.draws | added.draws
        store.add(manifest, tables, draws, run.files)
        yield _publish(store, manifest["run"])


def _on_the_last(
    checkpoints: series.Series, options: LLCOptions, inputs: Inputs, documents: CorpusFile | None
) -> tuple[list[_Last], series.Build]:
    with checkpoints.open(source_of(options)) as runner:
        jobs = _jobs(options, inputs, documents, runner)
        runs = [_Last(j.manifest, j.measure(), j.files(), Trajectory(j.sampler())) for j in jobs]
        return runs, series.build_of(runner.engine)
