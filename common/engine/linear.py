"""Matrix products with frozen weights, in float32 or in bf16 around a float32 run."""

from functools import cache
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from . import private

Anchor = tuple[Tensor, Tensor]  # a layer's input and output in a float32 run

# Up to this size, a CPU also keeps a weight's layout for the float32 run, which spares that 10%.
_SMALL = 3_000_000


@cache
def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and private.cpu_has_bf16()


@cache
def _has_onednn(device: torch.device) -> bool:
    vectors = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return device.type == "cpu" and vectors and torch.backends.mkldnn.is_available()


class Linear:
    """y = x W^T + b.

    Given an anchor (x0, y0), y = y0 + (x - x0) W^T with the product in `fast` precision. Rounding
    then scales with the perturbation, where plain bf16 would add a floor of about 0.01 to a KL.
    Gradients are always in `fast` precision: they have no large constant part to lose.

    With `centre`, the narrow product drops the part common to all outputs. That part of the logits
    changes no metric, but its rounding would drown them.
    """

    def __init__(
        self,
        weight: Float[Tensor, "out in"],
        bias: Float[Tensor, "out"] | None,
        fast: torch.dtype,
        centre: bool = False,
    ) -> None:
        # On any other strides, oneDNN falls back to a loop that is 500 times slower.
        self.weight = (weight if weight.T.is_contiguous() else weight.contiguous()).detach()
        self.bias = None if bias is None else bias.detach().float()
        self.fast, self.centre = fast, centre
        self._prepared: dict[tuple[torch.dtype, bool], Tensor] = {}

    def __call__(
        self, x: Float[Tensor, "... in"], anchor: Anchor | None = None
    ) -> Float[Tensor, "... out"]:
        return _Product.apply(x, self, anchor)

    def rough(self, x: Float[Tensor, "... in"], bias: bool = True) -> Float[Tensor, "... out"]:
        """All of the product in `fast` precision, which is the anchor x0 = 0."""
        return _Product.apply(x, self, (None, self.bias if bias else None))

    def product(self, x: Tensor, bias: Tensor | None = None, transposed: bool = False) -> Tensor:
        weight = self._weight(x.dtype, transposed)
        if _has_onednn(x.device):
            return private.onednn_linear(x, weight, bias)
        return torch.nn.functional.linear(x, weight, bias)

    def keeps(self, dtype: torch.dtype) -> bool:
        """Whether a lasting copy of the weight in this precision is worth its memory."""
        return dtype == self.fast and dtype.itemsize <= self.weight.dtype.itemsize

    def _weight(self, dtype: torch.dtype, transposed: bool) -> Tensor:
        """The weight in the layout that the product wants, converted once."""
        if (dtype, transposed) in self._prepared:
            return self._prepared[dtype, transposed]
        weight = self.weight
        if self.centre and dtype != torch.float32:
            weight = weight - weight.mean(0, dtype=torch.float32)
        weight = (weight.T if transposed else weight).to(dtype)
        small = self.weight.dtype == dtype and weight.numel() <= _SMALL and weight.is_cpu
        if not (self.keeps(dtype) or small):
            return weight
        if _has_onednn(weight.device):
            weight = private.onednn_layout(weight)
        self._prepared[dtype, transposed] = weight
        return weight


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, linear: Linear, anchor: tuple[Any, Any] | None) -> Tensor:
        ctx.linear = linear
        if anchor is not None and x is anchor[0]:
            return anchor[1].detach()
        if anchor is None or (anchor[0] is not None and linear.fast == torch.float32):
            return linear.product(x, linear.bias)
        x0, y0 = anchor
        change = linear.product((x if x0 is None else x - x0).to(linear.fast)).float()
        return change if y0 is None else change.add_(y0)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        linear = ctx.linear
        return linear.product(grads[0].to(linear.fast), transposed=True).float(), None, None
