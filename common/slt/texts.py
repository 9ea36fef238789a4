"""What a loss is taken on: a task's prompts or a corpus's documents.

Both are sequences that are read at some of their positions. Each text has a loss of its own, and
L is the mean of these.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..engine.edits import Run
from ..engine.model import Engine
from ..engine.packing import Pack
from ..inputs.corpus import Corpus
from ..inputs.task import Prompt, Task, Tokens
from ..patching.forcing import answer_packs
from ..patching.metrics import Readout, kl, log_prob

Data = Task | Corpus
Hidden = Float[Tensor, "run answer d"]
Losses = Float[Tensor, "run member"]

_LOGITS = 1 << 23  # in a slice of the answer rows


class Texts(ABC):
    sequences: list[Tokens]  # what the model is given, before any answer
    key: Hashable  # equal for texts whose whole losses are

    @abstractmethod
    def packs(
        self, engine: Engine, groups: Sequence[int] | None = None, cost: int = 1
    ) -> list[Pack]: ...

    @abstractmethod
    def weights(self, engine: Engine, run: Run) -> Float[Tensor, "answer"]:
        """Of each answer row's KL in its text's."""

    @abstractmethod
    def losses(self, engine: Engine, run: Run, hidden: Hidden, kind: str) -> Losses:
        """Each text's loss from these final hidden states, less its loss in `run`."""

    @abstractmethod
    def losses_of(
        self, engine: Engine, run: Run, logits: Float[Tensor, "1 answer vocab"], kind: str
    ) -> Losses:
        """The same from logits."""

    def levelled(self, losses: Float[np.ndarray, "text ..."]) -> np.ndarray:
        """Values with the same mean, whose spread gives its standard error."""
        return losses


class Prompts(Texts):
    """A prompt's loss is the sum over the positions of its correct answer."""

    def __init__(self, prompts: Sequence[Prompt]) -> None:
        self.prompts, self.sequences = prompts, [prompt.clean for prompt in prompts]
        self.key = tuple((prompt.clean, prompt.correct) for prompt in prompts)
        self._baselines: dict[Pack, Tensor] = {}

    def packs(
        self, engine: Engine, groups: Sequence[int] | None = None, cost: int = 1
    ) -> list[Pack]:
        return answer_packs(engine, self.prompts, groups=groups, cost=cost, sides=["correct"])

    @torch.enable_grad()
    def weights(self, engine: Engine, run: Run) -> Float[Tensor, "answer"]:
        rows = run.hidden.new_zeros(1, run.pack.n_answers, requires_grad=True)
        total = self._readout(engine, run, run.hidden).over_the_answer(rows).sum()
        return torch.autograd.grad(total, rows)[0][0]

    def losses(self, engine: Engine, run: Run, hidden: Hidden, kind: str) -> Losses:
        return torch.cat([self._loss(self._readout(engine, run, h), kind) for h in hidden.split(1)])

    def losses_of(self, engine: Engine, run: Run, logits: Tensor, kind: str) -> Losses:
        return self._loss(_with(self._readout(engine, run, run.hidden), logits), kind)

    def _readout(self, engine: Engine, run: Run, hidden: Hidden) -> Readout:
        return Readout(engine, run, hidden, [self.prompts[i] for i in run.pack.members])

    def _loss(self, out: Readout, kind: str) -> Losses:
        if kind == "kl":
            return -kl(out)
        run = out.full
        if run.pack not in self._baselines:
            self._baselines[run.pack] = log_prob(self._readout(out.engine, run, run.hidden))
        return self._baselines[run.pack] - log_prob(out)


class Documents(Texts):
    """A document's loss is its sum over all positions, divided by the positions of a mean one.

    With a `stride`, only every so many positions are read, from each document's phase on, and
    each stands for as many.
    """

    def __init__(
        self,
        documents: Sequence[np.ndarray],
        mean_positions: float,
        stride: int = 1,
        phases: Sequence[int] = (),
    ) -> None:
        self.documents, self.mean_positions = documents, mean_positions
        self.stride, self.phases = stride, phases or [0] * len(documents)
        self.sequences = [tuple(tokens[:-1].tolist()) for tokens in documents]
        self.key = tuple(self.sequences), mean_positions

    def packs(
        self, engine: Engine, groups: Sequence[int] | None = None, cost: int = 1
    ) -> list[Pack]:
        return engine.packs(self.sequences, cost=cost, read=list(map(len, self.sequences)))

    def weights(self, engine: Engine, run: Run) -> Float[Tensor, "answer"]:
        return run.hidden.new_full((run.pack.n_answers,), 1 / self.mean_positions)

    def losses(self, engine: Engine, run: Run, hidden: Hidden, kind: str) -> Losses:
        """A slice's gradient is taken at once, so that its logits need not wait for the others."""
        read = self._read(run.pack)
        hidden, following = hidden[:, read], self._following(run.pack)[read]
        values, slopes = hidden.new_empty(hidden.shape[:2]), torch.zeros_like(hidden)
        for rows, part in slices(engine, run.at(read)):
            for index, states in enumerate(hidden.detach()[:, None, rows]):
                out = Readout(engine, part, states.requires_grad_(hidden.requires_grad), [])
                loss = _by_row(out, following[rows], kind)
                values[index, rows] = loss[0].detach()
                if hidden.requires_grad:
                    slopes[index, rows] = torch.autograd.grad(loss.sum(), states)[0][0]
        values = values + (slopes * (hidden - hidden.detach())).sum(-1)
        return self._sums(run.pack, self.stride * values, read)

    def losses_of(self, engine: Engine, run: Run, logits: Tensor, kind: str) -> Losses:
        out = _with(Readout(engine, run, run.hidden, []), logits)
        return self._sums(run.pack, _by_row(out, self._following(run.pack), kind), slice(None))

    def levelled(self, losses: Float[np.ndarray, "text ..."]) -> np.ndarray:
        """A long document has a large sum, which says nothing about the mean over positions."""
        excess = np.array(list(map(len, self.sequences))) / self.mean_positions - 1
        return losses - np.multiply.outer(excess, losses.mean(0))

    def _read(self, pack: Pack) -> Int[Tensor, "read"]:
        phases = pack.tokens.new_tensor([self.phases[i] for i in pack.members])
        return (pack.read_at % self.stride == phases[pack.owner_of]).nonzero()[:, 0]

    def _following(self, pack: Pack) -> Int[Tensor, "answer"]:
        tokens = np.concatenate([self.documents[i][1:] for i in pack.members])
        return torch.as_tensor(tokens, dtype=torch.long, device=pack.tokens.device)

    def _sums(self, pack: Pack, by_row: Float[Tensor, "run read"], read: Tensor | slice) -> Losses:
        sums = by_row.new_zeros(len(by_row), len(pack.members))
        return sums.index_add(1, pack.owner_of[read], by_row) / self.mean_positions


def texts_of(data: Data, chosen: Sequence[int]) -> Texts:
    if isinstance(data, Task):
        return Prompts([data.prompts[i] for i in chosen])
    return Documents([data.documents[i] for i in chosen], data.positions[list(chosen)].mean())


def slices(engine: Engine, run: Run) -> Iterator[tuple[slice, Run]]:
    """Equal slices of the answer rows, each with a run that keeps the logits of those alone."""
    n_rows = run.hidden.shape[1]
    count = min(n_rows, 1 + n_rows * engine.n_vocab // _LOGITS)
    for index in range(count):
        rows = slice(index * n_rows // count, (index + 1) * n_rows // count)
        yield rows, run.at(rows)


def _with(out: Readout, logits: Tensor) -> Readout:
    out.logits = logits
    return out


def _by_row(out: Readout, following: Int[Tensor, "answer"], kind: str) -> Float[Tensor, "1 answer"]:
    return out.engine.divergence(out.full, out.changes, following if kind == "nll" else None)
