"""Finding and opening the files that users name."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from ..errors import AuditError

MAX_BYTES = 200_000_000

_PACKAGE = Path(__file__).parents[1]
# Inside the package in an install, beside it in a checkout.
_TASKS = _PACKAGE / "tasks" if (_PACKAGE / "tasks").is_dir() else _PACKAGE.parent / "tasks"


@cache
def built_in(section: str) -> dict[str, Path]:
    """Files in `tasks/` by name: tasks have a `templates` section, and circuits `roles`."""
    return {path.stem: path for path in sorted(_TASKS.glob("*.toml")) if section in read_toml(path)}


def check_size(path: Path) -> None:
    if path.stat().st_size > MAX_BYTES:
        raise AuditError(f"{path} is larger than the limit of {MAX_BYTES // 10**6} MB")


def read_text(path: Path) -> str:
    try:
        check_size(path)
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    except OSError as error:
        raise AuditError(f"cannot read {path}: {error.strerror}") from error
    if "\0" in text:
        raise AuditError(f"{path} is not UTF-8 text; from a spreadsheet, save it as 'CSV UTF-8'")
    if not text.strip():
        raise AuditError(f"{path} is empty")
    return text


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise AuditError(f"{path} is not valid TOML: {error}") from error
