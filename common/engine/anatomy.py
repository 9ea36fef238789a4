"""The parts of a TransformerBridge that the engine runs, under names common to all families."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map
from transformers.activations import ACT2FN
from transformers.pytorch_utils import Conv1D

from .linear import Linear

Function = Callable[[Tensor], Tensor]
Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Layer:
    linears: dict[str, Linear]  # q, k, v, o, in, out, and gate where the MLP has one
    attention_norm: Function
    mlp_norm: Function
    after_attention: Function | None  # Gemma 2 also normalises what each half writes
    after_mlp: Function | None


class Anatomy:
    """Reads the bridge's weights and borrows its attention. The bridge is never left changed."""

    def __init__(self, bridge: Any, fast: torch.dtype) -> None:
        self.bridge = bridge
        self.config = config = bridge.original_model.config.get_text_config()
        self.logit_cap: float | None = getattr(config, "final_logit_softcapping", None)
        self.unembed = _linear(bridge.unembed, fast, centre=not self.logit_cap)
        self.device, self.dtype = self.unembed.weight.device, self.unembed.weight.dtype
        self.final_norm = _norm(bridge.ln_final)
        self.layers = [_layer(block, fast) for block in bridge.blocks]
        self.activation = _activation(config)
        self._attentions = [block.attn for block in bridge.blocks]
        self._leaves = [
            [getattr(attention, site).original_component for site in "qkvo"]
            for attention in self._attentions
        ]
        self._calls: dict[int, list[Call]] = {}

    @torch.no_grad()
    def embed(self, tokens: Int[Tensor, "prompt position"]) -> Float[Tensor, "prompt position d"]:
        """What the first block receives."""
        seen: list[Tensor] = []

        def stop(*args: Any, **kwargs: Any) -> None:
            seen.append(args[0] if args else kwargs["hidden_states"])
            raise _Enough

        with _replaced([(self.bridge.blocks[0], stop)]), suppress(_Enough):
            self._run_base(tokens)
        return seen[0]

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Float[Tensor, "prompt position kv"]
    ) -> Float[Tensor, "prompt position head*d_head"]:
        """The model's own attention, between its q/k/v projections and its output projection."""
        batch, length, _ = q.shape
        args, kwargs = self._attention_calls(length)[layer]
        hidden = q.new_empty(()).expand(batch, length, self.bridge.cfg.d_model)  # only a shape
        if args:
            args = (hidden, *args[1:])
        else:
            kwargs = kwargs | {"hidden_states": hidden}
        outputs = lambda _: q, lambda _: k, lambda _: v, lambda z: z
        with _replaced(zip(self._leaves[layer], outputs)), in_float32(self.dtype):
            return self._attentions[layer](*args, **kwargs)[0]

    @torch.no_grad()
    def _attention_calls(self, length: int) -> list[Call]:
        """The mask and positions that the model hands each attention, from a dry run."""
        if length not in self._calls:
            calls: list[Call] = []

            def record(*args: Any, **kwargs: Any) -> tuple[Tensor, None]:
                calls.append((args, kwargs))
                return (args[0] if args else kwargs["hidden_states"]), None

            def blank(width: int, x: Tensor) -> Tensor:
                return x.new_zeros(*x.shape[:-1], width)

            stubs: list[tuple[Any, Any]] = [(attention, record) for attention in self._attentions]
            for block, layer in zip(self.bridge.blocks, self.layers):
                for site in layer.linears.keys() - set("qkvo"):
                    width = len(layer.linears[site].weight)
                    stubs.append((getattr(block.mlp, site), partial(blank, width)))
            with _replaced(stubs):
                self._run_base(torch.zeros(1, length, dtype=torch.long, device=self.device))
            self._calls[length] = calls
        return self._calls[length]

    def _run_base(self, tokens: Tensor) -> None:
        with in_float32(self.dtype):
            self.bridge.original_model.base_model(input_ids=tokens, use_cache=False)


def _layer(block: Any, fast: torch.dtype) -> Layer:
    parts = {site: getattr(block.attn, site) for site in "qkvo"}
    parts |= {site: getattr(block.mlp, site, None) for site in ("gate", "in", "out")}
    linears = {site: _linear(part, fast) for site, part in parts.items() if part is not None}
    first = _norm(block.ln1)
    second, *after = (
        _norm(getattr(block, name)) if name in block.submodules else None
        for name in ("ln2", "ln1_post", "ln2_post")
    )
    return Layer(linears, first, second or first, *after)


def _linear(part: Any, fast: torch.dtype, centre: bool = False) -> Linear:
    leaf = part.original_component
    weight = leaf.weight.T if isinstance(leaf, Conv1D) else leaf.weight
    return Linear(weight, leaf.bias, fast, centre)


def _norm(part: Any) -> Function:
    return deepcopy(part.original_component).float().requires_grad_(False)


def _activation(config: Any) -> Function:
    fields = "hidden_activation", "hidden_act", "activation_function", "activation"
    name = next(getattr(config, field) for field in fields if getattr(config, field, None))
    # The same function as `gelu_new`, in one kernel instead of eight.
    return ACT2FN["gelu_pytorch_tanh" if name == "gelu_new" else name]


class _Enough(Exception):
    """Ends a forward pass early."""


@contextmanager
def _replaced(forwards: Iterable[tuple[nn.Module, Callable[..., Any]]]) -> Iterator[None]:
    """Give modules another `forward` for the length of a call."""
    before = []
    try:
        for module, forward in forwards:
            before.append((module, vars(module).get("forward")))
            vars(module)["forward"] = forward
        yield
    finally:
        for module, own in before:
            del vars(module)["forward"]
            if own is not None:
                vars(module)["forward"] = own


class _Widen(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(value: Any) -> Any:
            narrow = (torch.bfloat16, torch.float16)
            if isinstance(value, Tensor) and value.dtype in narrow:
                return value.float()
            return torch.float32 if isinstance(value, torch.dtype) and value in narrow else value

        return func(*tree_map(widen, args), **tree_map(widen, kwargs or {}))


def in_float32(weights: torch.dtype) -> AbstractContextManager[Any]:
    """Make the model's own code compute in float32, whatever its weights are stored in."""
    return nullcontext() if weights == torch.float32 else _Widen()
