"""The options of script 10."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse
from typing import Any

from ..components import parse_weights
from ..errors import AuditError
from .checkpoints import in_training_order
from .fields import flag, option
from .shared import Options

_USUAL_TASKS = "ioi", "sva"
_WHOLE = "model", "embed"


@dataclass(frozen=True, kw_only=True)
class LLCOptions(Options):
    instrument = "llc"
    SETS = "circuit", "controls", "all", "joint"

    # These three are every script's. Here, several models or revisions are checkpoints.
    tasks: Sequence[str] | Any = option(
        None,
        "built-in tasks, prompt files or template files (default: ioi sva, or with --data none)",
        many=True,
        numeric=False,
    )
    model: Any = option(
        "gpt2",
        "a Hugging Face name or a local folder; several are checkpoints",
        object,
        many=True,
        numeric=False,
    )
    revision: Any = option(None, "a branch, tag or commit; several are checkpoints", many=True)

    data: str | None = option(
        None,
        "a corpus: text with a document a line, or JSON Lines, CSV or Parquet with a column text "
        "or input_ids",
        numeric=False,
    )
    context: int | None = option(
        None, "tokens that a document is cut to (default: 128)", int, least=2, most=1 << 15
    )
    batch_size: int | None = option(
        None,
        "documents in a chain's minibatch (default: as many as hold 120 tokens, or 240 on the "
        "relative scale)",
        int,
    )
    components: Sequence[str] = option(
        None,
        "names (L9H9, L9H9.qk, L9H9.ov, L0MLP, L3, embed, model), circuit, controls, all, or joint "
        "for the circuit at once (default: circuit controls, or with --data alone all)",
        many=True,
    )
    rel_error: float = option(
        0.1, "sample until the standard error is this share of the LLC", float
    )
    max_steps: int = option(1000, "the budget of SGLD steps for a component", int, least=20)
    scale: str | None = option(
        None,
        "relative to the component itself, or absolute as published (default: relative, unless "
        "a flag of the absolute scale, model, embed or several checkpoints are given)",
        choices=("relative", "absolute"),
    )
    resolution: Sequence[float] | None = option(
        None, "relative scale: B; several give a curve (default: 10)", float, many=True, most=1e4
    )
    n_beta: Sequence[float | str] | None = option(
        None,
        "absolute scale: inverse temperature, or auto for n / ln n; several give a curve "
        "(default: 30)",
        float,
        many=True,
        also="auto",
    )
    localization: Sequence[float] | None = option(
        None, "absolute scale: gamma; several give a curve (default: 200)", float, many=True
    )
    loss: str = option(
        "kl",
        "kl from the trained model, or the nll of the answer or next token",
        choices=("kl", "nll"),
    )
    sampler: str | None = option(
        None,
        "the other two need --step-size (default: corrected)",
        choices=("corrected", "sgld", "rmsprop"),
    )
    step_size: float | None = option(None, "(default: from each component's curvature)", float)
    robustness: bool = option(False, "repeat with half the step, other prompts and another start")
    n_probes: int | None = option(
        None,
        "backward passes for the spectrum (default: 32, or if absolute 64)",
        int,
        least=16,
        most=512,
    )
    llc_cut: float | None = option(
        None,
        "where a high LLC begins (default: a fit at equal work, or if absolute the median)",
        float,
    )

    def __post_init__(self) -> None:
        if self.data and isinstance(self.tasks, tuple) and not self.tasks:  # as `check` leaves them
            object.__setattr__(self, "tasks", None)
        super().__post_init__()

    def check(self) -> None:
        self._set("tasks", self.tasks or (() if self.data else _USUAL_TASKS))
        usual = ("circuit", "controls") if self.tasks else ("all",)
        words = " ".join(self.components or usual).lower().replace(",", " ").split()
        self._set("components", tuple(words) or ("",))
        for name in (word for word in self.components if word not in self.SETS):
            try:
                parse_weights(name)
            except AuditError as error:
                others = ", ".join(("L3", "L9H9.qk", "embed", "model", *self.SETS))
                raise AuditError(f"{error}, or one of {others}") from error
        self._check_data()
        self._order_checkpoints()
        self._choose_scale()
        if self.sampler != "corrected" and not self.step_size:
            raise AuditError(f"--sampler {self.sampler} needs a --step-size, such as 1e-3")
        if self.has_checkpoints:
            _ = self.checkpoints  # each checks itself
        else:
            super().check()

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _check_data(self) -> None:
        for name in "context", "batch_size":
            if getattr(self, name) and not self.data:
                raise AuditError(f"{flag(name)} describes the corpus of --data, and none is given")
        words = [word for word in self.components if word in ("circuit", "controls", "joint")]
        asked = [f"--components {word}" for word in words]
        asked += [flag(name) for name in ("circuit", "columns") if getattr(self, name)]
        if asked and not self.tasks:
            raise AuditError(f"{asked[0]} belongs to a task: give --tasks as well as --data")

    def _order_checkpoints(self) -> None:
        """One value stands by itself, as in the other scripts, and several in a tuple."""
        for name in "model", "revision":
            values: tuple[Any, ...] = getattr(self, name) or (None,)
            if len(values) > 1:
                if not all(isinstance(value, str) for value in values):
                    raise AuditError("checkpoints are loaded one at a time; give names or folders")
                values = tuple(in_training_order(values))
            self._set(name, values if len(values) > 1 else values[0])
        if isinstance(self.model, tuple) and any(map(os.path.isdir, self.model)):
            for name in filterfalse(os.path.isdir, self.model):
                raise AuditError(f"there is no folder {name}, as there is for other checkpoints")
        if isinstance(self.model, tuple) and isinstance(self.revision, tuple):
            raise AuditError("give several values to --model or to --revision, not to both")

    def _choose_scale(self) -> None:
        """Fills in the defaults of the scale that the flags imply."""
        whole = [word for word in self.components if word in _WHOLE]
        absolute = self.n_beta, self.localization, self.sampler, self.step_size, self.llc_cut, whole
        implied = any(absolute) or self.loss == "nll"
        implied |= self.has_checkpoints and not self.resolution
        scale = self.scale or ("absolute" if implied else "relative")
        if whole and scale == "relative":
            raise AuditError(f"{whole[0]} has an LLC only on --scale absolute")
        defaults: dict[str, Any] = {"scale": scale, "sampler": "corrected"}
        if scale == "absolute":
            defaults |= {"n_beta": (30.0,), "localization": (200.0,), "n_probes": 64}
            if self.resolution:
                raise AuditError("--resolution belongs to --scale relative, and this is absolute")
        else:
            defaults |= {"resolution": (10.0,), "n_probes": 32}
            if self.n_beta or self.localization or self.loss == "nll":
                raise AuditError(
                    "--scale relative sets its own temperature, localisation and loss: drop "
                    "--n-beta, --localization and --loss nll, and use --resolution"
                )
        for name, default in defaults.items():
            self._set(name, getattr(self, name) or default)

    @property
    def has_checkpoints(self) -> bool:
        return isinstance(self.model, tuple) or isinstance(self.revision, tuple)

    @property
    def checkpoints(self) -> list["LLCOptions"]:
        """The options of each, in the order of training."""
        if isinstance(self.model, tuple):
            return [replace(self, model=model) for model in self.model]
        if isinstance(self.revision, tuple):
            return [replace(self, revision=revision) for revision in self.revision]
        return [self]

    @property
    def without_corpus(self) -> "LLCOptions":
        return replace(self, data=None, context=None, batch_size=None)

    @property
    def named(self) -> list[str]:
        """Of half a head, the head."""
        words = (word for word in self.components if word not in (*self.SETS, *_WHOLE))
        return [word.removesuffix(".qk").removesuffix(".ov") for word in words]

    @property
    def has_sets(self) -> bool:
        return any(word in self.SETS for word in self.components)

    @property
    def needs(self) -> float:
        return int(self.has_sets)

    @property
    def discovers(self) -> bool:
        return self.needs > 0 and not self.circuit
