"""The methods paragraph for a paper, and the commands that reproduce the runs."""

import shlex
from dataclasses import fields
from typing import Any

from ..options import INSTRUMENTS, flag
from .dossier import Dossier
from .store import StoredRun

_METHODS = {
    "ig": "integrated gradients over 5 points between the corrupted and clean embeddings",
    "ap": "attribution patching",
    "exact": "activation patching",
    "mask": "a learned hard-concrete mask",
}
_SAMPLERS = {
    "corrected": "SGLD with Leimkuhler-Matthews noise",
    "sgld": "plain SGLD",
    "rmsprop": "RMSProp-SGLD",
}
_LOSSES = {
    "kl": "the KL divergence from the trained model at the answer position",
    "nll": "the negative log-probability of the answer",
}
_ABOUT_THIS_MACHINE = "out", "device", "no_report", "slurm"


def command(run: StoredRun) -> str:
    options, words = run.manifest["options"], ["circuit-audit", run.instrument]
    for spec in fields(INSTRUMENTS[run.instrument]):
        value = options.get(spec.name, spec.default)
        values = list(value) if isinstance(value, list | tuple) else [value]
        default = list(spec.default) if isinstance(spec.default, tuple) else [spec.default]
        if spec.name.startswith(_ABOUT_THIS_MACHINE) or (
            values == default and spec.name != "model"
        ):
            continue
        words += [flag(spec.name), *([] if value is True else map(str, values))]
    return shlex.join(words)


def paragraph(dossier: Dossier) -> str:
    tables, manifest = dossier.tables, dossier.last.manifest
    model, task = dossier.last.subject
    commit = f" (commit {manifest['model']['commit'][:7]})" if manifest["model"]["commit"] else ""
    parts = [f"We audited {model}{commit} on {task} with circuit-audit."]
    if "circuit_summary" in tables:
        parts.append(_circuit(tables["circuit_summary"].iloc[0]))
    if "llc" in dossier.runs:
        options, row = dossier.runs["llc"].manifest["options"], tables["10_llc"].iloc[0]
        step = (
            f"step size {options['step_size']:g}"
            if options["step_size"]
            else "a step size from each component's curvature"
        )
        parts.append(
            f"Local learning coefficients (Lau et al., 2023) were estimated over each component's "
            f"own "
            f"weights on {options['n_prompts']} prompts, by {_SAMPLERS[options['sampler']]} with "
            f"{step}, "
            f"n_beta = {row['n_beta']:.3g} and gamma = {row['localization']:g}. The loss was "
            f"{_LOSSES[options['loss']]}, and chains ran until the standard error was at most "
            f"{options['rel_error']:.0%} of the estimate or {options['max_steps']} steps were "
            f"spent."
        )
    if "sensitivity" in dossier.runs:
        options, effects = dossier.runs["sensitivity"].manifest["options"], tables["29_effects"]
        settings = len(effects[["ablation", "corruption"]].drop_duplicates())
        counts = ", ".join(map(str, effects["n_prompts"].unique()))
        parts.append(
            f"Sensitivity is the coefficient of variation of each effect, by "
            f"{_METHODS[options['cv_method']]}, "
            f"over {settings} settings of ablation and corruption and disjoint draws of {counts} "
            f"prompts. "
            "The generalization gap was split by Shapley values over prompts, threshold and "
            "scoring."
        )
    if "resample" in dossier.runs:
        row = tables["35_resample_complement"].iloc[0]
        parts.append(
            f"We rediscovered the circuit on {row['n_subsets']} subsets of {row['subset_size']} "
            f"prompts, "
            "from random partitions of a pool into five, and compared circuits only within a "
            "partition."
        )
    return " ".join(
        [*parts, "Intervals are 95%, and on patching results reflect the sampling of prompts."]
    )


def _circuit(row: Any) -> str:
    what = f"{row['size']} of {row['n_components']} {row['nodes'].replace('+mlps', ' and MLPs')}"
    found = (
        f"The circuit ({what}) was found on {row['n_discovery']} prompts by "
        f"{_METHODS[row['method']]}, at a relative threshold of {row['threshold']:g}."
    )
    corruption = f" (corruption: {row['corruption']})" * bool(row["corruption"])
    return (
        (f"The circuit ({what}) was taken from {row['source']}." if row["supplied"] else found)
        + f" Faithfulness is (m(C) - m(empty)) / (m(full) - m(empty)) for the metric "
        f"{row['metric']} under "
        f"{row['ablation']} ablation{corruption}, on {row['n_heldout']} held-out prompts."
    )
