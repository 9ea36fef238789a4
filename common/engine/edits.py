"""What a forward pass takes and leaves: an intervention, and the record of an unedited run."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor

from .linear import Anchor
from .packing import Pack

Site = tuple[int, str]  # a layer, and a place in it
Rows = Float[Tensor, "run row d"]


def tail(x: Float[Tensor, "... row d"], n_rows: int) -> Float[Tensor, "... row d"]:
    """The live rows, or the answer rows. An axis of length 1 is left to broadcast."""
    return x if x.shape[-2] <= n_rows else x[..., -n_rows:, :]


class Edit:
    """An intervention. Each method returns its last argument, changed or not.

    Tensors hold several runs of one pack's live rows. From the last attention on, only answer rows.
    """

    first_layer = 0  # everything below it is as in the run that the edit is made around
    replaced: Mapping[Site, Rows] = {}  # `heads` and `mlp` outputs that need not be computed

    def read(self, site: Site, residual: Rows) -> Rows:
        """The stream as the `attention`, the `mlp` or the `logits` read it."""
        return residual

    def project(self, site: Site, x: Rows, y: Rows) -> Rows:
        """The output y of the linear layer `q`, `k`, `v`, `o`, `gate`, `in` or `out`."""
        return y

    def write(self, site: Site, output: Rows) -> Rows:
        """What the `heads` (side by side, before W_O) or the `mlp` put out."""
        return output


class Probe(Edit):
    """An edit that changes nothing, and takes gradients at the tensors that it taps."""

    def __init__(self) -> None:
        self.taps: dict[Site, Rows] = {}

    def tap(self, site: Site, x: Rows) -> Rows:
        self.taps[site] = x if x.requires_grad else x.detach().requires_grad_()
        return self.taps[site]

    def gradients(self, metric: Tensor, again: bool) -> dict[Site, Tensor]:
        found = torch.autograd.grad(metric, list(self.taps.values()), retain_graph=again)
        return dict(zip(self.taps, found))


@dataclass
class Run:
    """An unedited pass, which edited passes start from and are computed around."""

    pack: Pack
    rough: bool = False  # see `Engine.record`. Otherwise it is in float32
    residuals: dict[int, Rows] = field(default_factory=dict)  # entering a layer, or the logits
    outputs: dict[Site, Rows] = field(default_factory=dict)  # of `input`, `heads` and `mlp`
    anchors: dict[Site, Anchor] = field(default_factory=dict)
    settled: dict[Site, Rows] = field(default_factory=dict)  # `k` and `v` of the rows left out
    hidden: Float[Tensor, "1 answer d"] = field(init=False)
    # Logits and what follows from them, kept once asked for.
    vocabulary: dict[str, Float[Tensor, "1 answer vocab"]] = field(default_factory=dict)

    def at(self, answers: Tensor | slice) -> "Run":
        """Of some answer rows, and good only for reading their logits."""
        part = Run(self.pack, self.rough)
        part.hidden = self.hidden[:, answers]
        return part

    def trim(self, first_layer: int) -> None:
        """Keep only what a pass from `first_layer` needs."""
        self.residuals, self.outputs = {first_layer: self.residuals[first_layer]}, {}
        self.anchors = {site: pair for site, pair in self.anchors.items() if site[0] >= first_layer}


class Recorder(Edit):
    def __init__(self, run: Run, anchors: bool) -> None:
        self.run, self.anchors, self.n_live = run, anchors, run.pack.n_live

    def read(self, site: Site, residual: Rows) -> Rows:
        if site == (0, "attention"):
            self.write((0, "input"), residual)
        if site[1] != "mlp":
            self.run.residuals[site[0]] = tail(residual, self.n_live)
        return residual

    def project(self, site: Site, x: Rows, y: Rows) -> Rows:
        if self.anchors:
            self.run.anchors[site] = tail(x, self.n_live), tail(y, self.n_live)
        if site[1] in ("k", "v") and y.shape[1] > self.n_live:
            self.run.settled[site] = y[:, : -self.n_live]
        return y

    def write(self, site: Site, output: Rows) -> Rows:
        self.run.outputs[site] = tail(output, self.n_live)
        return output
