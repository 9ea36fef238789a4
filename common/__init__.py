"""Audit a transformer circuit before you publish it."""

from typing import TYPE_CHECKING, Any

from .errors import AuditError

if TYPE_CHECKING:
    from .api import attribute, llc, report, resample, sensitivity

__all__ = ["AuditError", "attribute", "llc", "report", "resample", "sensitivity"]


def __getattr__(name: str) -> Any:
    # On demand, so that `--help` does not wait for pandas.
    if name in __all__:
        from . import api

        return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
