"""One block of a TransformerBridge, under names common to all families."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformer_lens.model_bridge.generalized_components import MoEBridge
from transformers.activations import ACT2FN
from transformers.pytorch_utils import Conv1D

from .gelu import gelu_tanh
from .linear import Linear
from .widening import in_float32, is_narrow

Function = Callable[[Tensor], Tensor]


def same(x: Tensor) -> Tensor:
    return x


@dataclass(frozen=True)
class Layer:
    """Each half, `heads` and `mlp`, turns the stream x into after_sum(x + after(output))."""

    linears: dict[str, Linear]  # q, k, v, o; for a plain MLP also in, out and any gate
    attention_norm: Function
    mlp_norm: Function
    activation: Function
    experts: Function | None  # the model's own code for a whole MLP that is not plain
    after: dict[str, Function]  # a norm as in Gemma 2 and OLMo 2, or a factor as in Granite
    after_sum: dict[str, Function]  # a norm of the stream itself, as in OPT-350m
    norms_heads_together: bool  # one norm for the queries of all heads, as in OLMo 2

    def add(self, half: str, stream: Tensor, output: Tensor) -> Tensor:
        return self.after_sum.get(half, same)(stream + self.after.get(half, same)(output))

    def mlp(self, normed: Tensor, project: Callable[[str, Tensor], Tensor]) -> Tensor:
        if self.experts:
            return self.experts(normed)
        neurons = project("in", normed)
        if "gate" in self.linears:
            return project("out", self.activation(project("gate", normed)) * neurons)
        return project("out", self.activation(neurons))


def read_layer(block: Any, config: Any, parallel: bool, fast: torch.dtype) -> Layer:
    attention = block.attn if "attn" in block.submodules else None
    if attention is None:
        raise ValueError("not every layer has attention: some are recurrent or convolutional")
    if getattr(config, "kv_lora_rank", None):
        raise ValueError("its keys and values share a latent space (multi-head latent attention)")
    mlp = block.mlp if "mlp" in block.submodules else None
    plain = mlp is not None and not isinstance(mlp, MoEBridge)
    parts = {site: getattr(attention, site) for site in "qkvo"}
    parts |= {site: getattr(mlp, site, None) for site in ("gate", "in", "out") if plain}
    linears = {site: read_linear(part, fast) for site, part in parts.items() if part is not None}

    def norms(**names: str) -> dict[str, Function]:
        present = {half: name for half, name in names.items() if name in block.submodules}
        return {half: frozen(getattr(block, name)) for half, name in present.items()}

    before, after = norms(heads="ln1", mlp="ln2"), norms(heads="ln1_post", mlp="ln2_post")
    after_sum: dict[str, Function] = {}
    if not getattr(config, "do_layer_norm_before", True):
        before, after_sum = after_sum, before
    if (factor := getattr(config, "residual_multiplier", 1)) != 1:
        after = dict.fromkeys(("heads", "mlp"), partial(torch.mul, other=factor))
    first = before.get("heads", same)
    query_gain = getattr(getattr(attention, "q_norm", None), "weight", torch.empty(0))
    return Layer(
        linears,
        attention_norm=first,
        mlp_norm=before.get("mlp", first if parallel else same),
        activation=_activation(mlp, config) if plain else same,
        experts=None if plain or mlp is None else partial(_run_experts, mlp, is_narrow(mlp)),
        after=after,
        after_sum=after_sum,
        norms_heads_together=query_gain.shape == linears["q"].weight.shape[:1],
    )


def read_linear(part: Any, fast: torch.dtype, centre: bool = False) -> Linear:
    leaf = part.original_component
    weight = leaf.weight.T if isinstance(leaf, Conv1D) else leaf.weight
    return Linear(weight, leaf.bias, fast, centre)


def frozen(part: Any) -> nn.Module:
    """A float32 copy of a small module, such as a norm."""
    return deepcopy(part.original_component).float().requires_grad_(False)


def chain(*steps: Function) -> Function:
    def run(x: Tensor) -> Tensor:
        for step in steps:
            x = step(x)
        return x

    return run


def _activation(mlp: Any, config: Any) -> Function:
    if config.model_type == "transformer_lens":  # SoLU has a norm between the two projections
        own = mlp.original_component.act
        return chain(own, frozen(mlp.ln)) if "ln" in mlp.submodules else own
    fields = "hidden_activation", "hidden_act", "activation_function", "activation"
    name = next(filter(None, (getattr(config, field, None) for field in fields)), None)
    if name is None:
        raise ValueError("its config names no activation function that the engine knows")
    if name in ("xielu", "prelu"):
        raise ValueError(f"its activation function, {name}, has weights of its own")
    return gelu_tanh if name in ("gelu_new", "gelu_pytorch_tanh") else ACT2FN[name]


def _run_experts(block: nn.Module, narrow: bool, normed: Tensor) -> Tensor:
    with in_float32(narrow):
        output = block(normed.contiguous())
    return output[0] if isinstance(output, tuple) else output  # some add the router's scores
