"""Our circuits on GPT-2 small against published ones, and against the goals set for them.

    uv run python benchmarks/published.py [wang] [default] [mask] [backups] [edges]

wang     the published IOI circuit, scored as Wang et al. and Miller et al. score it: no BOS, heads
         at their named positions, and all else at its mean over the template's ABC prompts
default  the default circuits of IOI and SVA are faithful on held-out prompts
mask     `--method mask` on IOI reaches 0.85 by `logit_diff` and by `kl`, with at most 26 heads:
         the largest such circuit that some `--threshold` gives, the size up to 26 that is nearest
         to faithful on the discovery prompts, the top 26, and the circuit of `--threshold auto`
backups  the published IOI heads without the backup name movers are incomplete, and are told so
edges    MIB's CMD on IOI edges is at most 0.03, the published value for EAP-IG
"""

import argparse
import tempfile
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from shared import show, task_of

from common.circuits import Circuit
from common.engine.loading import Source, load
from common.inputs import circuit_files, pool
from common.inputs.given import Inputs
from common.instruments.discovery import Discovery
from common.instruments.patcher import Patcher
from common.instruments.sensitivity import merits
from common.instruments.sensitivity.sweep import mib
from common.instruments.study import open_study
from common.options import SensitivityOptions
from common.patching.ablations import ABLATIONS, Ablation, Setting
from common.process import tune_process
from common.stats.faithfulness import faithfulness, outside, recovered
from common.stats.intervals import Sample, mean
from common.stats.selection import top
from common.storage.units import UnitStore
from common.work.runner import Runner

TEMPLATES, SCORED = 32, 192


def of_its_template(task, index, corruption):
    """The published mean, whose size is the point here. Our own `mean` always has 32 donors."""
    group = task.prompts[index].group
    return [prompt.corrupted[corruption] for prompt in task.prompts if prompt.group == group]


ABLATIONS["template"] = Ablation(of_its_template, True)


def scored(model, task, prompts, setting, circuits):
    patcher = Patcher(Runner(model), task, "heads", "abc")
    return patcher.triples("circuits", prompts, circuits, setting, ["logit_diff"])[:, :, 0]


def as_published(model, circuit, size):
    """With `size` ABC prompts a template. Small sets are scored in several turns."""
    every = task_of(model, "ioi", n=TEMPLATES * 100 // 5, bos=False)
    count, parts = TEMPLATES * size, []  # each round of 32 prompts holds every template once
    circuits = [circuit, replace(circuit, positions=())]
    for start in range(0, SCORED, count):
        task = replace(every, prompts=every.prompts[start : start + count])
        prompts = range(min(count, SCORED - start))
        parts.append(scored(model, task, prompts, Setting("template", "abc"), circuits))
    sample = Sample(np.concatenate(parts), range(SCORED))
    full, kept = sample.values[:, 0, 1], recovered(sample)
    row = {"abc_prompts": size, "accuracy": (full > 0).mean(), "logit_diff": full.mean()}
    row["se"] = mean(Sample(full, sample.families)).se
    return row | kept[0].columns("recovered") | {"every_position": kept.value[1]}


def published(model):
    return circuit_files.read(["ioi_wang2022"]).circuit(model.engine.shape, "gpt2", "heads")


def discovery(runner, task, seed, method, nodes="heads", corruption=None):
    """With every other choice at its default."""
    prompts = task_of(runner.model, task, seed=seed)
    patcher = Patcher(runner, prompts, nodes, corruption or prompts.corruptions[0])
    return Discovery(patcher, method, "logit_diff", Setting("corrupt", patcher.corruption), "auto")


def held_out(found, circuit, metrics):
    patcher, prompts = found.patcher, found.patcher.task.heldout
    triples = patcher.triples("held out", prompts, [circuit], found.setting, metrics)
    row = {"task": patcher.task.name, "seed": patcher.task.seed, "size": len(circuit)}
    if patcher.task.name == "ioi":
        row["published"] = len({*circuit.indices} & {*published(patcher.runner.model).indices})
    return row, faithfulness(patcher.sample(triples[:, 0], prompts))


def wang(runner, _):
    return [as_published(runner.model, published(runner.model), size) for size in (2, 5, 100)]


def default(runner, arguments):
    for task in "ioi", "sva":
        for seed in arguments.seeds:
            found = discovery(runner, task, seed, "ig-gates")
            row, f = held_out(found, found.circuit, ["logit_diff"])
            row |= {"threshold": found.threshold} | f[0].columns("faithfulness")
            yield row | {"met": outside(f[0]) == 0}


def mask(runner, arguments):
    for seed in arguments.seeds:
        found = discovery(runner, "ioi", seed, "mask")
        nested = [Circuit.where(top(found.scores, size)) for size in range(14, 27)]
        tried = faithfulness(found.scored("sizes", found.patcher.task.discovery, nested)).value
        nearest = nested[np.abs(1 - tried).argmin()]
        priced = next(c for c in found.at(np.geomspace(1e-3, 1, 500).tolist()) if len(c) <= 26)
        circuits = {"by threshold": priced, "nearest": nearest, "top 26": nested[-1]}
        circuits["auto"] = found.circuit
        for name, circuit in circuits.items():
            row, f = held_out(found, circuit, ["logit_diff", "kl"])
            row |= {"circuit": name} | f[0].columns("logit_diff") | f[1].columns("kl")
            yield row | {"met": len(circuit) <= 26 and f.value.min() >= 0.85}


def backups(runner, _):
    roles = circuit_files.read(["ioi_wang2022"]).roles
    circuit = {role: [name for name in roles if roles[name] == role] for role in roles.values()}
    options = SensitivityOptions(tasks="ioi")
    supplied = circuit_files.from_object({r: x for r, x in circuit.items() if "backup" not in r})
    inputs = Inputs([pool.find("ioi")], supplied, [], None)
    table = merits.measure(open_study(options, inputs, inputs.tasks[0], runner))["29_completeness"]
    return table[["role", "size", "faithfulness_circuit", "faithfulness_model", "missing"]]


def edges(runner, arguments):
    for corruption, method, seed in product(
        arguments.edge_corruptions, arguments.edge_methods, arguments.seeds
    ):
        areas = mib(discovery(runner, "ioi", seed, method, "edges", corruption))["29_mib"].iloc[0]
        row = {"corruption": corruption, "method": method, "seed": seed}
        row |= areas[["cpr", "cmd", "cmd_lo", "cmd_hi"]].to_dict()
        yield row | {"met": areas["cmd"] <= 0.03}


def main():
    tune_process()  # as the scripts do; peers in this process gain from it too
    parts = {part.__name__: part for part in (wang, default, mask, backups, edges)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(4))
    parser.add_argument("--edge-methods", nargs="+", default=["ig-gates"])
    parser.add_argument("--edge-corruptions", nargs="+", default=["abc", "swap"])
    arguments = parser.parse_args()
    with load(Source("gpt2")) as model, tempfile.TemporaryDirectory() as units:
        runner = Runner(model, store=UnitStore(Path(units)))
        for name in arguments.parts:
            show(parts[name](runner, arguments))


if __name__ == "__main__":
    main()
