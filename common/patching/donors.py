"""The values that ablated components take, row by row."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..engine.edits import Rows, Run, Site
from ..engine.model import Engine
from ..engine.packing import Pack
from ..inputs.task import Prompt, Task, Tokens
from . import alignment, forcing
from .ablations import Setting
from .recent import nbytes, recall

Profile = dict[Site, Float[Tensor, "slot d"]]

# What is kept from one unit to the next: for each kept pack, and in all.
_ABLATED_BYTES, _PROFILE_BYTES = 3 << 24, 1 << 29


@dataclass
class Ablated:
    engine: Engine
    outputs: dict[Site, Rows]

    @cached_property
    def streams(self) -> dict[Site, Rows]:
        """The residual stream that each reader sees when every writer is ablated."""
        return self.engine.streams(self.outputs)


@dataclass
class Batch:
    """One pack of a task's prompts, with its clean run."""

    engine: Engine
    task: Task
    indices: list[int]
    run: Run
    key: Hashable  # all that decides the run

    @property
    def prompts(self) -> list[Prompt]:
        return [self.task.prompts[i] for i in self.indices]

    def ablated(self, setting: Setting) -> Ablated:
        donors = [setting.donors(self.task, i) for i in self.indices]
        key, make = (self.key, *map(tuple, donors)), partial(self._outputs, donors)
        size, budget = nbytes(self.run.outputs), self.engine.kept_packs * _ABLATED_BYTES
        return Ablated(self.engine, recall(self.engine, "ablated", key, make, size, budget))

    @torch.no_grad()
    def _outputs(self, donors: list[list[Tokens]]) -> dict[Site, Rows]:
        """A donor goes on with the same answers as its prompt."""
        pack, clean = self.run.pack, [prompt.clean for prompt in self.prompts]
        twins = [_twin(own, theirs) for own, theirs in zip(clean, donors)]
        outputs = self.run.outputs
        if any(twins):
            # A lone donor of equal length fits this pack, so it can run around the clean run.
            texts = forcing.continued(pack, [twin or own for twin, own in zip(twins, clean)])
            outputs = self.engine.outputs_on(self.run, texts)
        if not all(twins):
            outputs = {site: values.clone() for site, values in outputs.items()}
            for prompt in (i for i, twin in enumerate(twins) if not twin):
                self._lend(outputs, prompt, donors)
        return outputs

    def _lend(self, outputs: dict[Site, Rows], prompt: int, donors: list[list[Tokens]]) -> None:
        """Overwrites one prompt's rows. All that have its donors share one profile."""
        pack, own = self.run.pack, donors[prompt]
        rows = (pack.prompt_of == prompt).nonzero()[:, 0]
        if own:
            wanted = {stem for i, stem in forcing.stems_of(pack) if stem and donors[i] == own}
            stems, start = tuple(sorted(wanted)), alignment.start(self.prompts[prompt], own)
            profile = _profile(self.engine, tuple(own), stems)
            slots = _slots(pack, max(map(len, own)), start, stems)[rows]
        for site, values in outputs.items():
            here = rows - (pack.n_rows - values.shape[1])
            kept = here >= 0
            values[0, here[kept]] = profile[site][slots[kept]] if own else 0.0


def batches(
    engine: Engine,
    task: Task,
    indices: Sequence[int],
    settings: Sequence[Setting],
    cost: int,
    keep: bool = False,
) -> Iterator[Batch]:
    """Up to where a prompt and its donor first differ, an ablation changes nothing."""
    prompts = [task.prompts[i] for i in indices]
    settled = [min(_settled(task.prompts[i], s.donors(task, i)) for s in settings) for i in indices]
    budget = engine.kept_packs * engine.max_rows * engine.anchor_bytes_per_row
    budget = min(budget, engine.cache_bytes)
    for pack in forcing.answer_packs(engine, prompts, settled, cost=cost):
        key = tuple((m, prompts[m].clean, settled[m], *prompts[m].stems()) for m in pack.members)
        size = engine.bytes_of_run(pack)
        run = recall(engine, "clean runs", key, partial(engine.record, pack), size, budget)
        yield Batch(engine, task, [indices[m] for m in pack.members], run, key)
        if size > budget and not keep:
            run.anchors.clear()  # before the next are made: the caller still holds these


def _settled(prompt: Prompt, donors: list[Tokens]) -> int:
    if alignment.is_own(prompt, donors):
        return min(alignment.shared(prompt.clean, donors[0]), alignment.start(prompt, donors))
    return alignment.shared(prompt.clean, _twin(prompt.clean, donors))


def _twin(clean: Tokens, donors: list[Tokens]) -> Tokens:
    return donors[0] if len(donors) == 1 and len(donors[0]) == len(clean) else ()


def _slots(pack: Pack, width: int, start: int, stems: Sequence[Tokens]) -> Int[Tensor, "row"]:
    """Where each row is in a profile: the donors' `width` positions, and then one for each stem."""
    slots = alignment.lent_at(pack.position_of, pack.lengths[pack.prompt_of], width, start)
    after = {stem: slot for slot, stem in enumerate(stems, width)}
    ends = [after.get(stem, width - 1) for _, stem in forcing.stems_of(pack)]
    slots[-len(ends) :] = slots.new_tensor(ends)
    return slots


def _profile(engine: Engine, donors: tuple[Tokens, ...], stems: tuple[Tokens, ...]) -> Profile:
    """The donors' mean outputs. A slot's mean is over the donors that reach it."""
    width = max(map(len, donors))
    n_slots = width + len(stems)

    def make() -> Profile:
        sums: Profile = {}
        counts = {}
        for pack in forcing.packs(engine, donors, [stems] * len(donors), [0] * len(donors)):
            slots = _slots(pack, width, min(1, width - 1), stems)
            for site, (values,) in engine.record(pack, anchors=False).outputs.items():
                if site not in sums:
                    sums[site] = values.new_zeros(n_slots, values.shape[-1])
                    counts[site] = values.new_zeros(n_slots)
                sums[site].index_add_(0, slots[-len(values) :], values)
                counts[site] += slots[-len(values) :].bincount(minlength=n_slots)
        return {site: sums[site] / counts[site].clamp(min=1)[:, None] for site in sums}

    shape = engine.shape
    size = 4 * n_slots * shape.n_layers * (shape.n_heads * engine.d_head + shape.d_model)
    return recall(engine, "profiles", (donors, stems), make, size, _PROFILE_BYTES)
