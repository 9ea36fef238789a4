"""Do the LLC's 95% intervals cover a long run's value, over many seeds?

    uv run python benchmarks/llc_coverage.py [--scale absolute] [--seeds 20] [HEAD ...]

The long run goes to a 1.5% error, at a step whose bias is a quarter of what the default allows. On
the relative scale each seed has a quadratic model of its own.
"""

import argparse

import numpy as np
from shared import MODELS, show, task_of

from common.components import parse
from common.engine.loading import Source, load
from common.process import tune_process
from common.slt.estimate import Plan
from common.slt.sampling import Temperature, absolute_chains, relative_chains
from common.stats.chains import Draws, summarise


def estimates(engine, task, heads, scale, rel_error, seed):
    plan, sets = Plan(rel_error, max_steps=5000), [(parse(head),) for head in heads]
    for index, parts in enumerate(sets):
        on = engine, task, task.discovery, parts
        if scale == "relative":
            raw = relative_chains(*on, task.discovery, None, 10, plan, seed, sets[index + 1 :])
        else:
            raw = absolute_chains(*on, "kl", Temperature(30, 200), plan, seed)
        yield summarise(Draws.of(raw), 100 if scale == "relative" else 200, "corrected", rel_error)


def main():
    tune_process()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("heads", nargs="*", default=["L7H6", "L9H9", "L10H4", "L11H10"])
    parser.add_argument("--model", choices=list(MODELS), default="gpt2")
    parser.add_argument("--task", default="ioi")
    parser.add_argument("--scale", choices=["relative", "absolute"], default="relative")
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    with load(Source(MODELS[arguments.model])) as model:
        on = model.engine, task_of(model, arguments.task), arguments.heads, arguments.scale
        longs = list(estimates(*on, 0.015, seed=1000))
        by_head = zip(*(list(estimates(*on, 0.1, seed)) for seed in range(arguments.seeds)))
        for head, long, runs in zip(arguments.heads, longs, by_head):
            values = [run.llc for run in runs]
            row = {"head": head, "long": long.llc, "long_se": long.llc_se, "mean": np.mean(values)}
            row["spread"] = np.std(values, ddof=1)
            row["stated_se"] = np.mean([run.llc_se for run in runs])
            row["stated_bias"] = np.mean([run.step_bias for run in runs])
            row["covered"] = sum(run.llc_lo <= long.llc <= run.llc_hi for run in runs)
            show([row | {"ok": sum(run.status == "ok" for run in runs)}])


if __name__ == "__main__":
    main()
