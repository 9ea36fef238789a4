"""Patching and attribution where components are edges, from a writer to a reader of the stream.

A reader's input is the sum of its writers' outputs, each either as it is now or ablated:

    input = stream + sum_w (keep_w - 1) (output_w - ablated_w)
          = ablated stream + sum_w keep_w (output_w - ablated_w)

Only writers and readers with a coefficient other than 0 cost anything, so the first form serves
circuits that keep most edges, and the second the rest.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from ..components import readers
from ..engine.model import Edit, Engine, Probe, Rows, Site, tail
from ..errors import AuditError
from .donors import Ablated

_QKV = "q", "k", "v"


class EdgeLevel:
    row_cost = 3
    batches_circuits = False

    def __init__(self, engine: Engine) -> None:
        if any(layer.after_attention or layer.after_mlp for layer in engine.layers):
            raise AuditError(
                f"{engine.anatomy.config.model_type} normalises each block's output (post-norm), "
                "so its stream is no sum over heads and has no edges; use --nodes heads"
            )
        self.engine = engine
        self.shapes = {site: (len(names), n) for site, (names, n) in readers(engine.shape).items()}

    def patch(self, keep: Float[Tensor, "1 row edge"], ablated: Ablated) -> Edit:
        from_full = bool(keep[0, 0].mean() > 0.5)
        parts = (keep[0, 0] - int(from_full)).split([r * w for r, w in self.shapes.values()])
        weights = {
            site: part.view(shape) for (site, shape), part in zip(self.shapes.items(), parts)
        }
        return _Patch(self.engine, weights, ablated, from_full)

    def probe(self) -> Probe:
        return _Probe(self.engine)

    def scores(
        self, gradients: dict[Site, Float[Tensor, "row reader d"]], differences: dict[Site, Rows]
    ) -> list[Float[Tensor, "row edge"]]:
        """(writer's clean - ablated output) . gradient of m at the reader's input."""
        n_rows, width = differences[0, "input"].shape[1:]
        n_writers = max(upstream for _, upstream in self.shapes.values())
        written = differences[0, "input"].new_zeros(n_rows, n_writers, width)
        for site, difference in differences.items():
            block = _to_stream(self.engine, site, difference[0], slice(None))
            first = _first_writer(self.engine, site)
            written[-block.shape[1] :, first : first + len(block)] = block.transpose(0, 1)
        return [
            (gradients[site] @ written[-len(gradients[site]) :, :upstream].mT).flatten(1)
            for site, (_, upstream) in self.shapes.items()
        ]


def _first_writer(engine: Engine, site: Site) -> int:
    layer, kind = site
    offset = {"input": -1, "heads": 0, "mlp": engine.shape.n_heads}[kind]
    return 1 + layer * (engine.shape.n_heads + 1) + offset


def _to_stream(
    engine: Engine, site: Site, output: Float[Tensor, "row d"], heads: Tensor | slice
) -> Float[Tensor, "writer row d"]:
    if site[1] != "heads":
        return output[None]
    weight = engine.layers[site[0]].linears["o"].weight.T.unflatten(0, (-1, engine.d_head))
    return output.unflatten(1, (-1, engine.d_head)).transpose(0, 1)[heads] @ weight[heads].float()


def _by_query_head(
    engine: Engine, values: Tensor, heads: Tensor
) -> Float[Tensor, "head d_head ..."]:
    """The rows of a q, k or v weight or bias that these query heads use."""
    split = values.unflatten(0, (-1, engine.d_head))
    if len(heads) == len(split) == engine.shape.n_heads:
        return split.float()  # all of them, without a copy
    return split[heads * len(split) // engine.shape.n_heads].float()


class _Patch(Edit):
    def __init__(
        self,
        engine: Engine,
        weights: dict[Site, Float[Tensor, "reader writer"]],
        ablated: Ablated,
        from_full: bool,
    ) -> None:
        self.engine, self.weights, self.ablated, self.from_full = (
            engine,
            weights,
            ablated,
            from_full,
        )
        self.active = torch.zeros_like(
            weights[engine.shape.n_layers, "logits"][0], dtype=torch.bool
        )
        for weight in weights.values():
            self.active[: weight.shape[1]] |= weight.any(0)
        n_rows, width = ablated.outputs[0, "input"].shape[1:]
        self.written = torch.empty(int(self.active.sum()), n_rows, width, device=engine.device)
        if from_full:
            first = int(self.active.nonzero()[0]) if self.active.any() else len(self.active)
            self.first_layer = max(0, (first - 1) // (engine.shape.n_heads + 1))

    def read(self, site: Site, residual: Rows) -> Rows:
        if site == (0, "attention"):
            self.write((0, "input"), residual)
        self.base = residual if self.from_full else self.ablated.streams[site]
        if site[1] == "attention" or not self.weights[site].any():
            return self.base
        return self._inputs(self.weights[site], residual.shape[1])

    def project(self, site: Site, x: Rows, y: Rows) -> Rows:
        index, name = site
        if name not in _QKV or not any(self.weights[index, other].any() for other in _QKV):
            return y
        y, layer = self.engine.ungroup(y), self.engine.layers[index]
        heads = self.weights[site].any(1).nonzero()[:, 0]
        if not len(heads):
            return y
        normed = layer.attention_norm(self._inputs(self.weights[site][heads], y.shape[1]))
        linear = layer.linears[name]
        own = normed @ _by_query_head(self.engine, linear.weight, heads).mT
        if linear.bias is not None:
            own = own + _by_query_head(self.engine, linear.bias, heads)[:, None]
        split = y[0].unflatten(1, (-1, self.engine.d_head))
        return split.index_copy(1, heads, own.transpose(0, 1)).flatten(1)[None]

    def write(self, site: Site, output: Rows) -> Rows:
        first = _first_writer(self.engine, site)
        count = self.engine.shape.n_heads if site[1] == "heads" else 1
        heads = self.active[first : first + count].nonzero()[:, 0]
        if len(heads):
            block = _to_stream(self.engine, site, (output - self.ablated.outputs[site])[0], heads)
            start = int(self.active[:first].sum())
            self.written[start : start + len(heads), -block.shape[1] :] = block
        return output

    def _inputs(
        self, weight: Float[Tensor, "reader writer"], n_rows: int
    ) -> Float[Tensor, "reader row d"]:
        weight = weight[:, self.active[: weight.shape[1]]]
        written = self.written[: weight.shape[1], -n_rows:].flatten(1)
        if weight.requires_grad:
            written = written.clone()  # autograd keeps it, and later layers write to the buffer
        base = tail(self.base, n_rows)
        return torch.addmm(base.flatten(1), weight, written).view(-1, *base.shape[1:])


class _Probe(Probe):
    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.engine = engine
        self.streams: dict[int, Rows] = {}

    def read(self, site: Site, residual: Rows) -> Rows:
        if site[1] == "attention":
            self.streams[site[0]] = residual.detach()
            return residual
        return self.tap(site, residual.view_as(residual))  # this reader's share of the gradient

    def project(self, site: Site, x: Rows, y: Rows) -> Rows:
        return self.tap(site, self.engine.ungroup(y)) if site[1] in _QKV else y

    def gradients(self, metric: Tensor, again: bool) -> dict[Site, Float[Tensor, "row reader d"]]:
        return {
            site: self._through_norm(site, gradient[0]) if site[1] in _QKV else gradient[0, :, None]
            for site, gradient in super().gradients(metric, again).items()
        }

    def _through_norm(
        self, site: Site, gradient: Float[Tensor, "row head*d_head"]
    ) -> Float[Tensor, "row head d"]:
        """Carry each head's gradient back to the stream, apart from the other heads'."""
        engine, layer = self.engine, self.engine.layers[site[0]]
        heads = torch.arange(engine.shape.n_heads, device=engine.device)
        weight = _by_query_head(engine, layer.linears[site[1]].weight, heads)
        at_norm = gradient.unflatten(1, (-1, engine.d_head)).transpose(0, 1) @ weight
        copies = tail(self.streams[site[0]], len(gradient)).expand_as(at_norm).contiguous()
        normed = layer.attention_norm(copies.requires_grad_())
        return torch.autograd.grad(normed, copies, at_norm)[0].transpose(0, 1)
