"""`metric=` as a function of the answer position's logits and the prompts' rows."""

from collections.abc import Sequence

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from ..engine.model import Engine
from ..errors import AuditError
from ..inputs.pool import TaskFile
from ..inputs.task import Prompt
from ..objects import Function
from ..patching.metrics import NEED_INCORRECT, Readout
from ..work.sameness import fingerprint
from .frames import frame_of
from .patcher import Patcher

_PROBED = 3  # rows on which a metric is tried before any long work


class OwnMetric(Function):
    """Called on a `Readout`, as the built-in metrics are."""

    def attach(self, prompts: Sequence[Prompt], rows: pd.DataFrame, engine: Engine) -> None:
        """Gives it its rows, and refuses a function whose result has the wrong form."""
        self._place, self._rows = {prompt: i for i, prompt in enumerate(prompts)}, rows
        some = rows.iloc[:_PROBED]
        shape = len(some), engine.n_vocab
        logits = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        self._probed = self._values(logits.to(engine.device), some).tolist()

    @property
    def fingerprint(self) -> str:
        """Its values on fixed logits also show a change in a file that it reads."""
        return fingerprint(self.value, self._probed, self._rows.to_csv())

    def __call__(self, out: Readout) -> Float[Tensor, "run prompt"]:
        rows = self._rows.iloc[[self._place[prompt] for prompt in out.prompts]]
        return torch.stack([self._values(logits, rows) for logits in _true_logits(out)])

    def _values(
        self, logits: Float[Tensor, "prompt vocab"], rows: pd.DataFrame
    ) -> Float[Tensor, "prompt"]:
        found = self.call(logits, rows.copy())
        if not isinstance(found, Tensor) or found.shape != (len(rows),):
            what = (
                f"shape {tuple(found.shape)}"
                if isinstance(found, Tensor)
                else f"a {type(found).__name__}"
            )
            raise AuditError(
                f"the metric {self} must return a tensor with one number for each row; for "
                f"{len(rows)} rows it returned {what}"
            )
        if logits.requires_grad and not found.requires_grad:
            raise AuditError(
                f"the metric {self} has no gradient; compute it from the logits with torch, or "
                "use faithfulness() or attribute(method='exact'), which need none"
            )
        if not found.isfinite().all():
            raise AuditError(f"the metric {self} returned NaN or an infinity")
        return found.to(logits.device, torch.float32)


def settled_metric(asked: str, sources: list[tuple[Patcher, TaskFile]]) -> str:
    """The metric that `asked` stands for, on all the prompts that it will be taken on."""
    if isinstance(asked, Function):
        own = OwnMetric(str(asked), asked.value)
        prompts = [prompt for patcher, _ in sources for prompt in patcher.task.prompts]
        rows = pd.concat([frame_of(*source) for source in sources])
        own.attach(prompts, rows, sources[0][0].runner.engine)
        return own
    lacking = [patcher.task.name for patcher, _ in sources if not patcher.task.has_incorrect]
    if asked == "auto":
        return "log_prob" if lacking else "logit_diff"
    if asked in NEED_INCORRECT and lacking:
        raise AuditError(
            f"{asked} needs incorrect answers, and {lacking[0]} has none; use --metric log_prob "
            "or kl, or add --columns incorrect=COLUMN"
        )
    return asked


def _true_logits(out: Readout) -> Float[Tensor, "run prompt vocab"]:
    """A new tensor, with the shift common to the vocabulary that mixed precision leaves out."""
    unembed, n = out.engine.anatomy.unembed, len(out.prompts)
    if not unembed.centre or unembed.fast == torch.float32:
        return out.logits[:, :n].clone()
    cache = out.engine.cache.setdefault("unembedding", {})
    if "mean" not in cache:
        cache["mean"] = unembed.weight.mean(0, dtype=torch.float32)
    return out.logits[:, :n] + ((out.hidden - out.full.hidden)[:, :n] @ cache["mean"])[..., None]
