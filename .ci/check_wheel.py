"""Run by an environment that has only the wheel, beside a tiny model in the folder `tiny`."""

import subprocess
import sys
from importlib.metadata import files
from pathlib import Path

import circuit_audit

installed = {path.as_posix() for path in files("circuit-audit") or ()}
tops = {path.split("/")[0] for path in installed if ".dist-info" not in path} - {".."}
assert tops == {"circuit_audit"}, tops
assert {"circuit_audit/py.typed", "circuit_audit/tasks/ioi.toml"} <= installed

assert len(circuit_audit.attribute(model="tiny", tasks=["ioi", "sva"])) == 24
shared = ["--model", "tiny", "--tasks", "sva", "--n-prompts", "8", "--skip-task-check"]
for arguments in (
    ["llc", "--components", "L2H0", "--device", "cpu", "cpu"],
    ["sensitivity", "--no-report"],
    ["resample"],
):
    command = [Path(sys.executable).with_name("circuit-audit"), *arguments, *shared]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
assert Path("results/report.html").is_file()
print("the wheel works")
