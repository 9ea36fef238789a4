"""SGLD on a tensor and a loss function. It knows nothing of transformers.

The target is p(w) ~ exp(-n_beta L(w) - gamma/2 |w|^2), and lambda = n_beta E[L(w) - L(0)].
With step e and standard normal noise xi, devinterp's optimizer takes the step

    w' = w - e/2 (n_beta grad L(w) + gamma w) + sqrt(e) xi_t                      (`sgld`)

which inflates the variance along a direction of curvature k by 1 / (1 - e k / 4). The default
spreads each draw of noise over two steps (Leimkuhler and Matthews):

    w' = w - e/2 (n_beta grad L(w) + gamma w) + sqrt(e) (xi_t + xi_t-1) / 2       (`corrected`)

That is exact for every Gaussian at every stable step, so steps can be several times longer.
"""

import math
import warnings
from collections.abc import Callable, Iterable

import numpy as np
import torch
from devinterp.optim import SGMCMC
from jaxtyping import Float
from torch import Tensor

# Parts that add up to each chain's L(w) - L(0).
Loss = Callable[[Float[Tensor, "chain weight"]], Iterable[Float[Tensor, "chain"]]]


class Chains:
    """Alternate `observe` and `move`. The step may change between moves."""

    def __init__(
        self,
        loss: Loss,
        start: Float[Tensor, "chain weight"],
        n_beta: float,
        gamma: float,
        generator: torch.Generator,
        sampler: str = "corrected",
    ) -> None:
        self.loss, self.n_beta, self.gamma, self.generator = loss, n_beta, gamma, generator
        self.corrected = sampler == "corrected"
        self.w = torch.zeros_like(start, requires_grad=True)
        build = SGMCMC.rmsprop_sgld if sampler == "rmsprop" else SGMCMC.sgld
        with warnings.catch_warnings(action="ignore"):  # it warns of any noise level but 1
            self.optimizer = build(
                [self.w], nbeta=n_beta, localization=gamma, noise_level=0.5 if self.corrected else 1
            )
        self.w.data.copy_(start)  # only now: the optimizer localises around what it was built on
        self._xi: Tensor | None = None
        self._before = torch.zeros_like(start), torch.zeros_like(start)  # w and its gradient

    def observe(self) -> tuple[Float[np.ndarray, "chain"], Float[np.ndarray, "chain"]]:
        """n_beta (L(w) - L(0)), whose mean is the LLC, and the force |n_beta grad L(w)|^2."""
        self.w.grad, total = None, self.w.new_zeros(len(self.w))
        with torch.enable_grad():
            for part in self.loss(self.w):
                part.sum().backward(inputs=[self.w])
                total += part.detach()
        force = (self.n_beta * self._gradient.norm(dim=1)).square()
        return self.n_beta * total.cpu().numpy().astype(float), force.cpu().numpy().astype(float)

    def undo(self, chains: np.ndarray) -> None:
        """Take back the last move of these chains, and turn them around."""
        index = torch.as_tensor(chains, device=self.w.device)
        self.w.data[index], self._gradient[index] = (x[index] for x in self._before)
        if self._xi is not None:
            self._xi[index] *= -1

    def cap_force(self, most: float) -> None:
        """Shorten the gradients that were last observed, where their force is above `most`."""
        self._gradient.renorm_(2, 0, math.sqrt(most) / self.n_beta)

    def move(self, step: float) -> None:
        self.optimizer.param_groups[0]["lr"] = step
        if not self.corrected:
            self.optimizer.step(noise_generator=self.generator)
            return
        w, pull, half = self.w.detach(), step * self.gamma / 2, math.sqrt(step) / 2
        if self._xi is None:
            # The last xi is part of w: draw it as it would be given w, if L were flat.
            self._xi = normal(w.shape, math.sqrt(max(0, 1 - pull / 2)), self.generator)
            self._xi.add_(w, alpha=half * self.gamma)
        self._before = self._before[0].copy_(w), self._gradient
        drifted = (w * (1 - pull)).sub_(self._gradient, alpha=step * self.n_beta / 2)
        self.optimizer.step(noise_generator=self.generator)
        xi = torch.sub(w, drifted, out=drifted).div_(half)
        w.add_(self._xi, alpha=half)
        self._xi = xi

    @property
    def _gradient(self) -> Tensor:
        assert self.w.grad is not None, "observe() comes first"
        return self.w.grad


def normal(shape: tuple[int, ...], sd: float, generator: torch.Generator) -> Tensor:
    return torch.normal(0, sd, shape, generator=generator, device=generator.device)
