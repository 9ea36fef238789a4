"""GPT-2's GELU, x (1 + tanh(u / 2)) / 2 = x sigmoid(u) with u = x (a + b x^2).

On a CPU torch's tanh takes nine times as long as its sigmoid, and a tenth of a whole pass.
"""

import math
from typing import Any

import torch
from torch import Tensor

_A = 2 * math.sqrt(2 / math.pi)
_B = 0.044715 * _A


def gelu_tanh(x: Tensor) -> Tensor:
    return _BySigmoid.apply(x) if x.is_cpu else torch.nn.functional.gelu(x, approximate="tanh")


class _BySigmoid(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        gate = torch.addcmul(x.new_tensor(_A), x, x, value=_B).mul_(x).sigmoid_()
        if not ctx.needs_input_grad[0]:
            return gate.mul_(x)
        # The slope is gate + gate (1 - gate) x u'.
        slope = torch.addcmul(x.new_tensor(_A), x, x, value=3 * _B).mul_(x).mul_(gate)
        ctx.save_for_backward(slope.lerp_(x.new_ones(()), gate))
        return gate.mul_(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return grads[0] * ctx.saved_tensors[0]
