"""Units of work on the texts that an LLC is taken on: a task's prompts, or a corpus."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ...inputs import corpus
from ...inputs.corpus import Corpus, CorpusFile
from ...inputs.tokens import Encoder, first_token
from ...options import LLCOptions
from ...slt.texts import Data
from ...stats import intervals
from ...storage.units import Result
from ...work.runner import Runner
from ...work.units import Unit

log = logging.getLogger(__name__)


def unit(
    data: Data, name: str, function: Callable[..., Result], prompts: Sequence[int], **arguments: Any
) -> Unit:
    """On a task it is stored under these prompts, whatever else the pool holds."""
    prompts = [int(i) for i in prompts]
    if isinstance(data, Corpus):
        read: object = data.fingerprint, int(data.fold_of.max()), prompts
    else:
        read = [data.prompts[i].content for i in prompts]
    arguments |= {"task": data, "prompts": prompts}
    return Unit(f"{data.name}: {name}", function, arguments, {"task": None, "prompts": read})


def mean(data: Data, values: np.ndarray, prompts: Sequence[int]) -> intervals.Estimate:
    return intervals.mean(intervals.Sample(values, [data.families[i] for i in prompts]))


def chosen(data: Data) -> list[int]:
    """A task's discovery prompts, or the documents that set a component's coordinates and work."""
    return data.sample() if isinstance(data, Corpus) else data.discovery


def others(data: Data) -> list[int]:
    """As many that were not `chosen`, or else every other one of those that were."""
    used = chosen(data)
    rest = data.sample(len(used)) if isinstance(data, Corpus) else data.heldout[: data.n]
    return rest if len(rest) >= len(used) / (2 if isinstance(data, Corpus) else 1) else used[::2]


def load_corpus(file: CorpusFile, runner: Runner, options: LLCOptions) -> Corpus:
    engine, tokenizer = runner.engine, runner.model.tokenizer
    bos = None if options.no_bos else first_token(tokenizer, engine.anatomy.config)
    encoder = Encoder(tokenizer, bos, engine.n_ctx, engine.n_vocab)
    found = corpus.load(file, encoder, options.context, options.batch_size, str(options.scale))
    log.info(
        f"{found.name}: {found.n:,} of its {found.n_in_file:,} documents, with "
        f"{found.positions.sum():,} tokens to predict"
    )
    return found


def corpus_table(data: Corpus) -> pd.DataFrame:
    minibatches = int(data.fold_of.max()) + 1
    row = {"documents_in_file": data.n_in_file, "documents": data.n}
    row |= {"positions": int(data.positions.sum()), "context": data.context}
    return pd.DataFrame([row | {"batch_size": data.n / minibatches, "minibatches": minibatches}])
