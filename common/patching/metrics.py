"""Task metrics, read where the answer is predicted. Higher is better.

To add one, write a differentiable function and list it in METRICS, under a lower-case name. This
module imports no torch, so that `--help` can list the choices at once.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Sequence

    from jaxtyping import Float, Int
    from torch import Tensor

    from ..engine.edits import Run
    from ..engine.model import Engine
    from ..engine.packing import Pack
    from ..inputs.task import Prompt

    Values = Float[Tensor, "run prompt"]


@dataclass
class Readout:
    """The output of some runs of a pack. The whole vocabulary is unembedded only if asked for.

    The first answer rows are the prompts' last tokens. Any others follow answers of several
    tokens, which need a pack from `forcing.answer_packs`.
    """

    engine: Engine
    full: Run
    hidden: Float[Tensor, "run answer d"]
    prompts: Sequence[Prompt]

    @cached_property
    def logits(self) -> Float[Tensor, "run answer vocab"]:
        return self.engine.logits(self.full, self.hidden)

    @cached_property
    def log_probs(self) -> Float[Tensor, "run answer vocab"]:
        return self.logits.log_softmax(-1)

    @property
    def changes(self) -> Float[Tensor, "run answer vocab"]:
        """Of the logits, from the unedited model's."""
        if "logits" in vars(self):
            return self.logits - self.engine.logits(self.full, self.full.hidden)
        return self.engine.logit_changes(self.full, self.hidden)

    def mean_logit(self, side: str) -> Values:
        """Over the `correct` or the `incorrect` answers, up to a shift common to both.

        The logit of a whole answer is its log-probability. Single tokens share their normaliser.
        """
        if self._is_forced:
            each, real = self._each(side)
        else:
            _, tokens = self._steps(side)
            each = self.engine.logits_of(self.hidden, tokens[..., 0].clamp(min=0))
            real = tokens[..., 0] >= 0
        return (each * real).sum(-1) / real.sum(-1)

    def log_prob(self, side: str) -> Values:
        """Of giving any of the `correct`, or any of the `incorrect`, answers."""
        each, real = self._each(side)
        return each.masked_fill(~real, -float("inf")).logsumexp(-1)

    def over_the_answer(self, values: Float[Tensor, "run answer"]) -> Values:
        """The sum over a correct answer's positions, and of several answers the mean."""
        if not self._is_forced:
            return values
        rows, tokens = self._steps("correct")
        return (values[:, rows] * (tokens >= 0)).sum((-2, -1)) / (tokens[..., 0] >= 0).sum(-1)

    @property
    def _is_forced(self) -> bool:
        return self.hidden.shape[1] > len(self.prompts)

    def _each(self, side: str) -> tuple[Float[Tensor, "run prompt choice"], Tensor]:
        """Each answer's log-probability, and which of them are no padding."""
        rows, tokens = self._steps(side)
        steps = self.log_probs[:, rows, tokens.clamp(min=0)]
        return steps.masked_fill(tokens < 0, 0).sum(-1), tokens[..., 0] >= 0

    def _steps(self, side: str) -> Tensor:
        return _steps(self.full.pack, tuple(self.prompts), side)


@lru_cache(maxsize=64)
def _steps(
    pack: Pack, prompts: tuple[Prompt, ...], side: str
) -> Int[Tensor, "2 prompt choice step"]:
    """The answer row that predicts each token of each answer, and that token, or -1 for none."""
    stems = getattr(pack, "stems", [(i, ()) for i in range(len(prompts))])  # as in `Forced`
    row_of = {stem: row for row, stem in enumerate(stems)}
    answers = [prompt.answers(side) for prompt in prompts]
    width = max(map(len, answers))
    depth = max(len(answer) for own in answers for answer in own)
    steps = [
        [
            [(row_of[i, a[:k]], a[k]) if k < len(a) else (0, -1) for k in range(depth)]
            for a in own + [()] * (width - len(own))
        ]
        for i, own in enumerate(answers)
    ]
    return pack.tokens.new_tensor(steps).movedim(-1, 0)


def logit_diff(out: Readout) -> Values:
    return out.mean_logit("correct") - out.mean_logit("incorrect")


def prob_diff(out: Readout) -> Values:
    return out.log_prob("correct").exp() - out.log_prob("incorrect").exp()


def log_prob(out: Readout) -> Values:
    return out.log_prob("correct")


def kl(out: Readout) -> Values:
    """-KL(p || q), p being the full model and q this run."""
    return out.over_the_answer(-out.engine.divergence(out.full, out.changes))


METRICS = {"logit_diff": logit_diff, "prob_diff": prob_diff, "log_prob": log_prob, "kl": kl}
# These peak at the full model, so they have no gradient there and `ap` is identically zero.
FLAT_AT_CLEAN = {"kl"}
NEED_INCORRECT = {"logit_diff", "prob_diff"}
