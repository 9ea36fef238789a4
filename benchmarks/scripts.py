"""Whole commands, as users run them: wall time from a cold start, and peak memory.

    uv run python benchmarks/scripts.py [GROUP ...]

Each command has an empty results folder, apart from the repeat of a finished run.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from shared import MODELS, ROOT, show, timed, write_long_prompts

LLC, SENSITIVITY, RESAMPLE = (
    "10_llc.py",
    "29_hyperparam_sensitivity.py",
    "35_resample_complement.py",
)
API = '-c \'import common; common.attribute(tasks="ioi", method="{}")\''
GROUPS = {
    "default": [LLC, SENSITIVITY, RESAMPLE],
    "all": [f"{LLC} --tasks ioi --components all"],
    "edges": [f"{RESAMPLE} --tasks ioi --nodes edges"],
    "masks": [f"{RESAMPLE} --tasks sva --method mask --n-subsets 10"],
    "api": [API.format(method) for method in ("ap", "ig", "exact")],
    "models": [
        f"{script} --tasks sva --model {MODELS[model]}"
        for model in ("pythia", "smol")
        for script in (LLC, SENSITIVITY, RESAMPLE)
    ],
    "scale": [
        f"{RESAMPLE} --tasks sva",
        f"{RESAMPLE} --tasks sva --n-subsets 1000",
        f"{RESAMPLE} --tasks sva --n-prompts 400",
    ],
    "long": [
        f"{LLC} --components L9H9 --n-probes 16 --method ap --n-prompts 8 --tasks {task}"
        for task in ("ioi", "LONG")
    ],
}


def measure(command, folder):
    words = [
        str(folder.parent / "long.csv") if word == "LONG" else word for word in shlex.split(command)
    ]
    with (folder.parent / "log").open("w+") as log:
        process = subprocess.Popen(
            [sys.executable, *words, "--out", folder], cwd=ROOT, stdout=log, stderr=log
        )
        (_, status, usage), seconds = timed(os.wait4, process.pid, 0)
    assert status == 0, (folder.parent / "log").read_text()[-2000:]
    return {"command": command, "seconds": round(seconds), "peak_gb": usage.ru_maxrss * 1024 / 1e9}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"of {', '.join(GROUPS)} (default: each)")
    parser.add_argument("--keep", type=Path, help="an empty folder in which to leave the results")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = arguments.keep or Path(scratch)
        write_long_prompts(root / "long.csv", 200, 200)
        for group in arguments.groups or GROUPS:
            for index, command in enumerate(GROUPS[group]):
                row = measure(command, root / f"{group}{index}")
                if group == "default":
                    row["repeat_seconds"] = measure(command, root / f"{group}{index}")["seconds"]
                show([row])


if __name__ == "__main__":
    main()
