"""Every benchmark of speed, one after another. It takes hours on two cores; --quick, two minutes.

uv run python benchmarks/run.py [--quick]
"""

import subprocess
import sys
from pathlib import Path

QUICK = ["patching.py --quick", "llc_speed.py --quick"]
FULL = [
    "patching.py",
    "llc_speed.py",
    "llc_speed.py --task sva --parity-steps 0",
    "llc_speed.py --model pythia --parity-steps 0",
    "llc_speed.py --model smol --parity-steps 0 --heads L0H1 L13H5 L23H3 L29H1",
    "edges.py",
    "scripts.py",
]

if __name__ == "__main__":
    for command in QUICK if "--quick" in sys.argv else FULL:
        print(f"\n{command}", flush=True)
        subprocess.run([sys.executable, *command.split()], cwd=Path(__file__).parent, check=True)
