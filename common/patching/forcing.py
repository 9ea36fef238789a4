"""Teacher forcing: answers of several tokens, as further answer rows behind their prompts.

A stem is what has been written of an answer before one of its tokens. Each distinct stem is one
row, whose logits predict that token. A prompt's own rows are there once, whatever the number of its
answers, and only attention sees the prompt again with each of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxtyping import Int
from torch import Tensor

from ..engine import packing
from ..engine.model import Engine
from ..engine.packing import Pack
from ..errors import AuditError
from ..inputs.task import Prompt, Tokens

Stems = Sequence[Tokens]  # those of one prompt, without the empty one

_GRID_COST = 0.25  # of a token that only attention sees, in usual rows


@dataclass(frozen=True, eq=False)
class Forced(Pack):
    """Its grid has a line for each longest stem. `members` and `lengths` are still the prompts'."""

    lines: list[tuple[int, Tokens]]  # a prompt, as a place in `members`, and a stem
    stems: list[tuple[int, Tokens]]  # the same for each answer row; the prompts' ends come first
    prompt_of_line: Int[Tensor, "line"]

    @property
    def prompt_of(self) -> Int[Tensor, "row"]:
        return self.prompt_of_line[self.cell_of // self.tokens.shape[1]]


def stems_of(pack: Pack) -> list[tuple[int, Tokens]]:
    """Each answer row's prompt and stem."""
    return pack.stems if isinstance(pack, Forced) else [(i, ()) for i in range(pack.n_answers)]


def continued(pack: Pack, sequences: Sequence[Tokens]) -> Sequence[Tokens]:
    """Other texts in the place of the pack's prompts, with the same answers appended."""
    if not isinstance(pack, Forced):
        return sequences
    return [sequences[prompt] + stem for prompt, stem in pack.lines]


def answer_packs(
    engine: Engine,
    prompts: Sequence[Prompt],
    settled: Sequence[int] | None = None,
    groups: Sequence[int] | None = None,
    cost: int = 1,
    sides: Sequence[str] = ("correct", "incorrect"),
) -> list[Pack]:
    """`Engine.packs` of the clean prompts, from which `Readout` can score these sides' answers."""
    stems = [prompt.stems(sides) for prompt in prompts]
    return packs(engine, [prompt.clean for prompt in prompts], stems, settled, groups, cost)


def packs(
    engine: Engine,
    sequences: Sequence[Tokens],
    stems: Sequence[Stems],
    settled: Sequence[int] | None = None,
    groups: Sequence[int] | None = None,
    cost: int = 1,
) -> list[Pack]:
    if not any(stems):
        return engine.packs(sequences, settled, groups, cost)
    plain = sum(map(len, sequences))
    whole = plain + sum(_added_cost(engine, len(s), own) for s, own in zip(sequences, stems))
    max_rows = max(1, int(engine.max_rows / cost * plain / whole))
    bare = packing.packs(sequences, max_rows, engine.device, settled, groups)
    found = [_grafted(pack, [stems[member] for member in pack.members]) for pack in bare]
    if (longest := max(pack.tokens.shape[1] for pack in found)) > engine.n_ctx:
        raise AuditError(
            f"with another prompt's answer appended, a donor has {longest:,} tokens, and the "
            f"model's context holds {engine.n_ctx:,}; leave out the longest prompts"
        )
    return found


def _added_cost(engine: Engine, length: int, stems: Stems) -> float:
    """In usual rows. An answer row also holds the vocabulary, a few times over as a row does."""
    vocabulary = 4 * engine.n_vocab / engine.anchor_bytes_per_row
    return len(stems) * (1 + vocabulary) + _GRID_COST * length * (len(_longest(stems)) - 1)


def _longest(stems: Stems) -> list[Tokens]:
    """The stems that no other continues."""
    inner = {stem[:-1] for stem in stems}
    return [stem for stem in ((), *stems) if stem not in inner]


def _grafted(pack: Pack, stems: Sequence[Stems]) -> Pack:
    if not any(stems):
        return pack
    lengths, texts, rows = (x.tolist() for x in (pack.lengths, pack.tokens, pack.row_of))
    lines = [(prompt, stem) for prompt, own in enumerate(stems) for stem in _longest(own)]
    width = max(lengths[prompt] + len(stem) for prompt, stem in lines)
    line_of = {prompt: line for line, (prompt, _) in enumerate(lines)}
    places = zip(pack.prompt_of.tolist(), pack.position_of.tolist())
    cell_of = [line_of[prompt] * width + position for prompt, position in places]
    added: dict[tuple[int, Tokens], int] = {}
    tokens, row_of = [], []
    for line, (prompt, stem) in enumerate(lines):
        n = lengths[prompt]
        steps = [(prompt, stem[:k]) for k in range(1, len(stem) + 1)]
        for position, step in enumerate(steps, n):
            if step not in added:
                added[step] = len(cell_of)
                cell_of.append(line * width + position)
        tokens.append((*texts[prompt][:n], *stem))
        row_of.append((*rows[prompt][:n], *(added[step] for step in steps)))
    tensor = pack.tokens.new_tensor
    return Forced(
        members=pack.members,
        n_live=pack.n_live + len(added),
        n_answers=pack.n_answers + len(added),
        tokens=tensor(packing.pad(tokens)),
        lengths=pack.lengths,
        row_of=tensor(packing.pad(row_of)),
        cell_of=tensor(cell_of),
        lines=lines,
        stems=[*stems_of(pack), *added],
        prompt_of_line=tensor([prompt for prompt, _ in lines]),
    )
