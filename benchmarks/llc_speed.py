"""The LLC beside devinterp, in one process.

    uv run python benchmarks/llc_speed.py [--quick]

devinterp gets the same answer-only KL loss, with dropout off and no observables. Its time to a 5%
standard error is extrapolated: its measured cost of a step, times the steps that it needs. Those
follow from the spread and autocorrelation of its own update rule, which our engine runs far longer
than devinterp could in the time, plus a burn-in of 20 steps for a single chain.
"""

import argparse
import time
import warnings

import numpy as np
import torch
from arviz_stats.base import array_stats
from datasets import Dataset
from devinterp.optim import SGMCMC
from devinterp.slt.llc import llc
from devinterp.slt.sampler import sample_single_chain
from devinterp.slt.weight_restrictions import create_param_masks
from shared import MODELS, show, task_of, timed
from transformers import AutoModelForCausalLM

from common.components import parse
from common.engine.linear import Linear
from common.engine.loading import Source, load
from common.slt.estimate import Plan
from common.slt.llc import draw_chains
from common.slt.losses import Folds, RestrictedLoss
from common.slt.restriction import blocks, n_params
from common.slt.sgld import Chains
from common.stats.chains import Draws, summarise

STEP, N_BETA, GAMMA, GOAL, BURN_IN = 1e-3, 30, 200, 0.05, 20


class Devinterp:
    def __init__(self, name, prompts):
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        for module in self.model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0
        width = max(len(p.clean) for p in prompts)
        # The last column is no token: it tells the loss which prompt a row is.
        ids = torch.tensor(
            [[*p.clean, *[0] * (width - len(p.clean)), i] for i, p in enumerate(prompts)]
        )
        self.last = torch.tensor([len(p.clean) - 1 for p in prompts])
        self.data = Dataset.from_dict({"input_ids": ids}).with_format("torch")
        with torch.no_grad():
            self.log_p = self.log_probs(self.model, ids)

    def log_probs(self, model, ids):
        last = self.last[ids[:, -1]]
        hidden = model.base_model(ids[:, : last.max() + 1], use_cache=False).last_hidden_state
        return model.get_output_embeddings()(hidden[torch.arange(len(ids)), last]).log_softmax(-1)

    def loss(self, model, ids):
        log_p = self.log_p[ids[:, -1]]
        kl = (log_p.exp() * (log_p - self.log_probs(model, ids))).sum(-1, keepdim=True)
        return kl.expand(-1, ids.shape[1] - 1)

    def step_seconds(self, head, batch_size):
        stamps = []
        sample_single_chain(
            self.model,
            self.data,
            lambda model, batch: (self.loss(model, batch["input_ids"]), {}),
            create_param_masks(self.model, head.lower()),
            num_draws=4,
            sampling_method=SGMCMC.sgld,
            sampling_method_kwargs={"lr": STEP, "nbeta": N_BETA, "localization": GAMMA},
            step_callback=lambda *_: stamps.append(time.perf_counter()),
            batch_size=batch_size,
        )
        return np.diff(stamps).min()

    def trace(self, head, steps):
        masks = create_param_masks(self.model, head.lower())
        settings = {
            "lr": STEP,
            "n_beta": N_BETA,
            "localization": GAMMA,
            "batch_size": len(self.data),
        }
        counts = {
            "num_chains": 1,
            "num_draws": 1,
            "num_steps_bw_draws": steps,
            "num_init_loss_batches": 1,
        }
        found = llc(
            self.model,
            self.data,
            {},
            param_masks=masks,
            loss_fn=self.loss,
            device="cpu",
            **settings,
            **counts,
        )
        return N_BETA * found["loss_trace"].values[:, BURN_IN:]


def plain_trace(engine, prompts, head, n_folds, n_chains, steps):
    """devinterp's update rule at the published settings, on our engine, and a step's seconds."""
    restriction = blocks(engine, [parse(head)])
    loss = RestrictedLoss(
        Folds(engine, prompts, n_folds), restriction, "kl", np.random.default_rng(0)
    )
    start, generator = (
        torch.zeros(n_chains, n_params(restriction)),
        torch.Generator().manual_seed(0),
    )
    chains, losses, stamps = Chains(loss, start, N_BETA, GAMMA, generator, "sgld"), [], []
    for _ in range(BURN_IN + steps):
        losses.append(chains.observe()[0])
        chains.move(STEP)
        stamps.append(time.perf_counter())
    return np.transpose(losses)[:, BURN_IN:], np.median(np.diff(stamps))


def error(trace):
    return trace.std(ddof=1) / array_stats.ess(trace, method="mean") ** 0.5


def steps_needed(trace):
    return BURN_IN + trace.size * (error(trace) / trace.mean() / GOAL) ** 2


def share_of_peak(engine, prompts, head, seconds):
    """The matrix products that one full-batch step needs, against the best rate of a lone one."""
    linear = Linear(torch.randn(3072, 768), None, engine.anatomy.unembed.fast)
    x = torch.randn(2048, 768).to(linear.fast)
    peak = x.numel() * 3072 / timed(linear.product, x, repeats=8)[1]
    rows, products = sum(pack.n_rows for pack in Folds(engine, prompts, 1).packs), 0
    for index, layer in list(enumerate(engine.layers))[parse(head).layer :]:
        for name, part in layer.linears.items():
            cached = index == parse(head).layer and name in ("q", "k", "v")
            answers_only = layer is engine.layers[-1] and name not in ("k", "v")
            products += part.weight.numel() * (
                0 if cached else len(prompts) if answers_only else rows
            )
    return 2 * (products + engine.anatomy.unembed.weight.numel() * len(prompts)) / seconds / peak


def to_the_goal(engine, task, head):
    """The first seed's estimate, and the mean time over three. Neither side counts its set-up."""

    def run(seed, max_steps=1000):
        plan = Plan(N_BETA, GAMMA, GOAL, max_steps)
        return Draws.of(draw_chains(engine, task, task.discovery, [parse(head)], "kl", plan, seed))

    run(0, max_steps=1)
    draws, seconds = zip(*(timed(run, seed) for seed in range(3)))
    found = [summarise(each, GAMMA, "corrected", GOAL) for each in draws]
    return next((f for f in found if f.status != "ok"), found[0]), np.mean(seconds)


def compare(engines, peer, task, head, steps):
    prompts, engine = task.prompts[: task.n], engines[0]
    full, our_step = plain_trace(engine, prompts, head, 1, 1, steps)
    mini, _ = plain_trace(engine, prompts, head, 5, 5, steps // 4)
    step, mini_step = (peer.step_seconds(head, size) for size in (task.n, task.n // 5))
    (found, seconds), their_seconds = to_the_goal(engine, task, head), step * steps_needed(full)
    row = {
        "head": head,
        "llc": found.llc,
        "se": found.llc_se,
        "status": found.status,
        "seconds": seconds,
    }
    row |= {"their_llc": full.mean(), "their_se": error(full), "their_seconds": their_seconds}
    row |= {
        "sooner_x": their_seconds / seconds,
        "minibatch_x": mini_step * steps_needed(mini) / seconds,
    }
    row |= {
        "step_s": our_step,
        "step_x": step / our_step,
        "peak": share_of_peak(engine, prompts, head, our_step),
    }
    # Without bf16 the chains take as many steps, so only a step is timed again.
    slower = plain_trace(engines[1], prompts, head, 1, 1, 3 - BURN_IN)[1] / our_step
    return row | {
        "sooner_float32_x": row["sooner_x"] / slower,
        "step_float32_x": row["step_x"] / slower,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="the last layer alone, and no parity")
    parser.add_argument("--model", choices=list(MODELS), default="gpt2")
    parser.add_argument("--task", default="ioi")
    parser.add_argument("--heads", nargs="+", default=["L0H1", "L5H5", "L9H9", "L11H10"])
    parser.add_argument("--steps", type=int, default=300, help="to measure the autocorrelation")
    parser.add_argument("--parity-steps", type=int, default=400)
    arguments = parser.parse_args()
    name, heads = (
        MODELS[arguments.model],
        arguments.heads[-1:] if arguments.quick else arguments.heads,
    )
    warnings.simplefilter("ignore")
    with load(Source(name), "cpu") as model, load(Source(name, float32=True), "cpu") as exact:
        task = task_of(model, arguments.task)
        peer = Devinterp(name, task.prompts[: task.n])
        rows = [
            compare((model.engine, exact.engine), peer, task, head, arguments.steps)
            for head in heads
        ]
        ratios = [key for key in rows[0] if key.endswith("_x")]
        show(
            [
                *rows,
                {"head": "geometric mean"}
                | {k: np.exp(np.log([r[k] for r in rows]).mean()) for k in ratios},
            ]
        )
        if arguments.parity_steps and not arguments.quick:
            few, steps = task.prompts[:8], arguments.parity_steps
            traces = {
                "devinterp llc()": Devinterp(name, few).trace(heads[-1], steps),
                "ours, --sampler sgld": plain_trace(model.engine, few, heads[-1], 1, 2, steps)[0],
            }
            show(
                {"parity on 8 prompts": key, "llc": t.mean(), "se": error(t)}
                for key, t in traces.items()
            )


if __name__ == "__main__":
    main()
