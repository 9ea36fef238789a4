"""Edges on GPT-2 beside auto-circuit and TransformerLens, with the results checked to agree.

    uv run python benchmarks/edges.py

The 32 IOI prompts have one length, which auto-circuit needs and which spares it all padding.
Faithfulness is the time for one more circuit of 2% of the edges, the ablated values being at hand.
"""

import json
import subprocess
import tempfile
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import peers
from shared import show, task_of, timed
from transformer_lens.model_bridge import TransformerBridge

from common.circuits import FULL, Circuit
from common.components import names
from common.engine.loading import Source, load
from common.patching.ablations import Setting
from common.patching.scoring import evaluate, gradient_effects
from common.process import tune_process
from common.stats.selection import top

SETTING, METRIC = Setting("corrupt", "abc"), ["logit_diff"]


class Result(NamedTuple):
    scores: np.ndarray
    scoring: float  # seconds
    circuit: Circuit
    values: np.ndarray
    faithfulness: float  # seconds


def ours(engine, task, prompts, circuit=None):
    common = engine, task, prompts, "edges"

    def scored():
        engine.cache.pop("recent", None)  # or a repeat would find the clean and corrupted runs
        return gradient_effects(*common, [SETTING], METRIC, None)

    found, scoring = timed(scored, repeats=3)
    scores = found["effects"].mean(0)[0, 0]
    circuit = circuit or Circuit.where(top(np.abs(scores), len(scores) // 50))
    once = timed(evaluate, *common, SETTING, [FULL], METRIC, repeats=2)[1]
    found, seconds = timed(evaluate, *common, SETTING, [circuit] * 8, METRIC)
    return Result(scores, scoring, circuit, found["values"][:, 0, 0], (seconds - once) / 8)


def auto_circuit(prompts, circuit, tuned):
    job = {"clean": [p.clean for p in prompts], "corrupted": [p.corrupted["abc"] for p in prompts]}
    job |= {"correct": [p.correct for p in prompts], "incorrect": [p.incorrect for p in prompts]}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "job.json"
        path.write_text(json.dumps(job | {"circuit": circuit, "tuned": tuned}))
        subprocess.run(
            ["uv", "run", "--script", Path(__file__).with_name("auto_circuit_peer.py"), path],
            check=True,
        )
        return json.loads(path.read_text())


def main():
    tune_process()  # as the scripts do; peers in this process gain from it too
    with load(Source("gpt2"), "cpu") as model, load(Source("gpt2", float32=True), "cpu") as wide:
        task, edges = task_of(model, "ioi"), names(model.engine.shape, "edges")
        chosen = [i for i, p in enumerate(task.prompts) if len(p.clean) == 17][:32]
        results = {"default": ours(model.engine, task, chosen)}
        circuit = results["default"].circuit
        results["float32"] = ours(wide.engine, task, chosen, circuit)
    prompts = [task.prompts[i] for i in chosen]
    kept = [edges[i] for i in circuit.indices]
    peer = {"as it ships": auto_circuit(prompts, kept, False)}
    peer["with our allocator settings"] = auto_circuit(prompts, kept, True)
    bridge = TransformerBridge.boot_transformers("gpt2", device="cpu").eval()
    lens = timed(peers.lens_attribution, bridge, prompts[:1], "abc", "edge", repeats=2)[1]
    rows = []
    for (version, theirs), (precision, own) in product(peer.items(), results.items()):
        correlation = np.corrcoef(own.scores, [theirs["scores"][edge] for edge in edges])[0, 1]
        difference = np.abs(own.values - theirs["values"]).max()
        assert correlation > 0.999, correlation
        assert difference < 0.1, difference
        rows.append(
            {
                "auto_circuit": version,
                "precision": precision,
                "scoring_s": own.scoring,
                "scoring_x": theirs["scoring"] / own.scoring,
                "lens_x": lens * len(prompts) / own.scoring,
                "faithfulness_s": own.faithfulness,
                "faithfulness_x": theirs["faithfulness"] / own.faithfulness,
                "correlation": correlation,
                "difference": difference,
            }
        )
    show(rows)


if __name__ == "__main__":
    main()
