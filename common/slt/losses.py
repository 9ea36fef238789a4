"""The loss that the sampler sees: each chain's L(w0 + w) - L(w0), on the fold that it is dealt."""

from collections.abc import Iterator

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..engine import whole
from .folds import Batch, Folds, FreshFolds
from .posterior import Dealt
from .restriction import Offsets, Restriction, n_params
from .sgld import Weights, dot

Parts = Iterator[Float[Tensor, "chain"]]


class Loss:
    """Yields parts that add up to the loss, so that only one pack's graph is ever held."""

    size: int  # of a chain's w

    def __init__(self, folds: Folds | FreshFolds, kind: str) -> None:
        self.folds, self.engine, self.kind = folds, folds.engine, kind
        self._seen: list[list[tuple[np.ndarray, Tensor]]] = []  # by call: texts, and their losses

    def __call__(self, w: Weights, dealt: Dealt) -> Parts:
        self._seen.append([])
        return self._parts(w, dealt)

    def by_text(self, call: int) -> Float[np.ndarray, "text 2"]:
        """Rows of a text's index and its loss."""
        indices, losses = zip(*self._seen[call])
        return np.stack([np.concatenate(indices), torch.cat(losses).cpu().numpy()], axis=1)

    def _parts(self, w: Weights, dealt: Dealt) -> Parts:
        raise NotImplementedError

    def _shares(self, batch: Batch, losses: Float[Tensor, "1 member"]) -> Float[Tensor, "member"]:
        """Of their minibatches' losses, whose mean is L."""
        self._seen[-1].append((batch.indices, losses[0].detach()))
        return losses[0] * (self.folds.n_folds / self.folds.stride / len(self.folds.fold_of))


class RestrictedLoss(Loss):
    """Of some heads, MLPs or layers. One pass moves all chains, each on rows of its own."""

    def __init__(self, folds: Folds | FreshFolds, restriction: Restriction, kind: str) -> None:
        super().__init__(folds, kind)
        self.restriction, self.size = restriction, n_params(restriction)

    def _parts(self, w: Weights, dealt: Dealt) -> Parts:
        engine = self.engine
        for batch in self.folds.batches(dealt, min(block.site[0] for block in self.restriction)):
            run, chain = batch.run, torch.as_tensor(batch.chain_of, device=engine.device)
            offsets = Offsets(engine, self.restriction, w, chain[run.pack.prompt_of])
            losses = batch.texts.losses(engine, run, engine.rerun(run, offsets), self.kind)
            yield self._shares(batch, losses) @ torch.eye(len(w), device=w.device)[chain]


class ParameterLoss(Loss):
    """Of whole parameters, wherever the model uses them. Each chain takes a pass of its own."""

    def __init__(self, folds: FreshFolds, parameters: whole.Parameters, kind: str) -> None:
        super().__init__(folds, kind)
        self.parameters, self.sizes = parameters, [x.numel() for x in parameters.values()]
        self.size = sum(self.sizes)

    def _parts(self, w: Weights, dealt: Dealt) -> Parts:
        """One part, since each would fill a gradient as large as all chains' weights."""
        values, slopes = w.new_zeros(len(w)), torch.zeros_like(w)
        for batch in self.folds.batches(dealt, 0):
            chain = int(batch.chain_of[0])
            offsets = zip(self.parameters.items(), w[chain].detach().split(self.sizes))
            moved = {name: (x + dx.view_as(x)).requires_grad_() for (name, x), dx in offsets}
            with torch.enable_grad():
                logits = whole.logits(self.engine, batch.run.pack, moved)
                losses = batch.texts.losses_of(self.engine, batch.run, logits, self.kind)
                loss = self._shares(batch, losses).sum()
            found = torch.autograd.grad(loss, list(moved.values()), materialize_grads=True)
            for slope, part in zip(slopes[chain].split(self.sizes), found):
                slope += part.flatten()
            values[chain] += loss.detach()
        yield values + dot(slopes, w - w.detach())
