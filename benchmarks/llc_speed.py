"""The absolute LLC beside devinterp, in one process.

    uv run python benchmarks/llc_speed.py [--models gpt2] [--inputs ioi:40] [--depths 0.5 1]

devinterp gets the same answer-only KL loss, with dropout off and no observables. Its time to a 5%
standard error is extrapolated: its measured cost of a step, times the steps that it needs. Those
follow from the spread and autocorrelation of its own update rule, which our engine runs far longer
than devinterp could in the time, plus a burn-in of 20 steps for a single chain. A step on
more than 1,000 tokens is timed on that many, and scaled up.
"""

import time
import warnings

import numpy as np
import pandas as pd
import torch
from arviz_stats.base import array_stats
from datasets import Dataset
from devinterp.optim import SGMCMC
from devinterp.slt.llc import llc
from devinterp.slt.sampler import sample_single_chain
from devinterp.slt.weight_restrictions import create_param_masks
from shared import MODELS, parser, show, task_of, timed
from transformers import AutoModelForCausalLM

from common.components import parse
from common.engine.linear import Linear
from common.engine.loading import Source, load
from common.process import tune_process
from common.slt.chains import Chains
from common.slt.estimate import Plan
from common.slt.folds import Folds
from common.slt.losses import RestrictedLoss
from common.slt.posterior import Posterior
from common.slt.restriction import blocks
from common.slt.sampling import Temperature, absolute_chains
from common.slt.texts import Prompts
from common.stats.chains import Draws, summarise

STEP, N_BETA, GAMMA, GOAL, BURN_IN = 1e-3, 30, 200, 0.05, 20
# GPT-2's heads, by depth. Other models get the head of that number at the same depth.
HEADS = {0: 1, 0.5: 5, 0.8: 9, 1: 10}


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

    def step_seconds(self, head, n_prompts):
        stamps, batch_size = [], min(n_prompts, 1000 // (int(self.last.max()) + 1))
        sample_single_chain(
            self.model,
            self.data,
            lambda model, batch: (self.loss(model, batch["input_ids"]), {}),
            create_param_masks(self.model, head.lower()),
            num_draws=3,
            sampling_method=SGMCMC.sgld,
            sampling_method_kwargs={"lr": STEP, "nbeta": N_BETA, "localization": GAMMA},
            step_callback=lambda *_: stamps.append(time.perf_counter()),
            batch_size=batch_size,
        )
        return np.diff(stamps).min() * n_prompts / batch_size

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
    folds = Folds(engine, Prompts(prompts), np.arange(len(prompts)) % n_folds)
    loss = RestrictedLoss(folds, blocks(engine, [parse(head)]), "kl")
    posterior, start = Posterior(loss, N_BETA, GAMMA, n_folds), torch.zeros(n_chains, loss.size)
    chains, stamps = Chains(posterior, start, "sgld", STEP, torch.Generator().manual_seed(0)), []
    for _ in range(BURN_IN + steps):
        chains.move(STEP)
        stamps.append(time.perf_counter())
    return chains.draws(0).losses[:, BURN_IN:], np.median(np.diff(stamps))


def error(trace):
    return trace.std(ddof=1) / array_stats.ess(trace, method="mean") ** 0.5


def steps_needed(trace):
    return BURN_IN + trace.size * (error(trace) / trace.mean() / GOAL) ** 2


def share_of_peak(engine, prompts, head, seconds):
    """The matrix products that one full-batch step needs, against the best rate of a lone one."""
    linear = Linear(torch.randn(3072, 768), None, engine.anatomy.unembed.fast)
    x = torch.randn(2048, 768).to(linear.fast)
    peak = x.numel() * 3072 / timed(linear.product, x, repeats=8)[1]
    rows, products = sum(pack.n_rows for pack in Prompts(prompts).packs(engine)), 0
    for index, layer in list(enumerate(engine.layers))[parse(head).layer :]:
        for name, part in layer.linears.items():
            cached = index == parse(head).layer and name in ("q", "k", "v")
            answers_only = layer is engine.layers[-1] and name not in ("k", "v")
            products += part.weight.numel() * (
                0 if cached else len(prompts) if answers_only else rows
            )
    return 2 * (products + engine.anatomy.unembed.weight.numel() * len(prompts)) / seconds / peak


def to_the_goal(engine, task, head, n_seeds):
    """The first seed's estimate, and the mean time over all. Neither side counts its set-up."""

    def run(seed, max_steps=1000):
        on, plan = (engine, task, task.discovery, (parse(head),)), Plan(GOAL, max_steps)
        return Draws.of(absolute_chains(*on, "kl", Temperature(N_BETA, GAMMA), plan, seed))

    run(0, max_steps=1)
    draws, seconds = zip(*(timed(run, seed) for seed in range(n_seeds)))
    found = [summarise(each, GAMMA, "corrected", GOAL) for each in draws]
    return next((f for f in found if f.status != "ok"), found[0]), np.mean(seconds)


def compare(engine, wide, peer, task, head, arguments):
    prompts, steps = task.prompts[: task.n], arguments.steps
    found, seconds = to_the_goal(engine, task, head, arguments.seeds)
    mixed = found.status == "ok"  # if not, there is no estimate to reach, and only steps compare
    full, our_step = plain_trace(engine, prompts, head, 1, 1, steps if mixed else 8)
    step = peer.step_seconds(head, task.n)
    their_seconds = step * steps_needed(full) if mixed else np.nan
    # Without bf16 the chains take as many steps, so only a step is timed again.
    slower = plain_trace(wide, prompts, head, 1, 1, 3 - BURN_IN)[1] / our_step
    row = {
        "head": head,
        "llc": found.llc,
        "se": found.llc_se,
        "status": found.status,
        "seconds": seconds,
        "their_llc": full.mean(),
        "their_se": error(full),
        "their_seconds": their_seconds,
        "sooner_x": their_seconds / seconds,
        "sooner_float32_x": their_seconds / seconds / slower,
        "step_x": step / our_step,
        "step_float32_x": step / our_step / slower,
        "peak": share_of_peak(engine, prompts, head, our_step),
    }
    if arguments.minibatches and mixed:
        mini = plain_trace(engine, prompts, head, 5, 5, steps // 4)[0]
        row["minibatch_x"] = peer.step_seconds(head, task.n // 5) * steps_needed(mini) / seconds
    return row


def head_at(depth, shape):
    layer = int(depth * (shape.n_layers - 1) + 0.49)
    return f"L{layer}H{HEADS[depth] % shape.n_heads}"


def parity(name, engine, prompts, head, steps):
    traces = {
        "devinterp llc()": Devinterp(name, prompts).trace(head, steps),
        "ours, --sampler sgld": plain_trace(engine, prompts, head, 1, 2, steps)[0],
    }
    show({"parity": key, "llc": trace.mean(), "se": error(trace)} for key, trace in traces.items())


def main():
    tune_process()  # as the scripts do; peers in this process gain from it too
    flags = parser(__doc__)
    flags.add_argument("--depths", nargs="+", type=float, choices=list(HEADS), default=list(HEADS))
    flags.add_argument("--steps", type=int, default=240, help="to measure the autocorrelation")
    flags.add_argument("--seeds", type=int, default=3)
    flags.add_argument("--minibatches", action="store_true", help="also against a fifth of a batch")
    flags.add_argument("--parity-steps", type=int, default=400, help="for GPT-2 on 8 IOI prompts")
    arguments = flags.parse_args()
    warnings.simplefilter("ignore")
    for name in map(MODELS.get, arguments.models):
        with load(Source(name), "cpu") as model, load(Source(name, float32=True), "cpu") as wide:
            heads = [head_at(depth, model.engine.shape) for depth in arguments.depths]
            for source, n in arguments.inputs:
                task = task_of(model, source, n)
                peer = Devinterp(name, task.prompts[:n])
                rows = [compare(model.engine, wide.engine, peer, task, h, arguments) for h in heads]
                ratios = pd.DataFrame(rows).filter(regex="_x$")
                print(f"{name}, {n} prompts of {source}")
                show([*rows, {"head": "geometric mean", **np.exp(np.log(ratios).mean())}])
            if name == "gpt2" and arguments.parity_steps:
                few = task_of(model, "ioi").prompts[:8]
                parity(name, model.engine, few, heads[-1], arguments.parity_steps)


if __name__ == "__main__":
    main()
