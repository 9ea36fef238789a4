"""Edges on GPT-2 beside auto-circuit and TransformerLens, with the results checked to agree.

    uv run python benchmarks/edges.py

The 32 IOI prompts have one length, which auto-circuit needs and which spares it all padding.
Faithfulness is the time for one more circuit of 2% of the edges, the ablated values being at hand.
"""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import peers
from shared import show, task_of, timed
from transformer_lens.model_bridge import TransformerBridge

from common.components import names
from common.engine.loading import Source, load
from common.patching.ablations import Setting
from common.patching.circuits import FULL, Circuit
from common.patching.scoring import evaluate, gradient_effects

SETTING, METRIC = Setting("corrupt", "abc"), ["logit_diff"]


def auto_circuit(prompts, circuit):
    job = {"clean": [p.clean for p in prompts], "corrupted": [p.corrupted["abc"] for p in prompts]}
    job |= {"correct": [p.correct for p in prompts], "incorrect": [p.incorrect for p in prompts]}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "job.json"
        path.write_text(json.dumps(job | {"circuit": circuit}))
        subprocess.run(
            ["uv", "run", "--script", Path(__file__).with_name("auto_circuit_peer.py"), path],
            check=True,
        )
        return json.loads(path.read_text())


def main():
    rows, theirs = [], None
    for float32 in False, True:
        with load(Source("gpt2", float32=float32), "cpu") as model:
            task, edges = task_of(model, "ioi"), names(model.engine.shape, "edges")
            prompts = [i for i, p in enumerate(task.prompts) if len(p.clean) == 17][:32]
            common = model.engine, task, prompts, "edges"
            found, scoring = timed(gradient_effects, *common, [SETTING], METRIC, None, repeats=3)
            scores = found["effects"].mean(0)[0, 0]
            if theirs is None:
                circuit = Circuit.top(np.abs(scores), len(edges) // 50)
                theirs = auto_circuit(
                    [task.prompts[i] for i in prompts], [edges[i] for i in circuit.indices]
                )
                bridge = TransformerBridge.boot_transformers("gpt2", device="cpu").eval()
                lens = timed(
                    peers.lens_attribution,
                    bridge,
                    [task.prompts[prompts[0]]],
                    "abc",
                    "edge",
                    repeats=2,
                )[1]
            once = timed(evaluate, *common, SETTING, [FULL], METRIC, repeats=2)[1]
            found, seconds = timed(evaluate, *common, SETTING, [circuit] * 8, METRIC)
            each = (seconds - once) / 8
        correlation = np.corrcoef(scores, [theirs["scores"][edge] for edge in edges])[0, 1]
        difference = np.abs(found["values"][:, 0, 0] - theirs["values"]).max()
        assert correlation > 0.999, correlation
        assert difference < 0.1, difference
        row = {
            "float32": float32,
            "n": len(prompts),
            "scoring_s": scoring,
            "scoring_x": theirs["scoring"] / scoring,
        }
        row |= {"lens_x": lens * len(prompts) / scoring, "faithfulness_s": each}
        rows.append(
            row
            | {
                "faithfulness_x": theirs["faithfulness"] / each,
                "correlation": correlation,
                "difference": difference,
            }
        )
    show(rows)


if __name__ == "__main__":
    main()
