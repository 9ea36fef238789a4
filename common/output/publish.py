"""The top of the results folder: the latest run of each model and task."""

import pandas as pd

from .. import disk
from .dossier import dossiers
from .store import Store, StoredRun
from .tables import to_csv


def publish(store: Store, run: str) -> StoredRun:
    with store.lock():
        finished = store.mark_latest(run)
        latest = store.latest()
        sources = [(each.subject, each.tables) for each in latest]
        sources += [(dossier.last.subject, dossier.derived) for dossier in dossiers(latest)]
        shown: dict[str, dict[tuple[str, str], pd.DataFrame]] = {}
        for subject, tables in sources:
            for stem, table in tables.items():
                shown.setdefault(stem, {})[subject] = table
        for stem, by_subject in shown.items():
            table = pd.concat([by_subject[key] for key in sorted(by_subject)], ignore_index=True)
            disk.write(store.root / f"{stem}.csv", to_csv(table))
        ours = {stem for each in store.runs() for stem in each.manifest["tables"]}
        for stem in (ours | {"reading", "verdicts"}) - shown.keys():
            stale = store.root / f"{stem}.csv"
            if stale.is_file() and stale.read_bytes().startswith(b"model,task,run,"):
                stale.unlink()
    return finished
