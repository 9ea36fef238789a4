"""The LLC on a corpus beside devinterp and canonical-interp: the time to an equal error.

    uv pip install --target ../peer --no-deps --python-version 3.12 canonical-interp
    PYTHONPATH=../peer uv run python benchmarks/corpus_speed.py [--parity]

The corpus is Python's own reference (`pydoc_data`). The cases are heads of GPT-2 on documents of
128 tokens, and the whole of a small model of bytes, which is trained here first.

Our time is measured, to a standard error of 5% or to --max-steps. The peers' is extrapolated:
steps are timed at two batch sizes, which gives a fixed cost and a cost for each document, and one
chain takes a burn-in of 20 steps and then as many as reach our standard error. That count takes
their draws as independent, so it errs in their favour. It takes a document's variance from our
draws, which under `kl` read a quarter of its positions. With `nll` they do not hold a minibatch
against its own baseline, so the spread of the documents' losses adds to their noise, as it does in
any corpus too large to cycle through. With `kl` they run the trained model too. Their biases are
not charged to them: plain SGLD's, of 5% or more at this step, and that of rounding in bf16.
"""

import argparse
import json
import tempfile
import warnings
from functools import partial
from pathlib import Path

import corpus_peers as peers
import numpy as np
import torch
from corpus_peers import BURN_IN, GAMMA, N_BETA, STEP
from shared import TEXT, show, timed
from transformers import AutoModelForCausalLM, GPT2Config

from common.components import parse_weights
from common.engine.linear import has_fast_bf16
from common.engine.loading import Source, load
from common.inputs import corpus
from common.inputs.tokens import Encoder
from common.slt.estimate import Plan
from common.slt.sampling import Temperature, absolute_chains
from common.stats.chains import Draws, summarise

GOAL, BATCH_SIZES = 0.05, (32, 4)  # as published, and one that suits the peers better
NO_DROPOUT = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0)


def cut(tokens, bos, length):
    body = torch.tensor(tokens[: len(tokens) // (length - 1) * (length - 1)]).view(-1, length - 1)
    return torch.nn.functional.pad(body, (1, 0), value=bos)


def corpus_of(ids, model, folder, batch_size=None):
    path, context = folder / "corpus.jsonl", ids.shape[1]
    path.write_text("\n".join(json.dumps({"input_ids": row}) for row in ids.tolist()))
    engine = model.engine
    encoder = Encoder(model.tokenizer, None, engine.n_ctx, engine.n_vocab)
    return corpus.load(corpus.find(str(path), None, context, 0), encoder, context, batch_size)


def train_small(ids, folder):
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_embd": 32, "n_head": 2, "n_positions": 32, "vocab_size": 128}
    config = GPT2Config(**sizes, **NO_DROPOUT, bos_token_id=0, eos_token_id=0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for batch in ids[torch.randint(len(ids), (400, 16))]:
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    return model.eval()


def ours(engine, data, name, kind, plan):
    temperature = Temperature(N_BETA, GAMMA)
    raw = absolute_chains(engine, data, [], (parse_weights(name),), kind, temperature, plan, 0)
    draws = Draws.of(raw)
    return summarise(draws, GAMMA, plan.sampler, plan.rel_error), draws


def race(engine, plain, data, ids, name, kind, arguments):
    plan = Plan(GOAL, arguments.max_steps if name != "model" else 1000)
    (found, draws), seconds = timed(ours, engine, data, name, kind, plan)
    variance = (
        draws.losses[:, draws.first :].var() * data.n / (data.fold_of.max() + 1)
    )  # a document's
    if kind == "nll":
        with torch.no_grad():
            some = ids[:: len(ids) // 24, None]
            variance += np.var(
                [N_BETA * plain(row, labels=row).loss.item() for row in some], ddof=1
            )
    row = {"component": name, "loss": kind, "llc": found.llc, "se": found.llc_se}
    row |= {"status": found.status, "seconds": seconds}
    sizes = (4, 32) if name == "model" else (1, 3)
    for peer, step in steppers(arguments).items():
        few, more = (step(plain, name, kind, ids[:size]) for size in sizes)
        each = max(more - few, 0) / (sizes[1] - sizes[0])
        theirs = {
            size: (few + each * (size - sizes[0])) * (BURN_IN + variance / size / found.llc_se**2)
            for size in BATCH_SIZES
        }
        yield row | {"peer": peer} | {f"sooner_x_batch_{b}": t / seconds for b, t in theirs.items()}


def steppers(arguments):
    found = {"devinterp": peers.devinterp_step}
    if peers.HAS_CANONICAL:
        found["canonical-interp"] = partial(peers.canonical_step, compiled=arguments.compile)
        if has_fast_bf16(torch.device("cpu")):
            found["canonical-interp, bf16"] = partial(
                found["canonical-interp"], dtype=torch.bfloat16
            )
    return found


def parity(model, plain, ids, folder, name, kind, epochs):
    """Whole passes over the documents, in which devinterp's baselines cancel."""
    passes = peers.devinterp_trace(plain, name, kind, ids, 8, epochs).reshape(epochs, -1).mean(1)
    plan = Plan(0.008, 1000, "sgld", STEP, "trained")
    found = ours(model.engine, corpus_of(ids, model, folder, 8), name, kind, plan)[0]
    row = {"component": name, "loss": kind, "ours": found.llc, "se": found.llc_se}
    return row | {"devinterp": passes.mean(), "its_se": passes.std(ddof=1) / epochs**0.5}


def main(folder):
    flags = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    flags.add_argument("--heads", nargs="*", default=["L5H5", "L9H9"], help="of GPT-2")
    flags.add_argument("--losses", nargs="+", choices=["kl", "nll"], default=["kl", "nll"])
    flags.add_argument("--max-steps", type=int, default=24, help="for a head")
    flags.add_argument("--compile", action="store_true", help="canonical-interp, untimed")
    flags.add_argument("--no-small", action="store_true", help="only GPT-2")
    flags.add_argument("--parity", action="store_true", help="compare values, in place of times")
    arguments = flags.parse_args()
    warnings.simplefilter("ignore")
    if not arguments.no_small:
        ids = cut(list(TEXT.encode("ascii", "ignore")), 0, 32)
        plain = train_small(ids, folder / "small")
        with load(Source(str(folder / "small")), "cpu") as model:
            if arguments.parity:
                cases = [(name, kind) for name in ("L1H0", "model") for kind in arguments.losses]
                return show(parity(model, plain, ids[::50][:240], folder, *c, 50) for c in cases)
            compare(model, plain, ids, folder, ["model"], arguments)
    if arguments.heads:
        plain = AutoModelForCausalLM.from_pretrained(
            "gpt2", attn_implementation="eager", **NO_DROPOUT
        )
        with load(Source("gpt2"), "cpu") as model:
            ids = cut(
                model.tokenizer.encode(TEXT, add_special_tokens=False, verbose=False), 50256, 128
            )
            compare(model, plain, ids, folder, arguments.heads, arguments)


def compare(model, plain, ids, folder, names, arguments):
    data, cases = corpus_of(ids, model, folder), [(n, k) for n in names for k in arguments.losses]
    print(f"{plain.num_parameters():,} weights, {data.n} documents of {data.context} tokens")
    show(row for case in cases for row in race(model.engine, plain, data, ids, *case, arguments))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
