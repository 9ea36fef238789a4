"""Would other reasonable choices give the same scores, circuit and faithfulness?

It establishes how far each effect moves with the ablation, corruption and prompt count, how the
circuit changes with the threshold and the method, and what each choice costs in faithfulness. It
does not establish that the circuit is the only one, or a minimal one. See docs/sensitivity.md.

    uv run python 29_hyperparam_sensitivity.py --tasks ioi sva
    uv run python 29_hyperparam_sensitivity.py --tasks ioi --circuit ioi_wang2022
"""

from common.cli import script

if __name__ == "__main__":
    script("sensitivity", __doc__)
