"""Layer-by-head maps, with the circuit outlined, and the core of an edge circuit."""

from collections.abc import Iterator
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from ... import components
from ...stats.chains import USABLE
from ..verdicts import Tables
from .style import Figure, colours, hover

_MOST_EDGES = 60


def figures(tables: Tables, shape: dict[str, Any]) -> Iterator[Figure]:
    llc = tables.get("10_llc")
    variation = tables.get("29_nodes", tables.get("29_hyperparam_sensitivity"))
    frequency = tables.get("35_components")
    by_node = [tables.get(s) for s in ("29_hyperparam_sensitivity", "10_spectrum", "35_components")]
    effects = next((t for t in by_node if t is not None and not _of_edges(t)), None)
    if frequency is not None and _of_edges(frequency):
        yield from _edge_core(frequency)
        frequency = _by_writer(frequency)
    members = set()
    if "circuit_summary" in tables:
        names = tables["circuit_summary"]["components"].iloc[0].split()
        members = set(components.touched([name.partition("@")[0] for name in names]))
    log = {"type": "log", "scheme": "viridis", "reverse": True}
    maps: list[tuple[pd.DataFrame | None, str, str, str, dict[str, Any]]] = [
        (
            effects,
            "effect",
            "Effect",
            "Positive helps the task.",
            {"scheme": "redblue", "type": "sqrt"},
        ),
        (
            llc if llc is None else llc[llc["status"].isin(USABLE)],
            "llc",
            "LLC",
            "Grey: not sampled, or failed.",
            log,
        ),
        (
            tables.get("10_spectrum"),
            "effective_rank",
            "Effective rank",
            "tr(H)² / tr(H²).",
            log,
        ),
        (
            variation,
            "cv_normalized",
            "CV",
            "Grey: no clear effect.",
            log | {"domain": [0.1, 10], "clamp": True},
        ),
        (
            frequency,
            "frequency",
            "Selection frequency",
            "Over all subsets.",
            {"scheme": "blues", "domain": [0, 1]},
        ),
    ]
    for table, column, title, caption, scale in maps:
        if table is not None and table[column].notna().any():
            chart = _map(table, column, scale, members, shape)
            yield Figure(f"map_{column}", title, f"{caption} The circuit is outlined.", chart)


def _of_edges(table: pd.DataFrame) -> bool:
    return "->" in table["component"].iloc[0]


def _by_writer(edges: pd.DataFrame) -> pd.DataFrame:
    """A node counts as selected as often as its most frequent outgoing edge."""
    writer = edges["component"].str.partition("->")[0]
    best = edges.loc[edges[writer != "input"].groupby(writer)["frequency"].idxmax()]
    return best.assign(component=[components.ends(edge)[0] for edge in best["component"]])


def _map(
    table: pd.DataFrame,
    column: str,
    scale: dict[str, Any],
    members: set[str],
    shape: dict[str, Any],
) -> Any:
    mlps = bool(table["component"].str.endswith("MLP").any())
    nodes = components.nodes(components.Shape(**shape), mlps)
    grid = pd.DataFrame(
        {
            "component": list(map(str, nodes)),
            "layer": [node.layer for node in nodes],
            "head": ["MLP" if node.kind == "mlp" else str(node.head) for node in nodes],
        }
    )
    columns = [name for name in (column, f"{column}_se") if name in table]
    details = grid[["component"]].merge(table[["component", *columns]], how="left")
    grid = grid.merge(details).assign(in_circuit=grid["component"].isin(members))
    if scale.get("type") == "log":
        grid[column] = grid[column].where(grid[column] > 0)
    if column == "effect":
        scale = scale | {"domain": [-grid[column].abs().max(), 0, grid[column].abs().max()]}
    cell = int(np.clip(250 // max(shape["n_layers"], shape["n_heads"]), 13, 22))
    axis = alt.Axis(labelAngle=0, labelFontSize=9, ticks=False, domain=False, grid=False)
    base = alt.Chart(grid).encode(
        x=alt.X("head:O", sort=grid["head"].unique().tolist(), axis=axis),
        y=alt.Y("layer:O", axis=axis),
    )
    legend = alt.Legend(title=None, format=".2~r", gradientLength=150, tickCount=4)
    return alt.layer(
        base.mark_rect(color="#e6e6e6"),
        base.transform_filter(f"isValid(datum.{column})")
        .mark_rect()
        .encode(
            color=alt.Color(f"{column}:Q", scale=alt.Scale(**scale), legend=legend),
            tooltip=hover(details),
        ),
        base.transform_filter("datum.in_circuit").mark_rect(
            fill=None, stroke="white", strokeWidth=3
        ),
        base.transform_filter("datum.in_circuit").mark_rect(
            fill=None, stroke="black", strokeWidth=1.5
        ),
    ).properties(width=cell * grid["head"].nunique(), height=cell * shape["n_layers"])


def _edge_core(table: pd.DataFrame) -> Iterator[Figure]:
    core = table[table["in_core"]]
    if core.empty:
        return
    shown = core.loc[
        core["effect"].abs().nlargest(_MOST_EDGES).index, ["component", "effect", "frequency"]
    ]
    ends = [components.ends(edge) for edge in shown["component"]]
    places = _layout(ends)
    reads = (
        shown["component"].str.extract(r"<(\w)>")[0].map({"q": "query", "k": "key", "v": "value"})
    )
    edges = shown.assign(into=reads.fillna("MLP or logits"), strength=shown["effect"].abs())
    # Side by side, as two heads can be joined by their query, key and value at once.
    shift = reads.map({"query": -0.012, "value": 0.012}).fillna(0).to_numpy()
    for suffix, names in zip(("", "2"), zip(*ends)):
        edges[[f"x{suffix}", f"y{suffix}"]] = places.loc[list(names), ["x", "y"]].to_numpy()
    edges["x2"] += shift
    x = alt.X("x:Q", axis=None, scale=alt.Scale(domain=[0, 1]))
    y = alt.Y("y:Q", axis=None, scale=alt.Scale(nice=False, padding=14))
    lines = alt.Chart(edges.assign(sign=np.where(edges["effect"] > 0, "helps", "hurts"))).mark_rule(
        opacity=0.75
    )
    dash = alt.Scale(domain=["helps", "hurts"], range=[[1, 0], [5, 3]])
    nodes = alt.Chart(places.reset_index(names="node")).encode(x=x, y=y)
    chart = alt.layer(
        lines.encode(
            x=x,
            y=y,
            x2="x2:Q",
            y2="y2:Q",
            color=colours("into", ["query", "key", "value", "MLP or logits"], title="into"),
            strokeWidth=alt.StrokeWidth(
                "strength:Q", title="|effect|", scale=alt.Scale(range=[0.7, 6])
            ),
            strokeDash=alt.StrokeDash("sign:N", scale=dash, title=None),
            tooltip=hover(shown),
        ),
        nodes.mark_rect(width=48, height=17, cornerRadius=4, fill="white", stroke="#444444"),
        nodes.mark_text(fontSize=10).encode(text="node:N"),
    ).properties(width=680, height=42 * int(places["y"].max() + 1))
    caption = (
        f"The {len(shown)} strongest of the {len(core)} edges that 90% of subsets select. "
        f"Information flows upwards."
    )
    yield Figure("edge_core", "The stable core", caption, chart)


def _layout(edges: list[tuple[str, str]]) -> pd.DataFrame:
    """A row for each depth in use, ordered by where each node's inputs lie."""

    def depth(name: str) -> float:
        if name in ("input", "logits"):
            return -1 if name == "input" else np.inf
        node = components.parse(name)
        return node.layer + (node.kind == "mlp") / 2

    names = sorted({name for edge in edges for name in edge})
    places: dict[str, tuple[float, int]] = {}
    for row, level in enumerate(sorted(set(map(depth, names)))):
        pull = {
            name: np.mean([places[a][0] for a, b in edges if b == name] or [0.5])
            for name in names
            if depth(name) == level
        }
        # Rows lean by turns, so that a long edge does not run through the nodes between its ends.
        lean = 0.5 + 0.32 * np.sin(2.4 * row) * (level != np.inf)
        places |= {
            name: ((i + lean) / len(pull), row)
            for i, name in enumerate(sorted(pull, key=lambda n: pull[n]))
        }
    return pd.DataFrame.from_dict(places, orient="index", columns=["x", "y"])
