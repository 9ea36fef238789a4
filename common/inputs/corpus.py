"""A corpus: a file of documents, of which a seeded sample of bounded size is all that is kept."""

import heapq
import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import xxhash
from jaxtyping import Int

from ..errors import AuditError
from ..seeds import stream
from .documents import Document, documents_in
from .tokens import Encoder

log = logging.getLogger(__name__)

MOST_DOCUMENTS = 10_000
DEFAULT_CONTEXT = 128
_BATCH_POSITIONS = {
    "absolute": 120,
    "relative": 240,
}  # at least, in a minibatch of the default size
_SAMPLE_POSITIONS, _SAMPLE_DOCUMENTS = 4000, 16  # at least, in a `Corpus.sample`
_CHARACTERS = 32  # kept for each token of the context. Ordinary text needs about 4


@dataclass(frozen=True)
class CorpusFile:
    """A corpus as found on disk, which takes no model."""

    path: Path
    documents: list[Document]  # in the seeded order
    n_in_file: int


@dataclass(frozen=True, eq=False)
class Corpus:
    name: str
    documents: list[Int[np.ndarray, "token"]]  # in the seeded order
    fold_of: Int[np.ndarray, "document"]  # minibatches, of about equal numbers of positions
    n_in_file: int
    context: int

    @property
    def n(self) -> int:
        return len(self.documents)

    @property
    def families(self) -> range:
        """Documents count as independent of one another."""
        return range(self.n)

    @cached_property
    def positions(self) -> Int[np.ndarray, "document"]:
        """Those that have a next token."""
        return np.array([len(tokens) - 1 for tokens in self.documents])

    def sample(self, first: int = 0) -> list[int]:
        """Enough documents for a component's mean, covariance and work."""
        enough = np.searchsorted(self.positions[first:].cumsum(), _SAMPLE_POSITIONS) + 1
        return list(range(self.n)[first:][: max(int(enough), _SAMPLE_DOCUMENTS)])

    @cached_property
    def fingerprint(self) -> str:
        tokens = np.concatenate([[self.n], self.positions, *self.documents], dtype=np.int64)
        return xxhash.xxh3_128_hexdigest(tokens.tobytes())


def find(name: str, n: int | None, context: int | None, seed: int) -> CorpusFile:
    """One pass over the file. Each document draws a number, and the lowest n numbers stay."""
    path, rng, context = Path(name).expanduser(), stream(seed, "corpus"), context or DEFAULT_CONTEXT
    if not path.is_file():
        raise AuditError(f"there is no file {name!r} for --data")
    kept: list[tuple[float, int, Document]] = []
    count = 0
    for count, document in enumerate(documents_in(path), start=1):
        room = context * (_CHARACTERS if isinstance(document, str) else 1)
        add = heapq.heappush if len(kept) < (n or MOST_DOCUMENTS) else heapq.heappushpop
        add(kept, (-rng.random(), count, document[:room]))
    if count < (n or 2):
        purpose = f"for --n-prompts {n}" if n else "for an error bar"
        raise AuditError(
            f"{path} has {count} document(s), and {n or 2} are needed {purpose}; "
            "a document is a line or a row"
        )
    return CorpusFile(path, [document for *_, document in sorted(kept, reverse=True)], count)


def load(
    file: CorpusFile,
    encoder: Encoder,
    context: int | None,
    batch_size: int | None,
    scale: str = "absolute",
) -> Corpus:
    if context and context > encoder.n_ctx:
        raise AuditError(f"--context is {context:,}, and the model's holds {encoder.n_ctx:,}")
    context = context or min(DEFAULT_CONTEXT, encoder.n_ctx)
    every = (_tokens(document, encoder, file.path)[:context].copy() for document in file.documents)
    documents = [tokens for tokens in every if len(tokens) > 1]
    if len(documents) < 2:
        raise AuditError(f"{file.path} has fewer than 2 documents with a token to predict")
    if short := len(file.documents) - len(documents):
        log.warning(f"{file.path}: left out {short} document(s) with no token to predict")
    fold_of = _minibatches([len(tokens) - 1 for tokens in documents], batch_size, scale)
    return Corpus(file.path.name, documents, fold_of, file.n_in_file, context)


def _tokens(document: Document, encoder: Encoder, path: Path) -> Int[np.ndarray, "token"]:
    tokens = encoder.encode(document) if isinstance(document, str) else document
    if (highest := max(tokens, default=0)) >= encoder.n_vocab:
        raise AuditError(
            f"{path} has the token id {highest}, and the model's end at {encoder.n_vocab - 1}: "
            "it is from another tokenizer"
        )
    begun = encoder.bos is None or tokens[:1] == (encoder.bos,)
    return np.array(tokens if begun else (encoder.bos, *tokens), np.int32)


def _minibatches(
    positions: list[int], batch_size: int | None, scale: str
) -> Int[np.ndarray, "document"]:
    """Each document, the longest first, joins the minibatch with the fewest positions so far."""
    by_positions = sum(positions) // max(_BATCH_POSITIONS[scale], *positions)
    count = max(1, len(positions) // batch_size if batch_size else by_positions)
    if count < 8:  # fewer than the chains, which must then share them out evenly
        count = 2 ** (count.bit_length() - 1)
    loads, fold_of = [(0, fold) for fold in range(count)], np.zeros(len(positions), int)
    for index in np.argsort(-np.array(positions), kind="stable"):
        load, fold_of[index] = loads[0]
        heapq.heapreplace(loads, (load + positions[index], loads[0][1]))
    return fold_of
