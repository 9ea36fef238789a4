"""All that the scripts measured of each component, in one table."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from .. import components
from ..options.shared import EFFECT_METHODS
from ..stats.chains import USABLE
from ..storage.runs import StoredRun
from ..storage.tables import to_csv
from ..verdicts.evidence import Evidence
from .words import label, number

ESTIMATES = "effect", "effect_exact", "llc", "llc_over_cut", "cv_normalized", "frequency"
_ENDS = "", "_lo", "_hi"
# The first table that has a component gives its effect.
EFFECTS = "29_hyperparam_sensitivity", "35_components", "10_spectrum"


@dataclass(frozen=True)
class Members:
    """The circuit first, by |effect|. With its edges come the nodes at their ends."""

    table: pd.DataFrame
    method: str  # of the column `effect`
    scale: str  # of the LLC
    roles: list[str]  # all that are known for the task

    @property
    def titles(self) -> dict[str, str]:
        """The columns that hold anything."""
        own = {"effect": f"effect ({self.method})", "llc": f"LLC ({self.scale})"}
        names = ["component", "role", *ESTIMATES, "reading"]
        filled = (self.table[names].notna() & self.table[names].astype(str).ne("")).any()
        return {name: own.get(name, label(name)) for name in names if filled[name]}

    @property
    def csv(self) -> str:
        labels = {"effect_method": self.method, "scale": self.scale}
        return to_csv(self.table.drop(columns="is_edge").assign(**labels))

    @property
    def notes(self) -> str:
        notes = {
            "effect": "An effect is the fall in the metric when the component is ablated, so "
            "positive helps.",
            "effect_exact": "The exact effect ablates the component alone.",
            "llc_over_cut": "Above 1, LLC / cut is high.",
            "cv_normalized": "The CV is that of the normalized effect across settings.",
            "frequency": "Frequency is the share of rediscoveries that select the component.",
            "reading": "A reading with a question mark is doubtful.",
        }
        return " ".join(note for name, note in notes.items() if name in self.titles)


def run_of(evidence: Evidence, stem: str) -> StoredRun:
    return next(r for r in evidence.runs.values() if r.tables.get(stem) is evidence.measured[stem])


def effect_method(evidence: Evidence, stem: str) -> str:
    """How this table's `effect` was measured. Another method stands in for one that has none."""
    run = run_of(evidence, stem)
    method = run.manifest["options"]["method"]
    if method == "mask" and run.manifest["format"] == 1:
        other = "exact" if evidence.claim.metric == "kl" else "ap"
        return "ig" if evidence.claim.corruption else other
    return method if method in EFFECT_METHODS else "ig-gates"


def circuit_of(evidence: Evidence) -> list[str]:
    """Without positions."""
    summary = evidence.tables.get("circuit_summary")
    spelled = [] if summary is None else summary["components"].iloc[0].split()
    return list(dict.fromkeys(name.partition("@")[0] for name in spelled))


def members(evidence: Evidence) -> Members:
    tables, circuit, roles = evidence.tables, circuit_of(evidence), evidence.last.manifest["roles"]
    inside = list(dict.fromkeys(circuit + components.touched(circuit)))
    stems = [stem for stem in EFFECTS if "effect" in tables.get(stem, ())]
    methods = {stem: effect_method(evidence, stem) for stem in stems}
    method = next(iter(methods.values()), "")
    llc = tables.get("10_llc")
    if llc is not None:
        llc = llc.mask(
            ~llc["status"].isin(USABLE).to_numpy()[:, None] & llc.columns.str.startswith("llc")
        )
    variation = [tables.get(stem) for stem in ("29_hyperparam_sensitivity", "29_nodes")]
    reading = tables.get("reading")
    sources: dict[str, list[pd.DataFrame | None]] = {
        "effect": [tables[stem] for stem in stems if methods[stem] == method],
        "effect_exact": variation,
        "llc": [llc],
        "llc_over_cut": [reading, llc],  # the reading's cut may be the user's
        "cv_normalized": variation,
        "frequency": [tables.get("35_components")],
    }
    table = pd.concat([_estimate(name, each, inside) for name, each in sources.items()], axis=1)
    table = table.reindex(list(dict.fromkeys([*inside, *table.index])))
    table = table.assign(
        in_circuit=table.index.isin(inside),
        is_edge=["->" in name for name in table.index],
        role=[roles.get(name, "") for name in table.index],
        reading=_readings(reading, llc).reindex(table.index, fill_value=""),
        reason="" if reading is None else reading.set_index("component")["reason"],
        size=table["effect"].abs(),
    )
    table = table.sort_values(["in_circuit", "is_edge", "size"], ascending=False, kind="stable")
    table = table.drop(columns="size").fillna({"reason": ""}).reset_index(names="component")
    return Members(table, method, "" if llc is None else llc["scale"].iloc[0], list(roles.values()))


def _estimate(name: str, tables: list[pd.DataFrame | None], inside: list[str]) -> pd.DataFrame:
    """By component. Edges outside the circuit are too many to list."""
    columns = [name + end for end in _ENDS]
    frames = [pd.DataFrame(columns=columns, dtype=float)]
    for table in (t.set_index("component") for t in tables if t is not None and name in t):
        table = table[table.index.isin(inside) | ~table.index.str.contains("->")]
        if columns[1] not in table:
            value, margin = table[name], 1.96 * table[f"{name}_se"]
            ends = value - margin, value + margin
            if name == "llc_over_cut":  # a ratio's interval is on the logarithm
                ends = value / np.exp(margin / value), value * np.exp(margin / value)
            table = table.assign(**dict(zip(columns[1:], ends)))
        frames.append(table[columns].dropna(subset=name))
    found = pd.concat(frames)
    return found[~found.index.duplicated()]


def _readings(reading: pd.DataFrame | None, llc: pd.DataFrame | None) -> pd.Series:
    """Or else, what is wrong with the LLC. A flag on a usable LLC stands beside its reading."""
    found = {}
    if llc is not None:
        found = {c: f"LLC {s}" for c, s in zip(llc["component"], llc["status"]) if s != "ok"}
    if reading is not None:
        for row in reading[reading["reading"] != ""].to_dict("records"):
            flagged = f" ({found[row['component']]})" if row["component"] in found else ""
            found[row["component"]] = row["reading"] + "?" * row["doubtful"] + flagged
    return pd.Series(found, dtype=str)


def rounded(row: dict[str, float], name: str) -> tuple[str, str, str]:
    """An estimate, and the ends of its interval to as many decimals."""
    value = number(row[name])
    if name in ("llc_over_cut", "cv_normalized", "frequency") and abs(row[name]) < 10:
        value = f"{row[name]:.2f}"
    decimals = len(value.partition(".")[2])
    lo, hi = (
        f"{end:z.{decimals}f}" if np.isfinite(end) else number(end)
        for end in (row[f"{name}_lo"], row[f"{name}_hi"])
    )
    return value, lo, hi
