"""Random gradients whose covariance is each component's Gauss-Newton matrix H.

With a cotangent v_i at each position i (see `cotangents.py`), g = sum_i J_i^T v_i is a draw from
N(0, H). One backward pass gives it for every component at once, and gives the sums over different
groups of prompts apart, as independent draws from their parts of H.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from ..components import Component
from ..engine.edits import Probe, Rows, Site
from ..engine.model import Engine
from ..inputs.task import Tokens
from .coordinates import whitened_blocks
from .cotangents import Cotangents, gaussian
from .restriction import Block, Owners, Restriction, as_slice, blocks, n_params
from .sgld import generator, normal
from .texts import Data, Texts, texts_of

# Gradients are folded to this length under random signs, which keeps their inner products up to
# noise. A prime, so that the fold does not line up with a weight's rows.
SKETCH = 4093


def gradient_grams(
    engine: Engine,
    task: Data,
    prompts: Sequence[int],
    components: Sequence[Component],
    scale: str,
    n_probes: int,
    n_groups: int,
    seed: int,
) -> dict[str, np.ndarray]:
    """`gram[component, draw, draw]` = g . g', and the chance that two weights share a bucket.

    Each probe gives `n_groups` draws in a row, scaled so that their mean covariance is H.
    """
    engine.cache.clear()  # the chains' clean runs, which would double the memory
    texts, sets = texts_of(task, prompts), [[c] for c in components]
    restrictions = restrictions_of(engine, texts.sequences, sets, scale)
    sizes = np.array([n_params(restriction) for restriction in restrictions])
    signs = normal((sizes.max(),), 1, generator(engine.device, seed, "signs")).sign()
    sketches = signs.new_zeros(len(sets), n_probes, n_groups, SKETCH, dtype=torch.bfloat16)
    group_of = np.arange(len(prompts)) % n_groups
    for probe, index, g in probes(engine, texts, group_of, restrictions, gaussian, n_probes, seed):
        folded = pad(g * signs[: g.shape[1]], (0, -g.shape[1] % SKETCH))
        sketches[index, probe] += folded.view(n_groups, -1, SKETCH).sum(1)
    draws = (sketch.flatten(0, 1).float() for sketch in sketches)
    grams = torch.stack([n_groups * g @ g.T for g in draws])
    return {
        "gram": grams.cpu().numpy(),
        "collisions": np.maximum(1 / SKETCH - 1 / sizes.clip(1), 0),
    }


def restrictions_of(
    engine: Engine, sequences: Sequence[Tokens], sets: Sequence[Sequence[Component]], scale: str
) -> list[list[Block]]:
    if scale == "relative":
        return whitened_blocks(engine, sequences, sets)
    return [blocks(engine, components) for components in sets]


@torch.enable_grad()
def probes(
    engine: Engine,
    texts: Texts,
    group_of: Int[np.ndarray, "prompt"],
    restrictions: Sequence[Restriction],
    cotangents: Cotangents,
    n_probes: int,
    seed: int,
) -> Iterator[tuple[int, int, Float[Tensor, "group weight"]]]:
    """Yields (probe, restriction, gradients), in parts that the caller adds up."""
    every = [block for restriction in restrictions for block in restriction]
    for pack in texts.packs(engine, group_of.tolist()) if every else []:
        run = engine.record(pack)
        groups = torch.as_tensor(group_of[pack.members], device=engine.device)[pack.prompt_of]
        probe = _BlockProbe(engine, every, groups, int(group_of.max()) + 1)
        hidden = engine.rerun(run, probe)
        for count, cotangent in enumerate(cotangents(engine, texts, run, n_probes, seed)):
            at_outputs = probe.gradients((hidden * cotangent).sum(), again=True)
            for index, restriction in enumerate(restrictions):
                if restriction:
                    parts = [probe.at_block(b, at_outputs[b.site]) for b in restriction]
                    yield count, index, torch.cat(parts, dim=1)


class _BlockProbe(Probe):
    def __init__(
        self, engine: Engine, every: Sequence[Block], group_of: Int[Tensor, "row"], n_groups: int
    ) -> None:
        super().__init__()
        self.engine, self.blocks, self.own_keys = engine, every, every[0].own_keys
        self.first_layer = min(block.site[0] for block in every)
        self.group_of, self.n_groups = group_of, n_groups
        self.groups: dict[int, Owners] = {}  # by the number of rows
        self.inputs: dict[object, Float[Tensor, "group place in"]] = {}

    def project(self, site: Site, x: Rows, y: Rows) -> Rows:
        # In every layer, so that one block's gradient does not depend on which others are probed.
        y, n_rows = (
            self.engine.ungroup(y) if self.own_keys and site[1] in ("k", "v") else y,
            y.shape[1],
        )
        here = [block for block in self.blocks if block.site == site]
        if n_rows not in self.groups:
            self.groups[n_rows] = Owners(self.group_of[-n_rows:], self.n_groups)
        for block in here:
            if (block.source, n_rows) not in self.inputs:
                inputs = block.inputs(x[0].detach(), y[0].detach()).to(self.engine.fast)
                self.inputs[block.source, n_rows] = self.groups[n_rows].to_grid(inputs)
        return self.tap(site, y) if here else y

    def at_block(self, block: Block, at_output: Rows) -> Float[Tensor, "group weight"]:
        gradient = block.pulled_back(at_output[0, :, as_slice(block.rows)]).to(self.engine.fast)
        inputs = self.inputs[block.source, len(gradient)]
        return (self.groups[len(gradient)].to_grid(gradient).mT @ inputs).flatten(1).float()
