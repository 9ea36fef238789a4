"""What the chains move, and how an offset enters the forward pass.

On either scale a block adds `outputs(Xi @ inputs)` to some outputs of one linear layer, for a
matrix Xi that the chains own. Here Xi is an offset to the weights themselves, which is the absolute
scale. `coordinates.py` has the relative one.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from ..components import Component
from ..engine.edits import Edit, Rows, Site
from ..engine.model import Engine

ATTENTION = "q", "k", "v", "o"


@dataclass(frozen=True)
class Block:
    """A rectangle of one linear layer's weight, with or without the bias of its rows."""

    site: Site
    rows: range
    columns: range
    bias: bool

    own_keys = False  # whether `rows` count each query head's keys and values apart

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns) + self.bias

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def source(self) -> object:
        """Equal for blocks whose `inputs` are."""
        return self.site, self.columns, self.bias

    def inputs(self, x: Float[Tensor, "row in"], y: Float[Tensor, "row out"]) -> Tensor:
        return pad(x[:, as_slice(self.columns)], (0, int(self.bias)), value=1)

    def outputs(self, change: Tensor) -> Tensor:
        return change

    def pulled_back(self, gradient: Tensor) -> Tensor:
        """The transpose of `outputs`."""
        return gradient


Restriction = Sequence[Block]


def as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop)


def head_rows(engine: Engine, head: int) -> range:
    return range(head * engine.d_head, (head + 1) * engine.d_head)


def blocks(engine: Engine, components: Iterable[Component]) -> list[Block]:
    """Heads of one group share a key and a value head, which is counted once."""
    return list(dict.fromkeys(block for c in components for block in _blocks_of(engine, c)))


def n_params(restriction: Restriction) -> int:
    return sum(block.size for block in restriction)


def _blocks_of(engine: Engine, component: Component) -> Iterator[Block]:
    kv_head = component.head * engine.n_kv_heads // engine.shape.n_heads
    for name, linear in engine.layers[component.layer].linears.items():
        site, bias = (component.layer, name), linear.bias is not None
        rows, columns = map(range, linear.weight.shape)
        if component.kind == "layer" or (component.kind == "mlp" and name not in ATTENTION):
            yield Block(site, rows, columns, bias)
        elif name not in list(component.projections):
            continue
        elif name == "o":  # b_O belongs to no head
            yield Block(site, rows, head_rows(engine, component.head), False)
        else:
            head = component.head if name == "q" else kv_head
            yield Block(site, head_rows(engine, head), columns, bias)


class Owners:
    """Rows sorted by their owner into a padded grid, so that one batched product serves all."""

    def __init__(self, owner_of: Int[Tensor, "row"], count: int) -> None:
        rows = torch.arange(len(owner_of), device=owner_of.device)
        place = torch.nn.functional.one_hot(owner_of, count).cumsum(0)[rows, owner_of] - 1
        self.grid = rows.new_full((count, int(place.max()) + 1), len(rows))
        self.grid[owner_of, place] = rows
        self.cell_of = owner_of * self.grid.shape[1] + place

    def to_grid(self, x: Float[Tensor, "row d"]) -> Float[Tensor, "owner place d"]:
        return (
            pad(x, (0, 0, 0, 1)).index_select(0, self.grid.flatten()).unflatten(0, self.grid.shape)
        )

    def to_rows(self, x: Float[Tensor, "owner place d"]) -> Float[Tensor, "row d"]:
        return x.flatten(0, 1).index_select(0, self.cell_of)


class Offsets(Edit):
    """Runs the model at w0 + w, where each row of the pack follows the w of its own chain."""

    def __init__(
        self,
        engine: Engine,
        restriction: Restriction,
        w: Float[Tensor, "chain weight"],
        chain_of: Int[Tensor, "row"],
    ) -> None:
        self.first_layer = min(block.site[0] for block in restriction)
        self.engine = engine
        self.chains = cache(lambda n_rows: Owners(chain_of[-n_rows:], len(w)))
        # Where each query head has to get a key and a value of its own.
        layers = {b.site[0] for b in restriction if b.own_keys and b.site[1] in ("k", "v")}
        self.ungrouped = {(layer, name) for layer in layers for name in "kv"}
        self.offsets: dict[Site, list[tuple[Block, Tensor]]] = {}
        for block, part in zip(restriction, w.split([b.size for b in restriction], dim=1)):
            self.offsets.setdefault(block.site, []).append((block, part.unflatten(1, block.shape)))

    def project(self, site: Site, x: Rows, y: Rows) -> Rows:
        y = self.engine.ungroup(y) if site in self.ungrouped else y
        if site not in self.offsets:
            return y
        chains, moved = self.chains(y.shape[1]), y[0].clone()
        for block, xi in self.offsets[site]:
            change = (xi @ chains.to_grid(block.inputs(x[0], y[0])).mT).mT
            moved[:, as_slice(block.rows)] += block.outputs(chains.to_rows(change))
        return moved[None]
