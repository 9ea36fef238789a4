"""How complex is each component? Its local learning coefficient (LLC), by SGLD.

It establishes how much of a component's weight space matters on the task's prompts, with
Monte-Carlo and prompt errors, beside controls of the same depth. It does not establish what the
component computes, and at the default temperature a high LLC mostly means a sensitive component:
`effective_rank` is the measure that does not depend on scale. See docs/llc.md.

    uv run python 10_llc.py --tasks ioi sva
    uv run python 10_llc.py --tasks ioi --components L9H9 L0H1 --rel-error 0.05
"""

from common.cli import script

if __name__ == "__main__":
    script("llc", __doc__)
