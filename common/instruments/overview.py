"""The tables that every run has: can the model do the task, and what is the circuit?"""

import logging
from typing import Any

import numpy as np
import pandas as pd

from ..errors import AuditError
from ..patching import scoring
from ..patching.circuit_files import spelled
from ..stats import intervals
from ..stats.faithfulness import NO_FULL, NO_SIGNAL, faithfulness, recovered
from ..stats.intervals import UNDEFINED
from ..stats.selection import jaccard
from .bench import Bench
from .study import Study, one_row

log = logging.getLogger(__name__)

_MOST_STRUCTURES_SHOWN = 8
_PLAUSIBLE_RANK = 20


def check_token_ids(bench: Bench) -> None:
    """Ids from another tokenizer can be in range, but they decode to unrelated words."""
    prompts = bench.task.prompts[:40]
    if not isinstance(prompts[0].row.correct[0], int):
        return
    in_prompt = np.mean([bool(set(p.correct) & set(p.clean)) for p in prompts])
    if in_prompt < 0.5:
        ranks = bench.by_prompt("token ids", scoring.answer_ranks, range(len(prompts)))["ranks"]
        if np.median(ranks) >= _PLAUSIBLE_RANK:
            raise AuditError(
                f"the answers of {bench.task.name} are token ids that are neither in their prompts "
                "nor likely to the model: they are from another tokenizer; give them as text"
            )


def task_table(study: Study) -> pd.DataFrame:
    """Prints the model's accuracy and metric, and stops where it cannot do the task."""
    task, metric = study.bench.task, study.options.metric
    values = study.unablated(range(len(task.prompts)))["values"]
    structures = np.array([prompt.row.structure for prompt in task.prompts])
    parts = [("all", np.arange(len(values)))]
    if len(set(structures)) > 1:
        parts += [
            (s or "unnamed", np.flatnonzero(structures == s)) for s in sorted(set(structures))
        ]
    rows = []
    for name, prompts in parts:
        accuracy = float((values[prompts, 0] > 0).mean())
        lo, hi = intervals.proportion(accuracy, len({task.families[i] for i in prompts}))
        means = intervals.mean(study.bench.sample(values[prompts], prompts.tolist()))
        row = {"structure": name, "n_prompts": len(prompts), "accuracy": accuracy}
        row |= {"accuracy_lo": lo, "accuracy_hi": hi, **means[0].columns("logit_diff")}
        rows.append(row | {"metric": metric, **means[1].columns("value")})
        if not rows[1:] or len(parts) <= _MOST_STRUCTURES_SHOWN + 1:
            shown = f"{metric} {means[1].value:.3g} ± {means[1].se:.2g}"
            label = f"  {name}" if rows[1:] else task.name
            log.info(f"{label}: accuracy {row['accuracy']:.1%}, {shown}, on {len(prompts)} prompts")
    if not study.options.skip_task_check:
        require_competence(task.name, rows[0])
    return pd.DataFrame(rows)


def require_competence(task: str, overall: dict[str, Any]) -> None:
    if not overall["logit_diff_lo"] > 0:
        raise AuditError(
            f"the model cannot do {task}: it does not clearly prefer the correct answer (logit "
            f"difference {overall['logit_diff']:.2f} ± {overall['logit_diff_se']:.2f}); check the "
            "answers, or pass --skip-task-check"
        )


def circuit_table(study: Study) -> pd.DataFrame:
    bench, circuit, supplied = study.bench, study.circuit, study.supplied
    task, size = bench.task, len(bench.names)
    row = {
        "source": supplied.label if supplied else "discovered",
        "supplied": bool(supplied),
        "nodes": bench.nodes,
        "size": len(circuit),
        "n_components": size,
        "components": " ".join(spelled(circuit, bench.names)),
        "method": study.options.method,
        "threshold": study.threshold,
        "metric": study.options.metric,
        "ablation": study.setting.ablation,
        "corruption": study.setting.corruption,
        "n_discovery": task.n,
        "n_heldout": len(task.heldout),
        "heldout_unseen": _heldout_unseen(study),
    }
    log.info(
        f"{task.name}: n = {task.n}, and the circuit has {len(circuit)} of {size} {bench.nodes}"
    )
    if supplied and not study.lacking:
        ours, theirs = study.discovered.mask(size), circuit.mask(size)
        row |= {"discovered_size": ours.sum(), "overlap": (ours & theirs).sum()}
        row |= {"overlap_jaccard": jaccard(ours, theirs)}
    found = kept = UNDEFINED
    reason = "no prompts are left to hold out" if study.can_ablate else study.lacking
    if len(task.heldout) > 1 and study.can_ablate:
        sample = study.scored("faithfulness", task.heldout, [circuit])
        found, kept = faithfulness(sample)[0], recovered(sample)[0]
        reason = NO_SIGNAL if np.isnan(found.value) else NO_FULL if np.isnan(kept.value) else ""
    row |= found.columns("faithfulness") | kept.columns("recovered")
    return one_row(row | {"reason": reason})


def _heldout_unseen(study: Study) -> bool:
    """A supplied circuit may have been fitted to the very prompts that we call held out."""
    task, supplied = study.bench.task, study.supplied
    if not supplied or study.origin:
        return True
    if supplied.discovered_on:
        return not {task.prompts[i].row.mark for i in task.heldout} & set(supplied.discovered_on)
    return task.generated
