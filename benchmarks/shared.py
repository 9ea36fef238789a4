"""What the benchmarks share: inputs, a clock and a way to print."""

import csv
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from common.inputs import built_in, read_toml  # noqa: E402
from common.prompts import loading  # noqa: E402
from common.prompts.tokens import Encoder  # noqa: E402

MODELS = {"gpt2": "gpt2", "pythia": "EleutherAI/pythia-160m", "smol": "HuggingFaceTB/SmolLM2-135M"}


def task_of(model, name, n=40, seed=0, bos=True):
    encoder = Encoder(model.tokenizer, bos, model.engine.n_ctx, len(model.tokenizer))
    return loading.load(loading.find(str(name)), encoder, n, seed, needs=0)[0]


def write_long_prompts(path, count, tokens):
    """IOI after a list of random words, so that no two prompts share a prefix."""
    words, rng = read_toml(built_in("templates")["ioi"])["words"], np.random.default_rng(0)
    with Path(path).open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["clean", "corrupted", "correct", "incorrect"])
        for _ in range(count):
            lead = " ".join(
                rng.choice(words["things"] + words["places"], tokens - 17 + rng.integers(3))
            )
            a, b, *fresh = rng.choice(words["names"], 5, replace=False)
            story = lead + ". When {} and {} went to the park, {} gave a ball to"
            order = (a, b) if rng.integers(2) else (b, a)
            rows.writerow([story.format(*order, b), story.format(*fresh), a, b])
    return path


def timed(function, *arguments, repeats=1, **keywords):
    """The result, and the shortest of the times."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function(*arguments, **keywords)
        times.append(time.perf_counter() - start)
    return result, min(times)


def show(rows):
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.3g}".format), flush=True)
