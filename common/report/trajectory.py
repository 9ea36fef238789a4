"""Plain sentences on LLCs over training, and on a task beside a corpus."""

import numpy as np
import pandas as pd

from ..stats.chains import USABLE
from ..verdicts.answers import Tables
from .words import some


def sentences(tables: Tables) -> list[str]:
    says = {"10_trajectory": _over_training, "10_task_and_corpus": _side_by_side}
    return [text for stem, say in says.items() if stem in tables for text in say(tables[stem])]


def _over_training(table: pd.DataFrame) -> list[str]:
    names, good = table["checkpoint"].unique(), table[table["status"].isin(USABLE)]
    found = [
        f"Over {len(names)} checkpoints, {len(good)} of {len(table)} LLCs are usable; "
        "10_trajectory.csv has them all."
    ]
    first, last = (good[good["checkpoint"] == n].set_index("component") for n in names[[0, -1]])
    both = first.join(last.add_suffix("_last"), how="inner")
    changes = {
        "higher": both["llc_lo_last"] > both["llc_hi"],
        "lower": both["llc_hi_last"] < both["llc_lo"],
    }
    return found + [
        f"Clearly {word} at the last than at the first: {some(both.index[rows].tolist())}."
        for word, rows in changes.items()
        if rows.any()
    ]


def _side_by_side(table: pd.DataFrame) -> list[str]:
    """The two losses differ, so each LLC is held against the others on its own texts."""
    good = table[table[["task_status", "corpus_status"]].isin(USABLE).all(axis=1)]
    found = [
        f"{len(good)} of {len(table)} components have a usable LLC both on the task and on "
        f"{table['corpus'].iloc[0]}; 10_task_and_corpus.csv has them side by side."
    ]
    low = good[good["task_llc_over_cut_hi"] < 1]
    kinds = {
        "on both": low["corpus_llc_over_cut_hi"] < 1,
        "on the task, and clearly above it on the corpus": low["corpus_llc_over_cut_lo"] > 1,
    }
    return found + [
        f"Clearly below their cut {where}: {some(low['component'][rows].tolist())}."
        for where, rows in kinds.items()
        if np.any(rows)
    ]
