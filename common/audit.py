"""One run of an instrument on each task: measure, store and publish."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, fields
from importlib.metadata import version
from typing import Any

import pandas as pd

from .instruments import llc, overview, resample, sensitivity
from .instruments.study import Findings, Study
from .options import INSTRUMENTS, Options
from .output.publish import publish
from .output.store import Store, StoredRun
from .patching import circuit_files
from .prompts.files import as_json_lines
from .request import Inputs
from .studies import Prepared, prepare
from .work.units import LIBRARIES, code_version, digest

_MEASURES: dict[str, Callable[[Study, Any], Findings]] = {
    "llc": llc.measure,
    "sensitivity": sensitivity.measure,
    "resample": resample.measure,
}


def run(options: Options, inputs: Inputs, store: Store) -> Iterator[StoredRun]:
    instrument = next(name for name, kind in INSTRUMENTS.items() if isinstance(options, kind))
    with prepare(options, inputs, stored=True) as prepared:
        checks = [overview.task_table(each.study) for each in prepared]
        for each, check in zip(prepared, checks):
            study, tables = each.study, {"task_check": check}
            if study.reports_circuit:
                tables["circuit_summary"] = overview.circuit_table(study)
            manifest = _manifest(instrument, each)
            if not store.has(manifest["run"]):
                findings = _MEASURES[instrument](study, options)
                tables |= findings.tables
                if skipped := each.skipped.items():
                    tables["skipped_rows"] = pd.DataFrame(skipped, columns=["row", "reason"])
                store.add(manifest, tables, findings.draws, _files(study))
            yield publish(store, manifest["run"])


def effects(options: Options, inputs: Inputs) -> pd.DataFrame:
    frames = []
    with prepare(options, inputs, stored=False) as prepared:
        for each in prepared:
            bench, found = each.study.bench, each.study.mean_effects().columns("effect")
            labels = {"model": each.model["name"], "task": bench.task.name}
            frames.append(pd.DataFrame(labels | {"component": bench.names} | found))
    return pd.concat(frames, ignore_index=True)


def _manifest(instrument: str, prepared: Prepared) -> dict[str, Any]:
    study, model, supplied = prepared.study, prepared.model, prepared.study.supplied
    task, engine = study.bench.task, study.bench.runner.engine
    options = _resolved(prepared)
    numeric = {s.name: options[s.name] for s in fields(study.options) if s.metadata["numeric"]}
    labels = instrument, model["name"], task.name
    setup = model["weights"], task.fingerprint, task.n
    claim = supplied, study.origin and study.origin.task.fingerprint
    arithmetic = model["arithmetic"], code_version()
    run = digest(labels, setup, numeric, claim, prepared.skipped, arithmetic)
    circuit = digest(setup, study.bench.nodes, study.circuit if study.reports_circuit else None)
    roles = circuit_files.published_roles(engine.shape, engine.anatomy.config.model_type, task.name)
    return {
        "run": run[:12],
        "instrument": instrument,
        "model": model,
        "task": task.name,
        "circuit": circuit[:12],
        "options": options,
        "shape": asdict(engine.shape),
        "roles": roles | (supplied.roles if supplied else {}),
        "versions": {name: version(name) for name in LIBRARIES} | {"code": code_version()[:12]},
    }


def _resolved(prepared: Prepared) -> dict[str, Any]:
    """The options of this one task, with every default filled in."""
    options, bench = prepared.study.options, prepared.study.bench
    return {spec.name: getattr(options, spec.name) for spec in fields(options)} | {
        "model": options.model if isinstance(options.model, str) else prepared.model["name"],
        "tasks": [prepared.given],
        "n_prompts": bench.task.n,
        "nodes": bench.nodes,
        "threshold": prepared.study.threshold,
        "corruption": bench.corruption or None,
    }


def _files(study: Study) -> dict[str, str]:
    bench, supplied = study.bench, study.supplied
    files = {"prompts.jsonl": as_json_lines([p.row for p in bench.task.prompts], bench.corruption)}
    if not study.reports_circuit:
        return files
    marks = supplied.discovered_on if supplied else []
    if found_on := study.origin if supplied else bench:
        rows = [prompt.row for prompt in found_on.task.prompts[: found_on.task.n]]
        files["discovery.jsonl"] = as_json_lines(rows, found_on.corruption)
        marks = [row.mark for row in rows]
    scores = supplied.scores if supplied else {}
    # A mask's logits are no scores: halving a threshold on them would mean nothing.
    if not supplied and study.options.method != "mask":
        scores = dict(zip(bench.names, study.scores.tolist()))
    shape = bench.runner.engine.shape
    files["circuit.json"] = circuit_files.to_json(study.circuit, scores, shape, bench.nodes, marks)
    return files
