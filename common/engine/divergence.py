"""The KL divergence that a change d of the logits makes, in few passes over the vocabulary.

With d centred on its mean under p, KL(p || q) = log(1 + E_p[e^d - 1 - d]). No term of that sum is
negative, so a KL of 1e-8 is not lost in the rounding of larger numbers. Its gradient is q - p.
"""

import math
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor


def divergence(
    logits: Float[Tensor, "1 answer vocab"],
    p: Float[Tensor, "1 answer vocab"],
    changes: Float[Tensor, "run answer vocab"],
    tokens: Int[Tensor, "answer"] | None = None,
) -> Float[Tensor, "run answer"]:
    """KL(p || q) or, given `tokens`, their log p - log q."""
    return _Divergence.apply(changes, logits, p, tokens)


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, d: Tensor, logits: Tensor, p: Tensor, tokens: Tensor | None) -> Tensor:
        d = d.detach()
        growth = _beyond_linear(d.sub_(_mean(p, d)[..., None]))
        total, drift = _mean(p, growth), _mean(p, d)  # rounding leaves a little of the mean
        value, total = (total - drift**2 / 2).log1p(), total + drift
        if ctx.needs_input_grad[0]:  # q - p is this over 1 + total
            growth.add_(d).sub_(total[..., None]).mul_(p)
        run, answer = (~value.isfinite()).nonzero().T  # e^d overflowed
        if len(run):
            before = logits[0, answer].log_softmax(-1)
            after = (before + d[run, answer]).log_softmax(-1)
            value[run, answer] = _mean(p[0, answer], before - after)
            growth[run, answer], total[run, answer] = after.exp() - p[0, answer], 0
        ctx.save_for_backward(growth, total, p, tokens)
        return value if tokens is None else value + drift - d[:, range(len(tokens)), tokens]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        (grad,), (growth, total, p, tokens) = grads, ctx.saved_tensors
        slope = growth * (grad / (1 + total))[..., None]
        if tokens is not None:
            slope.addcmul_(p, grad[..., None])[:, range(len(tokens)), tokens] -= grad
        return slope, None, None, None


def _beyond_linear(d: Tensor) -> Tensor:
    """e^d - 1 - d. On a CPU, `expm1` takes forty times as long as `exp2`."""
    if not d.is_cpu:
        return d.expm1().sub_(d)
    cubic = torch.add(d.new_tensor(0.5), d, alpha=1 / 6).mul_(d).mul_(d)
    # What the series leaves out is never negative, and below its own rounding it is dropped.
    rest = (d * math.log2(math.e)).exp2_().sub_(1).sub_(d).sub_(cubic)
    return torch.threshold_(rest, 3e-7, 0).add_(cubic)


def _mean(p: Tensor, values: Tensor) -> Tensor:
    """Without an intermediate the size of the vocabulary."""
    return (p[..., None, :] @ values[..., None])[..., 0, 0]
