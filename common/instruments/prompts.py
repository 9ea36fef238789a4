"""A task's prompts, and those that a supplied circuit was found on, as this model reads them."""

from functools import partial

import numpy as np
import torch

from ..engine.model import Engine
from ..errors import AuditError
from ..inputs import pool
from ..inputs.pool import TaskFile
from ..inputs.task import Task, Tokens
from ..inputs.tokens import Encoder, first_token
from ..options import Options
from ..patching import scoring
from ..work.runner import Runner
from ..work.units import Unit
from .patcher import Patcher

_PLAUSIBLE_RANK = 20


def load_prompts(
    file: TaskFile, discovery: TaskFile | None, runner: Runner, options: Options
) -> tuple[Patcher, Patcher | None]:
    """The task under its corruption, and the `discovery` prompts under the corresponding one."""
    engine, nodes = runner.engine, options.nodes or "heads"
    tokenizer, expects = runner.model.tokenizer, partial(_expects, runner)
    bos = None if options.no_bos else first_token(tokenizer, engine.anatomy.config)
    encoder = Encoder(tokenizer, bos, engine.n_ctx, engine.n_vocab)
    seen = pool.load_all(discovery, encoder, options.seed, expects) if discovery else None
    barred = seen.prompts if seen else ()
    task = pool.load(
        file,
        encoder,
        options.n_prompts,
        options.seed,
        options.needs,
        barred,
        expects,
        options.pool,
        options.every_row,
    )
    patcher = Patcher(runner, task, nodes, _corruption(task, options.corruption))
    found_on = None
    if seen:
        found_on = Patcher(runner, seen, nodes, _corresponding(seen, patcher.corruption))
        _check_token_ids(found_on)
    _check_token_ids(patcher)
    return patcher, found_on


def _expects(runner: Runner, steps: list[tuple[Tokens, int]]) -> np.ndarray:
    unit = Unit("the spelling of answers", next_token_log_probs, {"steps": steps})
    return runner.map(unit.name, [unit])[0]["log_probs"]


@torch.no_grad()
def next_token_log_probs(engine: Engine, steps: list[tuple[Tokens, int]]) -> dict[str, np.ndarray]:
    """`log_probs[step]`: of each token after its context."""
    contexts = list(dict.fromkeys(context for context, _ in steps))
    found: dict[tuple[Tokens, int], float] = {}
    for pack in engine.packs(contexts):
        run = engine.record(pack, anchors=False, rough=True)
        for member, log_p in zip(pack.members, engine.logits(run, run.hidden)[0].log_softmax(-1)):
            found |= {step: float(log_p[step[1]]) for step in steps if step[0] == contexts[member]}
    return {"log_probs": np.array([found[step] for step in steps])}


def _corruption(task: Task, name: str | None) -> str:
    if name is None:
        return next(iter(task.corruptions), "")
    if known := _matching(task, name):
        return known
    choices = ", ".join(task.corruptions) or "none, as it has no column `corrupted`"
    raise AuditError(f"{task.name} has no corruption {name!r}; choose from {choices}")


def _corresponding(seen: Task, corruption: str) -> str:
    if corruption and not seen.corruptions:
        raise AuditError("the --discovery-prompts have no column `corrupted`")
    same = _matching(seen, corruption)
    if corruption and not same and len(seen.corruptions) > 1:
        raise AuditError(
            f"the --discovery-prompts have no corruption {corruption!r} to compare with "
            f"the task's; they have {', '.join(seen.corruptions)}"
        )
    return same or _corruption(seen, None)


def _matching(task: Task, name: str) -> str:
    """A file has the corruption `swap` in the column `corrupted_swap` or `swap_counterfactual`."""

    def short(name: str) -> str:
        return name.lower().removeprefix("corrupted_").removesuffix("_counterfactual")

    return {short(known): known for known in task.corruptions}.get(short(name), "")


def _check_token_ids(patcher: Patcher) -> None:
    """Ids from another tokenizer can be in range, but they decode to unrelated words."""
    prompts = patcher.task.prompts[:40]
    if not isinstance(prompts[0].row.correct[0], int):
        return
    in_prompt = np.mean([bool(set(p.correct) & set(p.clean)) for p in prompts])
    if in_prompt < 0.5:
        ranks = patcher.by_prompt("token ids", scoring.answer_ranks, range(len(prompts)))["ranks"]
        if np.median(ranks) >= _PLAUSIBLE_RANK:
            raise AuditError(
                f"the answers of {patcher.task.name} are token ids that are neither in their "
                "prompts nor likely to the model: they are from another tokenizer; give "
                "them as text"
            )
