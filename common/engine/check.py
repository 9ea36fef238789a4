"""The self-check on load: the engine against the model's plain forward pass."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ..errors import AuditError
from .anatomy import in_float32
from .edits import Edit, Run
from .model import Engine

# Unequal lengths and a shared prefix, so that padding and packing are both on trial.
_PROBES = [(11, 12, 13, 14, 15, 16, 17), (11, 12, 13, 21, 22), (23, 19, 14)]
_TOLERANCE = 2e-3
_MIXED_TOLERANCE = 0.05
_LARGE_SCORES = 25  # bf16 would then move an attention score by about 0.05


@torch.no_grad()
def plain_logits(model: Any) -> Float[Tensor, "probe vocab"]:
    """From a Hugging Face model. Padding is on the right, where a causal model cannot see it."""
    width = len(_PROBES[0])
    tokens = torch.tensor([p + (5,) * (width - len(p)) for p in _PROBES], device=model.device)
    with in_float32(model.dtype):
        logits = model(input_ids=tokens, use_cache=False).logits
    return torch.stack([row[len(probe) - 1] for row, probe in zip(logits, _PROBES)])


@torch.no_grad()
def verify(engine: Engine, expected: Float[Tensor, "probe vocab"]) -> None:
    for pack in engine.packs(_PROBES):
        run = engine.record(pack)
        error = _error(engine.logits(run, run.hidden)[0], expected[pack.members])
        if not error < _TOLERANCE:
            raise ValueError(f"the engine's logits differ from the model's by {error:.1%}")
        if engine.fast == torch.float32:
            continue
        _protect_attention(engine, run)
        # A change too small for bf16 itself to represent must still come through.
        embeddings = run.residuals[0] + 1e-3 * run.residuals[0].roll(1, dims=1)
        mixed = engine.rerun(run, Edit(), embeddings)
        run.anchors.clear()
        error = _error(mixed - run.hidden, engine.rerun(run, Edit(), embeddings) - run.hidden)
        if not error < _MIXED_TOLERANCE:
            raise AuditError(
                f"bf16 distorts a small change to this model by {error:.0%}: pass --float32"
            )


def _protect_attention(engine: Engine, run: Run) -> None:
    """Keeps huge queries and keys, such as Pythia's, in float32: softmax feels absolute error."""
    for index, layer in enumerate(engine.layers):
        q, k = (run.anchors[index, name][1].square().mean().sqrt() for name in "qk")
        if q * k > _LARGE_SCORES:
            layer.linears["q"].fast = layer.linears["k"].fast = torch.float32


def _error(found: Tensor, expected: Tensor) -> float:
    found, expected = (x - x.mean(-1, keepdim=True) for x in (found, expected))
    return float((found - expected).norm() / expected.norm())
