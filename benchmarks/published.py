"""The published IOI circuit, scored as Wang et al. and Miller et al. score it.

    uv run python benchmarks/published.py

No BOS, heads kept at their named positions, and every other head output replaced by its mean over
the ABC prompts of its template. Then the default circuit against the published heads, by seed.
"""

from dataclasses import replace

import numpy as np
from shared import show, task_of

from common.engine.loading import Source, load
from common.patching import circuit_files
from common.patching.ablations import Setting
from common.patching.circuits import EMPTY, FULL, Circuit
from common.patching.scoring import evaluate, gradient_effects, unablated
from common.stats.faithfulness import faithfulness, recovered
from common.stats.intervals import Sample, mean
from common.stats.selection import Effects

TEMPLATES, SCORED = 32, 192


def scored(engine, task, prompts, setting, circuits):
    values = evaluate(
        engine, task, prompts, "heads", setting, [*circuits, FULL, EMPTY], ["logit_diff"]
    )["values"]
    triples = np.stack(
        np.broadcast_arrays(values[:, :-2, 0], values[:, -2], values[:, -1]), axis=-1
    )
    return Sample(triples, range(len(triples)))


def main():
    published = circuit_files.read(["ioi_wang2022"])
    with load(Source("gpt2")) as model:
        engine, rows = model.engine, []
        circuit = published.circuit(engine.shape, "gpt2", "heads")
        pool = task_of(model, "ioi", n=TEMPLATES * 100 // 5, bos=False)
        for size in 2, 5, 100:
            # Rounds of 32 prompts hold each template once. Small sets are scored in several turns.
            count = TEMPLATES * size
            starts = range(0, SCORED, count)
            tasks = [replace(pool, prompts=pool.prompts[start : start + count]) for start in starts]
            circuits = [circuit, replace(circuit, positions=())]
            parts = [
                scored(
                    engine, t, range(min(count, SCORED - s)), Setting("mean", "abc"), circuits
                ).values
                for t, s in zip(tasks, starts)
            ]
            sample = Sample(np.concatenate(parts), range(SCORED))
            full = sample.values[:, 0, 1]
            row = {"abc_prompts": size, "accuracy": (full > 0).mean(), "logit_diff": full.mean()}
            row["se"] = mean(Sample(full, sample.families)).se
            rows.append(
                row
                | recovered(sample)[0].columns("recovered")
                | {"every_position": recovered(sample).value[1]}
            )
        show(rows)
        rows = []
        for seed in range(4):
            task = task_of(model, "ioi", seed=seed)
            setting, metric = Setting("corrupt", "abc"), ["logit_diff"]
            effects = gradient_effects(
                engine, task, task.discovery, "heads", [setting], metric, "abc"
            )
            full = unablated(engine, task, task.discovery, metric)["values"][:, 0]
            found = Circuit.where(
                Effects(effects["effects"][:, 0, 0], full).select(np.ones(task.n), 0.02)
            )
            heldout = faithfulness(
                scored(engine, task, task.heldout, setting, [found, Circuit(circuit.indices)])
            )
            row = {
                "seed": seed,
                "size": len(found),
                "published_heads": len({*found.indices} & {*circuit.indices}),
            }
            rows.append(
                row
                | heldout[0].columns("faithfulness")
                | {"published_faithfulness": heldout.value[1]}
            )
        show(rows)


if __name__ == "__main__":
    main()
