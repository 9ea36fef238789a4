"""Would other prompts give the same circuit?

It establishes how well circuits from disjoint sets of prompts agree, beside chance and a task
with no signal, and whether the circuit holds with everything else resample-ablated. Agreement
does not establish faithfulness: a method can miss the same heads every time. See docs/resample.md.

    uv run python 35_resample_complement.py
    uv run python 35_resample_complement.py --tasks ioi --nodes edges
"""

from common.cli import script

if __name__ == "__main__":
    script("resample", __doc__)
