"""SGLD on a tensor and a gradient. It knows nothing of transformers.

The target is p(w) ~ exp(-U(w) - gamma/2 |w|^2), where U = n_beta L. With step e and standard normal
noise xi, the published update is

    w' = w - e/2 (grad U(w) + gamma w) + sqrt(e) xi_t                             (`sgld`)

which inflates the variance along a direction of curvature k by 1 / (1 - e k / 4). The default
spreads each draw of noise over two steps (Leimkuhler and Matthews):

    w' = w - e/2 (grad U(w) + gamma w) + sqrt(e) (xi_t + xi_t-1) / 2              (`corrected`)

That is exact for every Gaussian at every stable step, so steps can be several times longer.
"""

import math
import warnings

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ..seeds import derive

Weights = Float[Tensor, "chain weight"]


class Corrected:
    def __init__(self, gamma: float, generator: torch.Generator) -> None:
        self.gamma, self.generator = gamma, generator
        self.xi: Weights | None = None

    def move(self, w: Weights, gradient: Weights, step: float) -> Weights:
        last = self._noise_within(w, step) if self.xi is None else self.xi
        self.xi = normal(w.shape, 1, self.generator)
        return w - step / 2 * (gradient + self.gamma * w) + math.sqrt(step) / 2 * (self.xi + last)

    def turn_around(self, chains: Bool[np.ndarray, "chain"]) -> None:
        """After a move that was taken back, half of whose noise is still to come."""
        if self.xi is not None:
            self.xi[torch.as_tensor(chains)] *= -1

    def _noise_within(self, w: Weights, step: float) -> Weights:
        """The last xi is part of w: draw it as it would be given w, if U were flat."""
        fresh = normal(w.shape, math.sqrt(max(0, 1 - step * self.gamma / 4)), self.generator)
        return fresh + math.sqrt(step) / 2 * self.gamma * w


class Published:
    """devinterp's own optimizers, `sgld` and `rmsprop`, localised around 0."""

    def __init__(
        self, name: str, like: Weights, n_beta: float, gamma: float, generator: torch.Generator
    ) -> None:
        from devinterp.optim import SGMCMC

        self.w, self.n_beta, self.generator = torch.zeros_like(like), n_beta, generator
        build = SGMCMC.rmsprop_sgld if name == "rmsprop" else SGMCMC.sgld
        with warnings.catch_warnings(action="ignore"):
            self.optimizer = build([self.w], nbeta=n_beta, localization=gamma)

    def move(self, w: Weights, gradient: Weights, step: float) -> Weights:
        self.w.copy_(w).grad = gradient / self.n_beta
        self.optimizer.param_groups[0]["lr"] = step
        self.optimizer.step(noise_generator=self.generator)
        return self.w.clone()


def generator(device: torch.device, seed: int, *labels: object) -> torch.Generator:
    return torch.Generator(device).manual_seed(derive(seed, *labels))


def normal(shape: tuple[int, ...], sd: float, generator: torch.Generator) -> Tensor:
    return torch.normal(0, sd, shape, generator=generator, device=generator.device)


def dot(a: Weights, b: Weights) -> Float[Tensor, "chain"]:
    return torch.linalg.vecdot(a, b)
