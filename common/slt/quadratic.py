"""A quadratic model of the loss, which preconditions the chains and takes out minibatch noise.

The model is n_beta Q(w) = gamma/2 w^T K w, with K = G^T G. In the coordinates z of

    w = (I + K)^(-1/2) z,    n_beta L(w) + gamma/2 |w|^2 = n_beta (L - Q)(w) + gamma/2 |z|^2,

so chains in z feel only what the model leaves unexplained. On a task each row of G belongs to one
minibatch, so L - Q can be taken on a chain's own minibatch, where their noise cancels. The model
may be as wrong as it likes: that costs time, and leaves the posterior as it is.
"""

import math
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ..engine.linear import Linear
from .sgld import Weights


class Quadratic:
    def __init__(
        self, rows: Float[Tensor, "row weight"], fold_of: Int[Tensor, "row"] | None = None
    ) -> None:
        """Without `fold_of`, it is from a sample of the minibatches, and stands for each alike."""
        self._g, self.fold_of = Linear(rows, None, torch.float32).product, fold_of
        stiffness, self.vectors = torch.linalg.eigh(self._g(rows).double())
        self.stiffness = stiffness.clamp(min=0)  # the eigenvalues of K
        root = (1 + self.stiffness).sqrt()
        # (I + K)^(-1/2) = I - G^T C G
        self._c = ((self.vectors / (root * (1 + root))) @ self.vectors.T).float()

    @cached_property
    def llc(self) -> float:
        """What the LLC would be if L were Q."""
        return float((self.stiffness / (1 + self.stiffness)).sum()) / 2

    @property
    def is_of_all_folds(self) -> bool:
        return self.fold_of is not None

    def shrink(self, z: Weights) -> Weights:
        """(I + K)^(-1/2) z."""
        return z - self._g(self._g(z) @ self._c, transposed=True)

    def on_folds(self, w: Weights, folds: Int[np.ndarray, "chain"], n_folds: int) -> Weights:
        """K w, with K from each chain's minibatch alone."""
        if self.fold_of is None:
            return self._g(self._g(w), transposed=True)
        own = self.fold_of == torch.as_tensor(folds, device=w.device)[:, None]
        return self._g(n_folds * own * self._g(w), transposed=True)

    def without(self, rows: Bool[Tensor, "row"], rescaled: float) -> float:
        """`llc` without these rows, and with the rest of K multiplied by about `rescaled`."""
        share, v = self.stiffness / (1 + self.stiffness), self.vectors[rows]
        slope = share * (1 - share)
        rest = torch.eye(len(v)).to(v) - (v * share) @ v.T
        lost = torch.linalg.solve(rest, (v * slope) @ v.T).trace()
        return self.llc + float(math.log(rescaled) * slope.sum() - lost) / 2
