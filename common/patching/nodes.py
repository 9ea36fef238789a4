"""Patching and attribution where components are heads, or heads and MLPs."""

import torch
from jaxtyping import Float
from torch import Tensor

from ..engine.edits import Edit, Probe, Rows, Site, tail
from ..engine.model import Engine
from .donors import Ablated


class NodeLevel:
    row_cost = 1
    batches_circuits = True

    def __init__(self, engine: Engine, mlps: bool) -> None:
        widths = {"heads": engine.shape.n_heads} | (
            {"mlp": 1} if mlps and engine.shape.mlps else {}
        )
        layers = range(engine.shape.n_layers)
        self.widths = {(layer, kind): width for layer in layers for kind, width in widths.items()}
        self.n_layers = engine.shape.n_layers

    def patch(self, keep: Float[Tensor, "run row component"], ablated: Ablated) -> Edit:
        """Each output becomes keep * its own value + (1 - keep) * its ablated value."""
        by_site = zip(self.widths, keep.split(list(self.widths.values()), dim=-1))
        return _Patch({s: k for s, k in by_site if (k != 1).any()}, ablated, self.n_layers)

    def probe(self) -> Probe:
        return _Probe(self.widths)

    def scores(
        self,
        gradients: dict[Site, Tensor],
        differences: dict[Site, Rows],
        outputs: dict[Site, Rows] | None = None,
        tangent: bool = False,
    ) -> list[Float[Tensor, "row component"]]:
        """(a_clean - a_ablated) . grad m, one block of components after another."""
        return [
            (gradients[site] * differences[site])[0].unflatten(-1, (width, -1)).sum(-1)
            for site, width in self.widths.items()
        ]


class _Patch(Edit):
    def __init__(self, keep: dict[Site, Tensor], ablated: Ablated, n_layers: int) -> None:
        self.keep, self.ablated = keep, ablated
        self.first_layer = min((layer for layer, _ in keep), default=n_layers)
        dropped = (site for site, k in keep.items() if not (k.requires_grad or k.any()))
        self.replaced = {site: ablated.outputs[site] for site in dropped}

    def write(self, site: Site, output: Rows) -> Rows:
        if site not in self.keep:
            return output
        keep, ablated = (tail(x[site], output.shape[1]) for x in (self.keep, self.ablated.outputs))
        ends = (x.unflatten(-1, (keep.shape[2], -1)) for x in (ablated, output))
        return torch.lerp(next(ends), next(ends), keep[..., None]).flatten(2)


class _Probe(Probe):
    def __init__(self, sites: dict[Site, int]) -> None:
        super().__init__()
        self.sites = sites

    def write(self, site: Site, output: Rows) -> Rows:
        return self.tap(site, output) if site in self.sites else output
