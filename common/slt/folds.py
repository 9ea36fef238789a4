"""Minibatches, and the unperturbed runs that their losses are held against."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from ..engine.edits import Run
from ..engine.model import Engine
from ..engine.packing import Pack
from ..inputs.corpus import Corpus
from .posterior import Dealt
from .texts import Documents, Prompts, Texts


@dataclass(frozen=True)
class Batch:
    """One pack's share of a step."""

    texts: Texts
    run: Run
    indices: Int[np.ndarray, "member"]  # among all prompts or documents
    chain_of: Int[np.ndarray, "member"]


class Folds:
    """Prompts dealt into minibatches, with the unperturbed runs that all components share.

    A step uses every fold of one shift, so one pass serves as many chains as that has folds.
    """

    stride = 1

    def __init__(
        self, engine: Engine, texts: Prompts, fold_of: Int[np.ndarray, "prompt"], n_shifts: int = 1
    ) -> None:
        self.engine, self.n_shifts = engine, n_shifts
        self.fold_of, self.n_folds = fold_of, int(fold_of.max()) + 1
        self._shifts = [np.flatnonzero(fold_of % n_shifts == shift) for shift in range(n_shifts)]
        self._texts = [Prompts([texts.prompts[i] for i in own.tolist()]) for own in self._shifts]
        self._shift_of = {
            pack: shift
            for shift, own in enumerate(self._shifts)
            for pack in self._texts[shift].packs(engine, fold_of[own].tolist())
        }
        self.packs = list(self._shift_of)
        self._runs: dict[Pack, Run] = {}
        self._first_layer = -1

    def batches(self, dealt: Dealt, first_layer: int) -> Iterator[Batch]:
        shift, n_folds = dealt[0] % self.n_shifts, self.n_folds // self.n_shifts
        rounds = np.argsort(dealt, kind="stable").reshape(n_folds, -1).T  # [round, fold]
        for run in self.runs(first_layer, shift):
            members = self._shifts[shift][run.pack.members]
            places = self.fold_of[members] // self.n_shifts
            for chain_of_fold in rounds:
                yield Batch(self._texts[shift], run, members, chain_of_fold[places])

    def runs(self, first_layer: int, shift: int = 0) -> Iterator[Run]:
        """If not all of them fit, they keep only their upper layers, and serve no other layer."""
        tight = not self._fits(0).all()
        if tight and first_layer != self._first_layer:
            self._runs, self._first_layer = {}, first_layer
        for pack, fits in zip(self.packs, self._fits(first_layer)):
            if self._shift_of[pack] != shift:
                continue
            if pack not in self._runs:
                self._runs[pack] = self.engine.record(pack, anchors=fits)
                if tight:
                    self._runs[pack].trim(first_layer)
            yield self._runs[pack]
            if not fits:
                self._runs[pack].vocabulary.clear()

    def _fits(self, first_layer: int) -> np.ndarray:
        """Which packs have room for their anchors.

        Anchors buy speed, not accuracy. The others run in float32, and memory stays flat.
        """
        sizes = [self.engine.bytes_of_run(pack, first_layer) for pack in self.packs]
        return np.cumsum(sizes) <= self.engine.cache_bytes


class FreshFolds:
    """Minibatches that are run when they are dealt, and of which nothing is kept.

    With `apart`, no pack holds two chains' texts or more logits than a few of its usual rows.
    With a `stride`, each minibatch makes that many folds, which share out its positions.
    """

    n_shifts = 1

    def __init__(
        self,
        engine: Engine,
        source: Corpus | Prompts,
        fold_of: Int[np.ndarray, "text"],
        apart: bool = False,
        stride: int = 1,
    ) -> None:
        self.engine, self.source, self.apart, self.stride = engine, source, apart, stride
        self.fold_of, self.n_folds = fold_of, stride * (int(fold_of.max()) + 1)

    def batches(self, dealt: Dealt, first_layer: int) -> Iterator[Batch]:
        engine = self.engine
        chain_of, indices = np.nonzero(dealt[:, None] // self.stride == self.fold_of)
        vocabulary = 4 * engine.n_vocab // engine.anchor_bytes_per_row
        for own in np.unique(chain_of)[:, None] == chain_of if self.apart else [slice(None)]:
            texts = self._texts(indices[own], dealt[chain_of[own]])
            for pack in texts.packs(engine, chain_of[own].tolist(), 1 + vocabulary * self.apart):
                run = engine.record(pack, anchors=not self.apart, rough=not self.apart)
                run.trim(first_layer)
                yield Batch(texts, run, indices[own][pack.members], chain_of[own][pack.members])

    def _texts(self, indices: np.ndarray, folds: np.ndarray) -> Texts:
        if isinstance(self.source, Prompts):
            return Prompts([self.source.prompts[i] for i in indices])
        documents, mean = [self.source.documents[i] for i in indices], self.source.positions.mean()
        return Documents(documents, mean, self.stride, ((indices + folds) % self.stride).tolist())
