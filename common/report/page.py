"""report.html, its figures and its files for a paper, from the stored tables alone."""

import base64
from pathlib import Path
from typing import Any

import jinja2

from ..errors import AuditError
from ..storage.runs import Store, Unreadable
from ..storage.top_level import REPORT, TopLevel
from ..verdicts.answers import headline, shown
from ..verdicts.evidence import Evidence, by_claim, shown_tables
from ..work.versions import code_version
from . import commands, findings, latex, methods, words
from .charts import choices, diagram, maps, merits, prompts, reading, sampling, trajectory, work
from .gallery import Gallery, Maker
from .members import ESTIMATES, Members, members, rounded
from .trajectory import sentences as comparisons

_MOST_ROWS = 2000  # of the table of components; its CSV has them all


def template(name: str) -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.filters |= {"base64": _base64, "kinds": words.kinds}
    environment.globals |= {"shown": shown, "rounded": rounded, "ESTIMATES": ESTIMATES}
    return environment.get_template(name)


def _base64(content: bytes | str) -> str:
    return base64.b64encode(content.encode() if isinstance(content, str) else content).decode()


def build(store: Store) -> Path:
    if not store.runs():  # before the lock, which would make the folder
        raise AuditError(
            f"{store.root} has no finished runs; run llc, sensitivity or resample first"
        )
    with store.lock():
        top, runs = TopLevel(store.root), store.runs()
        top.require_free([REPORT])
        found = sorted(by_claim(runs), key=lambda e: (bool(e.superseded_by), e.last.subject))
        if any(evidence.damaged for evidence in found):
            top.publish(shown_tables(runs))
        sections = [_section(evidence, top) for evidence in found]
        unreadable = [run.name for run in runs if isinstance(run, Unreadable)]
        page = template("page.html").render(sections=sections, unreadable=unreadable)
        top.write({REPORT: page.encode()})
    return store.root / REPORT


def opening(evidence: Evidence) -> dict[str, Any]:
    """What the claim is, and its verdicts."""
    (model, task), verdicts = evidence.last.subject, evidence.verdicts
    return {
        "slug": evidence.slug,
        "model": model,
        "task": task,
        "scoring": evidence.claim.scoring,
        "damage": evidence.damage,
        "superseded_by": evidence.superseded_by,
        "circuit": evidence.tables["circuit_summary"].iloc[0] if verdicts else None,
        "headline": headline(verdicts) if verdicts else None,
        "verdicts": verdicts,
    }


def parts(evidence: Evidence, found: Members) -> dict[str, list[Maker]]:
    """The figures under each heading."""
    tables, roles = evidence.tables, evidence.last.manifest["roles"]
    return {
        "circuit": [lambda: diagram.figures(found), lambda: merits.figures(tables)],
        "components": [
            lambda: reading.figures(tables, roles),
            lambda: maps.figures(evidence),
        ],
        "sensitivity": [lambda: choices.figures(tables)],
        "resample": [lambda: prompts.figures(tables), lambda: diagram.core(tables, found)],
        "llc": [
            lambda: trajectory.figures(tables),
            lambda: work.figures(tables),
            lambda: sampling.figures(tables),
        ],
    }


def _section(evidence: Evidence, top: TopLevel) -> dict[str, Any]:
    if not evidence.runs:
        return opening(evidence)
    tables, found = evidence.tables, members(evidence)
    paragraph, runs = methods.paragraph(evidence), [run.name for run in evidence.runs.values()]
    files = latex.files(evidence, found, paragraph) | {"components.csv": found.csv}
    figures, gallery = [], Gallery(top, f"figures/{evidence.slug}")
    if not evidence.superseded_by:
        sources = {run for table in tables.values() for run in table["run"][:1]}
        key = " ".join([*sorted(sources), code_version()])
        figures = gallery.figures(key, parts(evidence, found))
        gallery.save(files)
    said = {"circuit": findings.overlap(tables), "components": findings.reading(tables)}
    said |= {name: findings.BY_INSTRUMENT[name](tables) for name in evidence.runs}
    said["llc"] = said.get("llc", []) + comparisons(tables)
    return opening(evidence) | {
        "check": findings.task(tables, evidence.claim.scoring),
        "steps": commands.next_steps(evidence),
        "findings": said,
        "figures": figures,
        "members": found,
        "rows": found.table[:_MOST_ROWS].to_dict("records"),
        "methods": paragraph,
        "files": files,
        "commands": [commands.command(run) for run in evidence.runs.values()],
        "runs": runs,
    }
