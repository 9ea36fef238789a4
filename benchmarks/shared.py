"""What the benchmarks share: inputs, a clock and a way to print."""

import argparse
import csv
import json
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pandas as pd

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from common.inputs import pool  # noqa: E402
from common.inputs.files import built_in, read_toml  # noqa: E402
from common.inputs.tokens import Encoder, first_token  # noqa: E402

MODELS = {"gpt2": "gpt2", "pythia": "EleutherAI/pythia-160m", "smol": "HuggingFaceTB/SmolLM2-135M"}
USUAL_MODELS = list(MODELS)
MODELS |= {"distil": "distilgpt2", "instruct": "HuggingFaceTB/SmolLM2-135M-Instruct"}
INPUTS = [f"{source}:{n}" for n in (40, 400) for source in ("ioi", "sva", "long")]
LONG_TOKENS = 100
TEXT = " ".join(" ".join(topics.values()).split())  # Python's own reference
# Only the tokens from the first corrupted one on can change, so `early` is the harder of the two.
_STORIES = {
    "long": "{words}. When {} and {} went to the park, {} gave a ball to",
    "early": "When {} and {} went to the park with {words}, {} gave a ball to",
    "answers": "When {} and {} went to the park, {} gave a ball to",  # full names, of three tokens
    "chat": "When {} and {} went to the park, {} gave a ball to",  # as the assistant's begun reply
}
_SCRATCH = tempfile.TemporaryDirectory()


def parser(description):
    """With the flags that choose models and inputs."""
    found = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    found.add_argument("--models", nargs="+", choices=list(MODELS), default=USUAL_MODELS)
    found.add_argument(
        "--inputs",
        nargs="+",
        type=source_and_count,
        default=list(map(source_and_count, INPUTS)),
        help=f"a task, {', '.join(_STORIES)}, with its n (default: {' '.join(INPUTS)})",
    )
    return found


def source_and_count(text):
    source, count = text.split(":")
    return source, int(count)


def located(source, n):
    """A task's name, or the path of a file of such prompts."""
    if source not in _STORIES:
        return source
    words, rng = read_toml(built_in("templates")["ioi"])["words"], np.random.default_rng(0)
    nouns, path = words["things"] + words["places"], Path(_SCRATCH.name) / f"{source}.csv"
    with path.open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["clean", "corrupted", "correct", "incorrect"])
        for _ in range(10 * n):  # some names are several tokens to some models
            filler = " ".join(rng.choice(nouns, LONG_TOKENS - rng.integers(15, 18)))
            a, b, *fresh = rng.choice(words["names"], 5, replace=False)
            if source == "answers":
                a, b, *fresh = (f"{name} Smith Jones" for name in (a, b, *fresh))
            order = (a, b, b) if rng.integers(2) else (b, a, b)
            texts = (_STORIES[source].format(*who, words=filler) for who in (order, fresh))
            rows.writerow([*(map(_as_chat, texts) if source == "chat" else texts), a, b])
    return str(path)


def _as_chat(text):
    turns = ("user", "Tell me a story."), ("assistant", text)
    return json.dumps([{"role": role, "content": content} for role, content in turns])


def corpus_file(n):
    """n documents of about 128 tokens."""
    path = Path(_SCRATCH.name) / "corpus.txt"
    starts = np.random.default_rng(0).integers(len(TEXT) - 700, size=n)
    path.write_text("\n".join(TEXT[start : start + 700] for start in starts))
    return str(path)


def checkpoints(name, count):
    """Folders of this model with ever less noise on its weights, the last with none."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folders = [Path(_SCRATCH.name) / f"step{step}" for step in range(count)]
    for left, folder in enumerate(reversed(folders)):
        model = AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
        for weight in model.parameters():
            weight += 0.01 * left * weight.std() * torch.randn_like(weight)
        model.save_pretrained(folder)
        AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return list(map(str, folders))


def task_of(model, source, n=40, seed=0, bos=True):
    first = first_token(model.tokenizer, model.engine.anatomy.config) if bos else None
    encoder = Encoder(model.tokenizer, first, model.engine.n_ctx, len(model.tokenizer))
    return pool.load(pool.find(located(source, n)), encoder, n, seed, needs=0)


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
