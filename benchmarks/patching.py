"""Patching beside its peers, in one process, with the results checked to agree.

    uv run python benchmarks/patching.py [--quick]

A peer's loop does the same work in every round, so a few rounds are timed and scaled up. We run
in full on GPT-2 with 40 short prompts. Elsewhere we run a head from every layer and 5 of the 50
circuits, and scale up all but the clean and corrupted passes, which happen once.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import peers
from shared import MODELS, show, task_of, timed, write_long_prompts
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoModelForCausalLM

from common.engine.loading import Source, load
from common.patching.ablations import Setting
from common.patching.circuits import FULL, Circuit
from common.patching.scoring import evaluate, gradient_effects

N_CIRCUITS = 50


def circuits_for(shape, in_full):
    n = shape.n_layers * shape.n_heads
    rng = np.random.default_rng(0)
    single = [Circuit((i,), complement=True) for i in range(0, n, 1 if in_full else shape.n_heads)]
    sparse = [Circuit.of(rng.permutation(n)[: n // 5]) for _ in range(N_CIRCUITS if in_full else 5)]
    return {"exact": (single, n), "faithfulness": (sparse, N_CIRCUITS)}


def ours(engine, task, work):
    """Seconds and results by kind of work."""
    common = engine, task, task.discovery, "heads"
    setting, metric = Setting("corrupt", task.corruptions[0]), ["logit_diff"]
    repeats = 3 if sum(len(p.clean) for p in task.prompts[: task.n]) < 1000 else 1
    found, seconds = timed(gradient_effects, *common, [setting], metric, None, repeats=repeats)
    results = {"ap": (seconds, found["effects"][:, 0, 0])}
    _, once = timed(evaluate, *common, setting, [FULL], metric)
    for name, (circuits, total) in work.items():
        found, seconds = timed(evaluate, *common, setting, circuits, metric)
        results[name] = once + (seconds - once) * total / len(circuits), found["values"][:, 0, 0]
    return results


def theirs(bridge, plain, task, work):
    """(kind of work, peer, seconds, results on the first prompts)."""
    corruption, length = task.corruptions[0], len(task.prompts[0].clean)
    size = min(task.n, 40 if length < 50 else 8)
    batch, few = (
        peers.Batch(task.prompts[:size], corruption),
        task.prompts[: 4 if length < 50 else 2],
    )
    peers.lens_attribution(bridge, few[:1], corruption)
    found, seconds = timed(peers.lens_attribution, bridge, few, corruption)
    yield "ap", "attribution_patch", seconds * task.n / len(few), found
    found, seconds = timed(peers.hooks_attribution, plain, batch, repeats=2)
    yield "ap", "plain hooks", seconds * task.n / size, found
    cache, once = timed(peers.lens_cache, bridge, batch)
    for name, (circuits, total) in work.items():
        found, seconds = timed(
            peers.lens_patched, bridge, batch, cache, circuits[0].mask(work["exact"][1])
        )
        yield name, "run_with_hooks", (once + seconds * total) * task.n / size, found


def compare(name, inputs, precisions):
    bridge = (
        TransformerBridge.boot_transformers(MODELS[name], device="cpu").eval().requires_grad_(True)
    )
    plain = AutoModelForCausalLM.from_pretrained(MODELS[name], dtype="float32").requires_grad_(
        False
    )
    with (
        load(Source(MODELS[name]), "cpu") as mixed,
        load(Source(MODELS[name], float32=True), "cpu") as exact,
    ):
        for source, n in inputs:
            task = task_of(mixed, source, n)
            work = circuits_for(
                mixed.engine.shape, in_full=(name, source, n) == ("gpt2", "ioi", 40)
            )
            engines = {"default": mixed.engine, "float32": exact.engine}
            results = {
                p: ours(engines[p], task, work) for p in (precisions if n == 40 else precisions[:1])
            }
            for kind, peer, seconds, expected in theirs(bridge, plain, task, work):
                row = {
                    "model": name,
                    "input": task.name,
                    "n": n,
                    "work": kind,
                    "peer": peer,
                    "peer_s": seconds,
                }
                for precision, result in results.items():
                    own, found = result[kind]
                    error = np.linalg.norm(found[: len(expected)] - expected) / np.linalg.norm(
                        expected
                    )
                    assert error < 0.03, (row, precision, error)
                    row |= {
                        f"{precision}_s": own,
                        f"{precision}_x": seconds / own,
                        f"{precision}_error": error,
                    }
                yield row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="GPT-2 on 40 IOI prompts")
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--inputs", nargs="+", help="such as ioi:40 long:400")
    arguments = parser.parse_args()
    every = [f"{source}:{n}" for n in (40, 400) for source in ("ioi", "sva", "long")]
    chosen = [
        text.split(":") for text in arguments.inputs or (every[:1] if arguments.quick else every)
    ]
    with tempfile.TemporaryDirectory() as folder:
        long = write_long_prompts(Path(folder) / "long.csv", 600, 100)
        inputs = [(long if source == "long" else source, int(n)) for source, n in chosen]
        for name in arguments.models[: 1 if arguments.quick else None]:
            show(compare(name, inputs, ["default", "float32"]))


if __name__ == "__main__":
    main()
