"""SGLD on some components of a model, on either scale, and on a task or a corpus."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np
import torch
from jaxtyping import Int

from ..engine import whole
from ..engine.memory import require_room_for_chains
from ..engine.model import Engine
from ..inputs.corpus import Corpus
from ..inputs.task import Task
from ..stats.chains import Draws
from . import work as working
from .coordinates import SIGMA
from .directions import Components, stiff_directions
from .estimate import Plan, sample
from .folds import Folds, FreshFolds
from .losses import Loss, ParameterLoss, RestrictedLoss
from .posterior import Posterior
from .quadratic import Quadratic
from .restriction import blocks, n_params
from .sgld import generator
from .texts import Data, Prompts, texts_of

Arrays = dict[str, np.ndarray]

N_CHAINS = 8
N_GUIDED_CHAINS = 16  # a quadratic model takes out most of the noise of smaller minibatches
N_CORPUS_CHAINS = 4  # few, for large minibatches: on the relative scale their noise sets the step
_LARGE = 1_000_000  # weights, past which the sampler's own arithmetic outweighs the model's
_MOST_GROUPS = 48
_MANY_MINIBATCHES, _MOST_STRIDE = 64, 4
_LEAST_READ = 30  # positions of a corpus's minibatch
_SHIFT = 20  # prompts that a step reads, at least. With fewer, one prompt can fling its chain afar


@dataclass(frozen=True)
class Temperature:
    n_beta: float
    gamma: float

    @classmethod
    def relative(cls, resolution: float, work: float) -> "Temperature":
        return cls(resolution / (SIGMA**2 * work), round(1 / SIGMA**2))


def absolute_chains(
    engine: Engine,
    task: Data,
    prompts: Sequence[int],
    components: Components,
    loss: str,
    temperature: Temperature,
    plan: Plan,
    seed: int,
) -> Arrays:
    """The fields of `Draws`, with `n_params`, and `by_prompt[step, prompt]` or `by_document`.

    On a corpus, minibatches come from all documents, whatever `prompts` are.
    """
    found: Loss
    if components[0].in_layer:
        restriction = blocks(engine, components)
        n_chains, fold_of = _chains_and_folds(task, len(prompts), n_params(restriction), plan)
        if isinstance(task, Corpus):
            folds: Folds | FreshFolds = _corpus_folds(engine, task, loss, plan)
        else:
            folds = _task_folds(engine, _prompts(task, prompts), fold_of)
        found = RestrictedLoss(folds, restriction, loss)
    else:
        choose = whole.all_parameters if components[0].kind == "model" else whole.token_embedding
        parameters = choose(engine)
        size = sum(x.numel() for x in parameters.values())
        n_chains, fold_of = _chains_and_folds(task, len(prompts), size, plan)
        source = task if isinstance(task, Corpus) else _prompts(task, prompts)
        found = ParameterLoss(FreshFolds(engine, source, fold_of, apart=True), parameters, loss)
    noise = generator(engine.device, seed, *components)
    return _run(task, found, temperature, None, n_chains, plan, noise)


def _chains_and_folds(
    data: Data, n_prompts: int, n_weights: int, plan: Plan
) -> tuple[int, Int[np.ndarray, "text"]]:
    corrected = plan.sampler == "corrected"
    n_chains = N_CHAINS if corrected and n_weights < _LARGE else 4
    if isinstance(data, Corpus):
        return n_chains, data.fold_of
    n_chains = n_chains if n_prompts >= N_CHAINS else 4
    # As published, devinterp's samplers have every chain on the full batch.
    return n_chains, np.arange(n_prompts) % (n_chains if corrected and n_prompts >= 4 else 1)


def relative_chains(
    engine: Engine,
    task: Data,
    prompts: Sequence[int],
    components: Components,
    families: Sequence[int],
    work: Sequence[float] | None,
    resolution: float,
    plan: Plan,
    seed: int,
    next_in_line: Sequence[Components] = (),
) -> Arrays:
    """As `absolute_chains`, with `work`, which is all that an idle component has. On a task, in
    place of `by_prompt`: without each group of prompts, the model's LLC (`left_out`) and the share
    of the work that is left (`work_left`).

    `families` and `work` are by prompt, and the work is measured unless it is given.
    `next_in_line` changes no result, and only saves time.
    """
    if work is None:
        work = working.work(engine, task, prompts, [components])["work"][:, 0].tolist()
    if (mean := float(np.mean(work))) < working.IDLE:
        return {"work": np.array(work)}
    temperature, noise = (
        Temperature.relative(resolution, mean),
        generator(engine.device, seed, *components),
    )
    group_of = np.unique(families, return_inverse=True)[1] % _MOST_GROUPS
    wanted = [components, *next_in_line]
    found = stiff_directions(engine, texts_of(task, prompts), group_of, wanted, seed)
    rows = found.rows * (temperature.n_beta / temperature.gamma) ** 0.5
    if isinstance(task, Corpus):
        loss = RestrictedLoss(FreshFolds(engine, task, task.fold_of), found.restriction, "kl")
        draws = _run(task, loss, temperature, Quadratic(rows), N_CORPUS_CHAINS, plan, noise)
        return draws | {"work": np.array(work)}
    n_shifts, n_folds = _shifts_and_folds(len(set(families)))
    group_of_row = torch.arange(len(rows), device=rows.device) * (group_of.max() + 1) // len(rows)
    model = Quadratic(rows, group_of_row % n_folds)
    folds = _task_folds(engine, _prompts(task, prompts), group_of % n_folds, n_shifts)
    loss = RestrictedLoss(folds, found.restriction, "kl")
    draws = _run(task, loss, temperature, model, max(n_folds // n_shifts, N_CHAINS), plan, noise)
    # K is the prompts' summed curvature over their summed work, and a group takes away both.
    left = np.maximum(1 - np.bincount(group_of, work) / np.sum(work), 1e-9)
    left_out = [model.without(group_of_row == group, 1 / x) for group, x in enumerate(left)]
    return draws | {"work": np.array(work), "left_out": np.array(left_out), "work_left": left}


def _shifts_and_folds(n_families: int) -> tuple[int, int]:
    n_shifts = int(np.clip(n_families // _SHIFT, 1, _MOST_GROUPS // N_GUIDED_CHAINS))
    each = next(count for count in (N_GUIDED_CHAINS, 8, 4, 2, 1) if count <= n_families)
    return n_shifts, n_shifts * each


def _run(
    data: Data,
    loss: Loss,
    temperature: Temperature,
    model: Quadratic | None,
    n_chains: int,
    plan: Plan,
    noise: torch.Generator,
) -> Arrays:
    require_room_for_chains(n_chains, loss.size, loss.engine.device)
    n_beta, gamma, folds = temperature.n_beta, temperature.gamma, loss.folds
    posterior = Posterior(loss, n_beta, gamma, folds.n_folds, model, folds.n_shifts)
    draws = sample(posterior, (n_chains, loss.size), plan, noise)
    fields = asdict(draws) | {"n_params": loss.size}
    if not (model and model.is_of_all_folds):
        fields |= _by_text(data, loss, draws, n_beta)
    return {name: np.asarray(value) for name, value in fields.items()}


def _by_text(data: Data, loss: Loss, draws: Draws, n_beta: float) -> Arrays:
    steps = [loss.by_text(call - 1) for call in draws.passes]
    if isinstance(data, Corpus):
        indices, means = _means(np.concatenate(steps[min(draws.first, len(steps) - 1) :]))
        return {"documents": indices, "by_document": n_beta * means}
    return {"by_prompt": n_beta * np.array([_means(step)[1] for step in steps])}


def _means(seen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The texts among rows of `Loss.by_text`, and each one's mean loss."""
    indices, place = np.unique(seen[:, 0].astype(np.int32), return_inverse=True)
    return indices, (np.bincount(place, seen[:, 1]) / np.bincount(place)).astype(np.float32)


def _prompts(task: Task, chosen: Sequence[int]) -> Prompts:
    return Prompts([task.prompts[i] for i in chosen])


def _corpus_folds(engine: Engine, corpus: Corpus, loss: str, plan: Plan) -> FreshFolds:
    """A document's KL is about as well known from a quarter of its positions as from all.

    That is not so for `nll`. And a small corpus stays whole, so that the exact kernel fits. On the
    relative scale, where the gradient's noise sets the step, every position is read.
    """
    count = int(corpus.fold_of.max()) + 1
    thins = loss == "kl" and plan.sampler == "corrected" and count >= _MANY_MINIBATCHES
    stride = np.clip(corpus.positions.sum() // count // _LEAST_READ, 1, _MOST_STRIDE)
    return FreshFolds(engine, corpus, corpus.fold_of, stride=int(stride) if thins else 1)


def _task_folds(
    engine: Engine, prompts: Prompts, fold_of: Int[np.ndarray, "prompt"], n_shifts: int = 1
) -> Folds:
    """Components are sampled one after another on the same prompts: keep their clean runs."""
    key = prompts.key, tuple(fold_of), n_shifts, engine.max_rows
    if key not in engine.cache.get("folds", {}):
        engine.cache["folds"] = {key: Folds(engine, prompts, fold_of, n_shifts)}
    return engine.cache["folds"][key]
