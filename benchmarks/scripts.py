"""Whole commands, as users run them: wall time from a cold start, and peak memory.

    uv run python benchmarks/scripts.py [--jobs llc ap] [--models gpt2] [--inputs sva:40] [--api]

Each job has an empty results folder. Instruments run as scripts, or with --api as Python calls.
With an input of n prompts, `llc-corpus` has 25 n documents, and `llc-checkpoints` has 40 prompts on
n / 20 checkpoints.
"""

import os
import subprocess
import sys
import tempfile
from itertools import chain, product

from shared import MODELS, ROOT, checkpoints, corpus_file, located, parser, show, timed

from common.options import flag

SCRIPTS = {
    "llc": "10_llc.py",
    "sensitivity": "29_hyperparam_sensitivity.py",
    "resample": "35_resample_complement.py",
}
JOBS = {
    "ap": ("attribute", {"method": "ap"}),
    "ig": ("attribute", {"method": "ig"}),
    "ig-gates": ("attribute", {}),
    "exact": ("attribute", {"method": "exact"}),
    "llc": ("llc", {}),
    "llc-head": ("llc", {"components": "L4H1", "n_probes": 16, "method": "ap"}),
    "llc-mask": ("llc", {"components": "L4H1", "n_probes": 16, "method": "mask"}),
    "llc-corpus": ("llc", {"components": "L4H1", "scale": "absolute"}),
    "llc-checkpoints": ("llc", {"components": "L4H1", "n_probes": 16, "method": "ap"}),
    "sensitivity": ("sensitivity", {}),
    "sensitivity-edges": ("sensitivity", {"nodes": "edges"}),
    "resample": ("resample", {}),
    "resample-1000": ("resample", {"n_subsets": 1000}),
    "resample-edges": ("resample", {"nodes": "edges"}),
    "resample-mask": ("resample", {"method": "mask", "n_subsets": 10}),
}


def subject(job, model, source, n):
    if job == "llc-corpus":
        return {"model": model, "data": corpus_file(25 * n)}
    if job == "llc-checkpoints":
        return {"model": checkpoints(model, n // 20), "tasks": located(source, 40)}
    return {"model": model, "tasks": located(source, n), "n_prompts": n}


def typed(key, value):
    return [flag(key), *map(str, value if isinstance(value, list) else [value])]


def measure(function, keywords, api):
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryFile("w+") as log:
        keywords = keywords | {"out": out}
        words = ["-c", f"import common; common.{function}(**{keywords!r})"]
        if function in SCRIPTS and not api:
            words = [SCRIPTS[function], *chain(*map(typed, keywords, keywords.values()))]
        process = subprocess.Popen([sys.executable, *words], cwd=ROOT, stdout=log, stderr=log)
        (_, status, usage), seconds = timed(os.wait4, process.pid, 0)
        log.seek(0)
        assert status == 0, log.read()[-2000:]
    return {"seconds": round(seconds), "peak_gb": usage.ru_maxrss * 1024 / 1e9}


def main():
    flags = parser(__doc__)
    flags.add_argument("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS))
    flags.add_argument("--api", action="store_true")
    arguments = flags.parse_args()
    for (source, n), model, job in product(arguments.inputs, arguments.models, arguments.jobs):
        function, keywords = JOBS[job]
        found = measure(function, subject(job, MODELS[model], source, n) | keywords, arguments.api)
        show([{"job": job, "model": model, "input": source, "n": n} | found])


if __name__ == "__main__":
    main()
