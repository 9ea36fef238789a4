"""Every benchmark of speed, on every model and input. That takes days on two cores.

uv run python benchmarks/run.py [--quick]
"""

import argparse
import subprocess
import sys
from pathlib import Path

ONE = "--models gpt2 --inputs sva:40"
QUICK = [
    f"patching.py {ONE}",
    f"llc_speed.py {ONE} --depths 1 --parity-steps 0",
    f"scripts.py {ONE} --jobs ap resample",
]
FULL = ["startup.py", "patching.py", "edges.py", "llc_speed.py", "scripts.py", "scripts.py --api"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="GPT-2 on 40 SVA prompts: 2 minutes")
    for command in QUICK if parser.parse_args().quick else FULL:
        print(f"\n{command}", flush=True)
        subprocess.run([sys.executable, *command.split()], cwd=Path(__file__).parent, check=True)


if __name__ == "__main__":
    main()
