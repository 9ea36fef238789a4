"""report.html and its figures, from the stored tables alone."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import vl_convert

from .. import disk
from ..errors import AuditError
from . import findings, methods
from .charts import choices, edges, maps, prompts, reading, sampling
from .charts.style import Figure
from .dossier import Dossier, dossiers
from .store import Store
from .verdicts import headline


def build(store: Store) -> Path:
    if not store.runs():
        raise AuditError(
            f"{store.root} has no finished runs; run llc, sensitivity or resample first"
        )
    template = jinja2.Template(
        Path(__file__).with_name("report.html").read_text("utf-8"), autoescape=True
    )
    with store.lock():
        found = sorted(dossiers(store.latest()), key=lambda dossier: dossier.last.subject)
        sections = [_section(dossier, store.root / "figures" / dossier.slug) for dossier in found]
        bundle = vl_convert.javascript_bundle()  # type: ignore[call-arg]  # its stub is too strict
        library = bundle.replace("</script", r"<\/script")
        disk.write(store.root / "report.html", template.render(sections=sections, library=library))
    return store.root / "report.html"


def _section(dossier: Dossier, folder: Path) -> dict[str, Any]:
    tables, (model, task) = dossier.tables, dossier.last.subject
    sentences = [findings.overlap(tables), findings.reading(tables)]
    sentences += [
        say(tables) for name, say in findings.BY_INSTRUMENT.items() if name in dossier.runs
    ]
    return {
        "slug": dossier.slug,
        "model": model,
        "task": task,
        "check": tables["task_check"].iloc[0],
        "circuit": tables["circuit_summary"].iloc[0] if dossier.verdicts else None,
        "headline": headline(dossier.verdicts) if dossier.verdicts else None,
        "verdicts": dossier.verdicts,
        "findings": [" ".join(paragraph) for paragraph in sentences if paragraph],
        "figures": [(figure, _saved(figure, folder)) for figure in _figures(dossier)],
        "methods": methods.paragraph(dossier),
        "commands": [methods.command(run) for run in dossier.runs.values()],
        "runs": [run.manifest["run"] for run in dossier.runs.values()],
    }


def _figures(dossier: Dossier) -> Iterator[Figure]:
    tables, manifest = dossier.tables, dossier.last.manifest
    yield from reading.figures(tables, manifest["roles"])
    yield from edges.figures(tables)
    yield from maps.figures(tables, manifest["shape"])
    yield from choices.figures(tables)
    yield from prompts.figures(tables)
    yield from sampling.figures(tables)


def _saved(figure: Figure, folder: Path) -> dict[str, Any]:
    """The figure's spec. Its PNG and PDF are drawn again only if the spec has changed."""
    spec = figure.spec()
    text = json.dumps(spec, sort_keys=True)
    source, png, pdf = (folder / f"{figure.name}.{suffix}" for suffix in ("vl.json", "png", "pdf"))
    if not (png.exists() and pdf.exists() and source.exists() and source.read_text() == text):
        source.unlink(missing_ok=True)
        svg = vl_convert.vegalite_to_svg(text, allowed_base_urls=[])
        disk.write(png, vl_convert.svg_to_png(svg, scale=2))
        disk.write(pdf, vl_convert.svg_to_pdf(svg))
        disk.write(source, text)
    return spec
