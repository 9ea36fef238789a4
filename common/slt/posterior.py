"""The distribution that chains sample, and what they see of it at one step."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from .quadratic import Quadratic
from .sgld import Weights, dot

Dealt = Int[np.ndarray, "chain"]  # which minibatch each chain sees
# Parts that add up to each chain's L(w) - L(0) on its minibatch.
Loss = Callable[[Weights, Dealt], Iterable[Float[Tensor, "chain"]]]

_FEW_FOLDS = 16


@dataclass(frozen=True)
class Point:
    """Where the chains are, and what they find there."""

    w: Weights
    potential: Float[Tensor, "chain"]  # U(w)
    gradient: Weights
    loss: Float[Tensor, "chain"]  # its mean over the posterior is the LLC
    draw: Float[Tensor, "chain"]  # the same mean with less noise, where U is smooth

    def where(self, chains: Bool[np.ndarray, "chain"], other: "Point") -> "Point":
        """This point for some chains, and `other` for the rest."""
        chosen = torch.as_tensor(chains, device=self.w.device)
        pairs = ((getattr(self, f.name), getattr(other, f.name)) for f in fields(self))
        return Point(*(torch.where(chosen.view(-1, *[1] * (a.ndim - 1)), a, b) for a, b in pairs))

    def jump_from(self, start: "Point") -> Float[Tensor, "chain"]:
        """The change in U that the gradients at the two ends do not foretell. 0 on a quadratic."""
        foretold = dot(start.gradient + self.gradient, self.w - start.w) / 2
        return self.potential - start.potential - foretold


@dataclass
class Posterior:
    """p(w) ~ exp(-U(w) - gamma/2 |w|^2), where U = n_beta L, or what a `model` leaves of that."""

    loss: Loss
    n_beta: float
    gamma: float
    n_folds: int = 1
    model: Quadratic | None = None
    n_shifts: int = 1  # a step deals the folds of one shift: fold f is in shift f % n_shifts
    passes: int = 0  # calls of the loss so far. In `on_all_prompts`, one for all shifts

    @property
    def folds_in_a_shift(self) -> int:
        return self.n_folds // self.n_shifts

    @property
    def has_many_folds(self) -> bool:
        """As a corpus has. What one of them shows then says little about U."""
        return self.folds_in_a_shift > _FEW_FOLDS

    @property
    def wall_share(self) -> float:
        """Of a wall's height in one minibatch, that which is taken to be in U."""
        return 1 / self.n_folds if self.has_many_folds else 1

    def at(self, w: Weights, folds: Dealt) -> Point:
        if not self.model:
            loss, gradient = self._loss_and_gradient(w, folds)
            return Point(w, loss, gradient, loss, loss)
        model, z, w = self.model, w, self.model.shrink(w)
        loss, gradient = self._loss_and_gradient(w, folds)
        modelled = self.gamma * model.on_folds(w, folds, self.n_folds)
        potential = loss - dot(w, modelled) / 2
        gradient, twice_shrunk = model.shrink(torch.stack([gradient - modelled, w]))
        # The mean of n_beta Q follows from the gradient, by parts: with A = K / (I + K), it is
        # E[gamma/2 z^T A z] = tr A / 2 - E[z^T A grad U] / 2.
        correction = dot(z - twice_shrunk, gradient) / 2
        quadratic = self.gamma / 2 * (dot(z, z) - dot(w, w))
        return Point(
            z, potential, gradient, potential + quadratic, potential + model.llc - correction
        )

    def on_all_prompts(self, w: Weights) -> Point:
        first, before = self.n_shifts * np.arange(len(w)), self.passes
        each = [self.at(w, (first + turn) % self.n_folds) for turn in range(self.n_folds)]
        self.passes = before + self.folds_in_a_shift
        names = [field.name for field in fields(Point)[1:]]
        return Point(w, *(torch.stack([getattr(p, name) for p in each]).mean(0) for name in names))

    @torch.enable_grad()
    def _loss_and_gradient(self, w: Weights, folds: Dealt) -> tuple[Tensor, Weights]:
        self.passes += 1
        w, total = w.detach().requires_grad_(), w.new_zeros(len(w))
        for part in self.loss(w, folds):
            part.sum().backward(inputs=[w])
            total += part.detach()
        assert w.grad is not None
        return self.n_beta * total, w.grad.mul_(self.n_beta)
