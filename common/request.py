"""What can be checked before torch is imported or a model loaded: names and files."""

from dataclasses import dataclass

from . import components
from .errors import AuditError
from .options import LLCOptions, Options
from .patching import circuit_files
from .patching.circuit_files import Supplied
from .prompts import loading
from .prompts.loading import Origin


@dataclass(frozen=True)
class Inputs:
    tasks: list[Origin]
    circuit: Supplied | None
    discovery: Origin | None


def read_inputs(options: Options) -> Inputs:
    by_file = {origin.path.resolve(): origin for origin in map(loading.find, options.tasks)}
    tasks = list(by_file.values())
    names = [origin.name for origin in tasks]
    if twice := [name for name in names if names.count(name) > 1]:
        raise AuditError(f"two tasks are both called {twice[0]!r} in the results; rename one file")
    for name in options.named:
        try:
            components.parse(name)
        except AuditError as error:
            raise AuditError(f"{error}, L3, or one of {', '.join(LLCOptions.SETS)}") from error
    circuit = None
    if options.circuit:
        cut = options.circuit_size, options.circuit_threshold
        circuit = circuit_files.read(options.circuit, *cut)
    discovery = loading.find(options.discovery_prompts) if options.discovery_prompts else None
    return Inputs(tasks, circuit, discovery)
