"""Each answer as soon as it is known, while the run goes on."""

import logging

from .answers import verdicts
from .rules import Tables, shown

log = logging.getLogger(__name__)


class EarlyVerdicts:
    def __init__(self, task: str, first: Tables) -> None:
        self.task, self.first = task, first
        faithful, *others = verdicts(first)
        value = shown(first["circuit_summary"].iloc[0], "faithfulness")
        log.info(f"{task}: faithful? {faithful.answer}, at {value} on held-out prompts")
        self.waiting = {verdict.question: verdict.sentence for verdict in others}

    def __call__(self, more: Tables) -> None:
        """Tells those that `more` has something to say about."""
        found = verdicts(self.first | more)
        new = [v for v in found if self.waiting.get(v.question, v.sentence) != v.sentence]
        for verdict in new:
            del self.waiting[verdict.question]
            log.info(f"{self.task}: {verdict.question}? {verdict.answer}")
