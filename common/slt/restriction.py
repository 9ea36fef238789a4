"""Which weights belong to a component, and how an offset to them enters the forward pass."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..components import Component
from ..engine.edits import Edit, Rows, Site
from ..engine.model import Engine


@dataclass(frozen=True)
class Block:
    """A rectangle of one linear layer's weight, with or without the bias of its rows."""

    site: Site
    rows: range
    columns: range
    bias: bool

    @property
    def sizes(self) -> list[int]:
        return [len(self.rows) * len(self.columns), len(self.rows) * self.bias]


def as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop)


def blocks(engine: Engine, components: Iterable[Component]) -> list[Block]:
    """Heads of one group share a key and a value head, which is counted once."""
    return list(dict.fromkeys(block for c in components for block in _blocks_of(engine, c)))


def n_params(restriction: Sequence[Block]) -> int:
    return sum(sum(block.sizes) for block in restriction)


def _blocks_of(engine: Engine, component: Component) -> Iterable[Block]:
    def head(index: int) -> range:
        return range(index * engine.d_head, (index + 1) * engine.d_head)

    kv_head = component.head * engine.n_kv_heads // engine.shape.n_heads
    for name, linear in engine.layers[component.layer].linears.items():
        site, bias = (component.layer, name), linear.bias is not None
        rows, columns = map(range, linear.weight.shape)
        in_attention = name in ("q", "k", "v", "o")
        if component.kind == "layer" or (component.kind == "mlp" and not in_attention):
            yield Block(site, rows, columns, bias)
        elif component.kind == "head" and name == "o":
            yield Block(site, rows, head(component.head), False)  # b_O belongs to no head
        elif component.kind == "head" and in_attention:
            yield Block(site, head(component.head if name == "q" else kv_head), columns, bias)


class Offsets(Edit):
    """Runs the model at w0 + w, where each row of the pack follows the w of its own chain."""

    def __init__(
        self,
        restriction: Sequence[Block],
        w: Float[Tensor, "chain weight"],
        chain_of: Int[Tensor, "row"],
    ) -> None:
        self.first_layer = min(block.site[0] for block in restriction)
        self.n_chains, self.chain_of = len(w), chain_of
        parts = iter(w.split([size for block in restriction for size in block.sizes], dim=1))
        self.offsets: dict[Site, list[tuple[Block, Tensor, Tensor]]] = {}
        for block in restriction:
            weight = next(parts).unflatten(1, (len(block.rows), len(block.columns)))
            self.offsets.setdefault(block.site, []).append((block, weight, next(parts)))

    def project(self, site: Site, x: Rows, y: Rows) -> Rows:
        if site not in self.offsets:
            return y
        x, y = x[0], y[0].clone()
        rows_of_chain, place_of_row = self._by_chain(len(x))
        inputs = x.index_select(0, rows_of_chain.flatten()).unflatten(0, rows_of_chain.shape)
        for block, weight, bias in self.offsets[site]:
            change = (weight @ inputs[..., as_slice(block.columns)].mT).mT
            if block.bias:
                change = change + bias[:, None]
            y[:, as_slice(block.rows)] += change.flatten(0, 1).index_select(0, place_of_row)
        return y[None]

    def _by_chain(self, n_rows: int) -> tuple[Int[Tensor, "chain place"], Int[Tensor, "row"]]:
        """Rows sorted into a padded grid, so that one batched product serves all chains."""
        chain = self.chain_of[-n_rows:]
        rows = torch.arange(n_rows, device=chain.device)
        place = torch.nn.functional.one_hot(chain, self.n_chains).cumsum(0)[rows, chain] - 1
        grid = rows.new_zeros(self.n_chains, int(place.max()) + 1)
        grid[chain, place] = rows
        return grid, chain * grid.shape[1] + place
