# /// script
# requires-python = ">=3.11,<3.12"
# dependencies = ["auto-circuit==1.0.1", "transformer-lens<3", "transformers<5", "pyarrow<21"]
# [tool.uv]
# exclude-newer = "2027-01-01T00:00:00Z"
# ///
"""auto-circuit's side of edges.py, in an environment of its own. Job and result are JSON."""

import ctypes
import json
import re
import sys
import time
from pathlib import Path

import torch
from auto_circuit.data import PromptDataLoader, PromptDataset
from auto_circuit.experiment_utils import load_tl_model
from auto_circuit.prune_algos.mask_gradient import mask_gradient_prune_scores
from auto_circuit.types import AblationType
from auto_circuit.utils.ablation_activations import src_ablations
from auto_circuit.utils.graph_utils import patch_mode, patchable_model


def our_name(edge):
    def end(name):
        name = {"Resid Start": "input", "Resid End": "logits"}.get(name, name).replace("MLP ", "m")
        name = re.sub(r"A(\d+)\.(\d+)", r"a\1.h\2", name)
        return re.sub(r"\.([QKV])$", lambda match: f"<{match[1].lower()}>", name)

    return f"{end(edge.src.name)}->{end(edge.dest.name)}"


def main():
    job, cpu = json.loads(Path(sys.argv[1]).read_text()), torch.device("cpu")
    if job["tuned"]:  # the allocator settings that we run under, which spare it page faults too
        ctypes.CDLL(None).mallopt(-1, 1 << 30)
        ctypes.CDLL(None).mallopt(-4, 0)
    model = patchable_model(
        load_tl_model("gpt2", cpu),
        factorized=True,
        slice_output="last_seq",
        separate_qkv=True,
        device=cpu,
    )
    clean, corrupted, correct, incorrect = (
        torch.tensor(job[key]) for key in ("clean", "corrupted", "correct", "incorrect")
    )
    # Its gradient is on its first prompt, at mask 0, and its mask moves towards the second.
    loader = PromptDataLoader(
        PromptDataset(clean, corrupted, correct, incorrect),
        seq_len=None,
        diverge_idx=0,
        batch_size=8,
    )
    scoring = float("inf")
    for _ in range(2):  # the first round is slower
        start = time.perf_counter()
        scores = mask_gradient_prune_scores(model, loader, None, "logit", "avg_diff", mask_val=0.0)
        scoring = min(scoring, time.perf_counter() - start)
    kept = set(job["circuit"])
    dropped = {edge for edge in model.edges if our_name(edge) not in kept}
    differences, faithfulness = [], 0
    for batch in loader:
        ablated = src_ablations(model, batch.corrupt, AblationType.RESAMPLE)
        with torch.inference_mode(), patch_mode(model, ablated, dropped):
            start = time.perf_counter()
            logits = model(batch.clean)[model.out_slice]
            faithfulness += time.perf_counter() - start
        gaps = logits.gather(1, batch.answers) - logits.gather(1, batch.wrong_answers)
        differences += gaps.flatten().tolist()
    by_edge = {our_name(edge): edge.prune_score(scores).item() for edge in model.edges}
    result = {
        "scoring": scoring,
        "faithfulness": faithfulness,
        "scores": by_edge,
        "values": differences,
    }
    Path(sys.argv[1]).write_text(json.dumps(result))


if __name__ == "__main__":
    main()
