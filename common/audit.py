"""One run of an instrument on each task: measure, store and publish."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, fields
from importlib.metadata import version
from typing import Any

import pandas as pd

from . import components
from .errors import AuditError
from .instruments import llc, overview, resample, sensitivity
from .instruments.study import Findings, Study
from .options import LLCOptions, Options, ResampleOptions, SensitivityOptions
from .output.publish import publish
from .output.store import Store, StoredRun
from .patching import circuit_files
from .prompts.files import as_json_lines
from .request import Inputs
from .stats import intervals
from .studies import Prepared, prepare
from .work.units import LIBRARIES, code_version, digest


@dataclass(frozen=True)
class Instrument:
    name: str
    measure: Callable[[Study, Any], Findings]
    needs: float  # prompts, as a multiple of n


INSTRUMENTS = {
    LLCOptions: Instrument("llc", llc.measure, 1),
    SensitivityOptions: Instrument("sensitivity", sensitivity.measure, 3.5),
    ResampleOptions: Instrument("resample", resample.measure, 5),
}


def run(options: Options, inputs: Inputs, store: Store) -> Iterator[StoredRun]:
    instrument = INSTRUMENTS[type(options)]
    # Named components need no circuit, and so no split of the prompts.
    named_only = isinstance(options, LLCOptions) and len(options.named) == len(options.components)
    with prepare(options, inputs, 0 if named_only else instrument.needs, stored=True) as prepared:
        for name in options.named if isinstance(options, LLCOptions) else ():
            components.parse(name, prepared[0].study.bench.runner.engine.shape)
        discovers = not named_only and not (isinstance(options, LLCOptions) and options.circuit)
        if discovers and (lacking := [p.study.lacking for p in prepared if p.study.lacking]):
            raise AuditError(lacking[0])
        checks = [overview.task_table(each.study) for each in prepared]
        for each, check in zip(prepared, checks):
            study, tables = each.study, {"task_check": check}
            if not named_only or (study.splits and study.has_circuit):
                tables["circuit_summary"] = overview.circuit_table(study)
            manifest = _manifest(instrument, each, "circuit_summary" in tables)
            if not store.has(manifest["run"]):
                findings = instrument.measure(study, options)
                tables |= findings.tables
                if each.skipped:
                    tables["skipped_rows"] = pd.DataFrame(
                        each.skipped.items(), columns=["row", "reason"]
                    )
                store.add(
                    manifest, tables, findings.draws, _files(study, "circuit_summary" in tables)
                )
            yield publish(store, manifest["run"])


def effects(options: Options, inputs: Inputs) -> pd.DataFrame:
    frames = []
    with prepare(options, inputs, needs=0, stored=False) as prepared:
        for each in prepared:
            bench, prompts = each.study.bench, each.study.bench.task.discovery
            found = intervals.mean(bench.sample(each.study.effect_values(prompts), prompts))
            labels = {
                "model": each.model["name"],
                "task": bench.task.name,
                "component": bench.names,
            }
            frames.append(pd.DataFrame(labels | found.columns("effect")))
    return pd.concat(frames, ignore_index=True)


def _manifest(instrument: Instrument, prepared: Prepared, has_circuit: bool) -> dict[str, Any]:
    study, model = prepared.study, prepared.model
    options, bench, engine = study.options, study.bench, study.bench.runner.engine
    given = {spec.name: getattr(options, spec.name) for spec in fields(options)}
    given["model"] = options.model if isinstance(options.model, str) else model["name"]
    resolved = given | {
        "n_prompts": bench.task.n,
        "nodes": bench.nodes,
        "threshold": study.threshold,
    }
    resolved |= {"tasks": [prepared.given], "corruption": bench.corruption or None}
    numeric = {
        spec.name: resolved[spec.name] for spec in fields(options) if spec.metadata["numeric"]
    }
    setup = model["weights"], bench.task.fingerprint, bench.task.n
    supplied = study.supplied, study.origin and study.origin.task.fingerprint
    labels = instrument.name, model["name"], bench.task.name
    roles = circuit_files.published_roles(
        engine.shape, engine.anatomy.config.model_type, bench.task.name
    )
    return {
        "run": digest(
            labels, setup, numeric, supplied, prepared.skipped, model["arithmetic"], code_version()
        )[:12],
        "instrument": instrument.name,
        "model": model,
        "task": bench.task.name,
        "circuit": digest(setup, bench.nodes, study.circuit if has_circuit else None)[:12],
        "options": resolved,
        "shape": asdict(engine.shape),
        "roles": roles | (study.supplied.roles if study.supplied else {}),
        "versions": {name: version(name) for name in LIBRARIES} | {"code": code_version()[:12]},
    }


def _files(study: Study, has_circuit: bool) -> dict[str, str]:
    bench, supplied = study.bench, study.supplied
    files = {"prompts.jsonl": as_json_lines([p.row for p in bench.task.prompts], bench.corruption)}
    if not has_circuit:
        return files
    marks = supplied.discovered_on if supplied else []
    if found_on := study.origin if supplied else bench:
        rows = [prompt.row for prompt in found_on.task.prompts[: found_on.task.n]]
        files["discovery.jsonl"] = as_json_lines(rows, found_on.corruption)
        marks = [row.mark for row in rows]
    if supplied:
        scores = supplied.scores
    else:  # a mask's logits are no scores: halving a threshold on them would mean nothing
        scores = (
            {} if study.options.method == "mask" else dict(zip(bench.names, study.scores.tolist()))
        )
    shape = bench.runner.engine.shape
    return files | {
        "circuit.json": circuit_files.to_json(study.circuit, scores, shape, bench.nodes, marks)
    }
