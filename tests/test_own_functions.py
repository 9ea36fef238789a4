"""Users' own metrics and methods: their results, and that one never stands in for another."""

import functools
import threading

import numpy as np
import pandas as pd
import pytest
import torch
from planted import MAIN, OTHER, plant, write_prompts
from tiny import make_tokenizer, plain

import common
from common import AuditError
from common.engine import loading
from common.work.sameness import fingerprint

HEADS = [f"L{layer}H{head}" for layer in range(3) for head in range(4)]


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    root = tmp_path_factory.mktemp("planted")
    model = common.load(plant(root / "model", False), device="cpu", float32=True)
    frame = pd.read_csv(write_prompts(root / "cues.csv"), keep_default_na=False).assign(weight=2.0)
    return {"model": model, "tasks": frame, "n_prompts": 10}


@pytest.fixture
def audit(planted, tmp_path):
    return planted | {"out": tmp_path, "no_report": True}


def margin(logits, rows):
    answers = torch.tensor(rows[["token_correct", "token_incorrect"]].to_numpy())
    right, wrong = logits.gather(1, answers).T
    return right - wrong


def answer(results, question):
    return results["verdicts"].set_index("question")["answer"][question]


@pytest.mark.parametrize("method", ["ap", "ig-gates", "exact"])
def test_a_metric_sees_the_users_own_columns(method, planted):
    def weighted(logits, rows):
        return margin(logits, rows) * torch.tensor(rows["weight"].tolist())

    found, usual = (
        common.attribute(**planted, method=method, metric=m) for m in (weighted, "auto")
    )
    np.testing.assert_allclose(found["effect"], 2 * usual["effect"], atol=1e-4)


@pytest.mark.parametrize("method", ["ap", "exact"])
def test_a_metric_gets_true_logits_in_mixed_precision(method, folder_of, prompts_csv, monkeypatch):
    """The engine drops a shift common to the vocabulary, which a raw logit does feel."""
    monkeypatch.setattr(loading, "has_fast_bf16", lambda device: True)
    model = plain(folder_of())
    model.lm_head.weight = torch.nn.Parameter(
        model.lm_head.weight + torch.linspace(-1, 1, model.config.n_embd)
    )
    shared = {"model": model, "tokenizer": folder_of(), "tasks": prompts_csv, "method": method}
    mixed, wide = (
        common.attribute(**shared, float32=f, metric=lambda logits, _: logits[:, 7])["effect"]
        for f in (False, True)
    )
    assert 0 < np.linalg.norm(mixed - wide) < 0.03 * np.linalg.norm(wide)


def test_a_changed_metric_is_neither_reused_nor_joined(audit):
    scale = [1.0]

    def metric(logits, rows):
        return scale[0] * margin(logits, rows)

    first = common.resample(**audit, metric=metric, n_subsets=10)
    same = common.sensitivity(**audit, metric=metric)
    assert len(same["verdicts"]["run"][0].split()) == 2
    assert "metric()" in same["29_faithfulness"]["metric"].tolist()
    scale[0] = 3.0
    other = common.resample(**audit, metric=metric, n_subsets=10)
    assert other["task_check"]["value"][0] == pytest.approx(3 * first["task_check"]["value"][0])
    assert other["circuit_summary"]["components"].equals(first["circuit_summary"]["components"])
    assert answer(same, "minimal") == "yes" and answer(other, "minimal") == "undecided"


def test_a_method_that_returns_scores_is_cut_and_swept(audit):
    def method(prompts):
        return common.attribute(model=audit["model"], tasks=prompts, method="exact")

    common.resample(**audit, method=method, n_subsets=10)
    found = common.sensitivity(**audit, method=method)
    summary = found["circuit_summary"].iloc[0]
    assert summary[["method", "threshold_choice"]].tolist() == ["method()", "faithful"]
    assert MAIN in summary["components"].split()
    assert found["29_thresholds"]["size"].nunique() > 1
    assert (
        found["verdicts"]["sentence"].str.contains("Circuits found by method()", regex=False).any()
    )


def test_stability_is_decided_for_the_users_method(audit):
    asked = []

    def steady(prompts):
        return [MAIN, OTHER]

    def fickle(prompts):
        asked.append(set(prompts.index))
        extra = np.random.default_rng(prompts.index.tolist()).choice(HEADS, 3)
        return [MAIN, OTHER] if len(asked) == 1 else extra.tolist()

    found = common.resample(**audit, method=steady, n_subsets=10)
    assert found["35_resample_complement"]["jaccard"].item() == 1
    found = common.sensitivity(**audit | {"no_report": False}, method=steady)
    assert answer(found, "stable across thresholds") == "inapplicable"
    page = (audit["out"] / "report.html").read_text()
    assert "steady()" in page
    assert "effect (ig-gates)" in page  # the function gives no effects

    found = common.resample(**audit, method=fickle, n_subsets=10)
    assert answer(found, "stable across prompts") == "no"
    assert answer(found, "minimal") == "undecided"  # the same circuit, but of another method
    assert len(set.union(*asked[1:6])) == 5 * len(asked[1]) == 50


def test_scores_can_be_an_array_and_be_cut_to_a_size(audit):
    scores = torch.arange(12.0).view(3, 4)
    found = common.resample(**audit, method=lambda _: -scores, circuit_size=2, n_subsets=10)
    assert found["circuit_summary"]["components"].item() == "L2H2 L2H3"


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"metric": lambda logits, rows: logits.mean()}, r"returned shape \(\)"),
        ({"metric": lambda logits, rows: logits[:, 0].detach()}, "has no gradient"),
        ({"metric": lambda logits, rows: logits[:, 0] / 0}, "NaN or an infinity"),
        ({"metric": margin, "slurm": "gpu", "model": "gpt2"}, "runs in this process"),
        ({"method": lambda prompts: None}, "is None"),
        ({"method": lambda prompts: []}, "found no component"),
        ({"method": lambda prompts: [(7, 0)]}, "has L7H0"),
        ({"method": lambda prompts: ["L0MLP"]}, "pass nodes="),
        ({"method": lambda prompts: [MAIN], "threshold": 0.1}, "chooses the members itself"),
        ({"method": lambda prompts: np.load("absent.npy")}, r"lambda\(\) failed"),
    ],
)
def test_a_faulty_function_is_named(keywords, words, audit):
    with pytest.raises(AuditError, match=words):
        common.resample(**audit | {"skip_task_check": True} | keywords)


CELL = """
import functools, torch
K, WEIGHTS = 3, torch.ones(2)
class Ranker:
    def top(self): return K
@functools.cache
def helper(x, bias=0): return [x + WEIGHTS for _ in range(Ranker().top())]
def method(prompts): return helper(prompts)
"""


def typed(source, cell="<cell 1>"):
    exec(compile(source, cell, "exec"), names := {"__name__": "__main__"})
    return names["method"]


@pytest.mark.parametrize(
    "edit",
    [("= 3,", "= 4,"), ("ones", "zeros"), ("bias=0", "bias=1"), ("x +", "x -"), ("n K", "n -K")],
)
def test_a_function_is_the_same_until_something_that_it_reaches_changes(edit):
    assert fingerprint(typed(CELL)) == fingerprint(typed("\n" + CELL, "<cell 2>"))
    assert fingerprint(typed(CELL)) != fingerprint(typed(CELL.replace(*edit)))


def test_a_function_that_cannot_be_inspected_matches_none():
    assert fingerprint(functools.partial(margin, 1)) != fingerprint(functools.partial(margin, 2))
    locked = functools.partial(margin, threading.Lock())
    assert fingerprint(locked) != fingerprint(locked)


def test_a_method_that_uses_a_model_is_the_same_until_the_weights_change(folder_of):
    model, tokenizer = plain(folder_of()).requires_grad_(True), make_tokenizer()
    handle = common.load(model, tokenizer=tokenizer)

    def method(texts):
        hook = model.transformer.h[0].register_forward_hook(lambda *_: None)
        model(**tokenizer(texts, return_tensors="pt")).logits.sum().backward()
        hook.remove()
        return common.attribute(model=handle, tasks="sva", n_prompts=2, method="ap")

    def after(text):
        method([text])
        return fingerprint(method)

    before = after("The ball")
    assert after("The key to") == before
    model.transformer.wte.weight.data[0, 0] += 1
    assert after("The ball") != before
