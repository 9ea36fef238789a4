"""The command line: the numbered scripts, and `circuit-audit`."""

import argparse
import difflib
import logging
import sys
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NoReturn

from .errors import AuditError
from .options import INSTRUMENTS, Options, flag
from .process import tune_process

COMMANDS = {
    "llc": "how complex is each component?",
    "sensitivity": "would other reasonable choices give the same result?",
    "resample": "would other prompts give the same circuit?",
    "report": "rebuild report.html from the stored runs",
    "check": "hold this machine's results against plain hooks, and time them",
}
# The shared options that the commands other than instruments take.
_TAKES = {"report": ["out"], "check": ["device", "float32"]}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise AuditError(message)


def main() -> None:
    command = sys.argv[1] if sys.argv[1:] else "--help"
    if command in ("-h", "--help"):
        lines = [f"  {name:12} {question}" for name, question in COMMANDS.items()]
        print("usage: circuit-audit COMMAND [--help] [options]", "", *lines, sep="\n")
    elif command in COMMANDS:
        script(command, COMMANDS[command], sys.argv[2:], f"circuit-audit {command}")
    else:
        _fail(f"there is no command {command!r}; choose from {', '.join(COMMANDS)}")


def script(
    command: str,
    description: str | None,
    argv: Sequence[str] | None = None,
    prog: str | None = None,
) -> None:
    kind = INSTRUMENTS.get(command)
    try:
        keywords = _parse(command, description, argv, prog)
        options = kind(**keywords) if kind else None
        tune_process()
        from . import api
        from .report import terminal

        _show_log()
        if options:
            terminal.conclude(*api.run(options), report=not options.no_report)
        elif command == "check":
            _check(**keywords)
        else:
            print(f"The report is {api.report(**keywords)}.")
    except AuditError as error:
        _fail(str(error))
    except KeyboardInterrupt:
        _fail("interrupted; the same command goes on from here", status=130)


def _check(device: Sequence[str] = ("",), float32: bool = False) -> None:
    from .check.table import lines

    for name in device:
        for line in lines(name, float32):
            print(line, flush=True)


def _parse(
    command: str,
    description: str | None,
    argv: Sequence[str] | None,
    prog: str | None,
) -> dict[str, Any]:
    parser = _Parser(
        prog,
        usage="%(prog)s [options]",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    shared = [spec.name for spec in fields(Options)]
    kind = INSTRUMENTS.get(command)
    specs = [spec for spec in fields(kind or Options) if kind or spec.name in _TAKES[command]]
    for spec in sorted(specs, key=lambda spec: spec.name in shared):
        about = spec.metadata
        if about["kind"] is bool:
            parser.add_argument(flag(spec.name), action="store_true", help=about["help"])
            continue
        default = (
            " ".join(map(str, spec.default)) if isinstance(spec.default, tuple) else spec.default
        )
        parser.add_argument(
            flag(spec.name),
            type=about["kind"] if about["kind"] in (int, float) and not about["also"] else str,
            nargs="+" if about["many"] else None,
            metavar="|".join(about["choices"]) or {int: "N", float: "X"}.get(about["kind"], "NAME"),
            help=about["help"] + f" (default: {default})" * (default is not None),
        )
    keywords, unknown = parser.parse_known_args(argv)
    if unknown:
        flags = [flag(spec.name) for spec in specs]
        close = difflib.get_close_matches(unknown[0].partition("=")[0], flags, n=1)
        hint = f"did you mean {close[0]}? " if close else ""
        raise AuditError(f"{unknown[0]} is no option; {hint}choose from {' '.join(flags)}")
    return vars(keywords)


def _show_log() -> None:
    logger = logging.getLogger(__package__)
    logger.setLevel(logging.INFO)
    logger.handlers, logger.propagate = [logging.StreamHandler(sys.stdout)], False


def _fail(message: str, status: int = 2) -> NoReturn:
    print("error:", *message.split(), file=sys.stderr)
    sys.exit(status)
