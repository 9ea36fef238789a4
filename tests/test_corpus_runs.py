"""Miniature runs of script 10 on a corpus, and over checkpoints."""

import gc
import shutil

import distributed
import numpy as np
import pandas as pd
import pytest
import torch
from tiny import WORDS, make_model, make_tokenizer, plain

import common
from common import AuditError
from common.engine import loading
from common.engine.model import Engine
from common.options import LLCOptions
from common.options.checkpoints import in_training_order, step_of
from common.report import trajectory
from common.report.charts import trajectory as charts
from common.work.units import Unit


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("corpus") / "words.txt"
    path.write_text("\n".join(" ".join(rng.choice(WORDS, rng.integers(5, 30))) for _ in range(90)))
    return path


@pytest.fixture(scope="module")
def checkpoints(folder_of, tmp_path_factory):
    """The first is another model, which fails the task, and the second is nearly the last."""
    root = tmp_path_factory.mktemp("training")
    make_model("gpt2", root / "checkpoint-90", seed=1)
    model = plain(folder_of())
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data += 1e-4 * torch.randn_like(weight)
    model.save_pretrained(root / "checkpoint-500")
    make_tokenizer().save_pretrained(root / "checkpoint-500")
    shutil.copytree(folder_of(), root / "checkpoint-1000")
    return sorted(map(str, root.iterdir()))


def test_a_corpus_needs_no_task_and_samples_all_heads(toy, data, tmp_path):
    make_model("gpt2", tmp_path / "flat", n_layer=1, n_head=12, n_embd=24)
    toy |= {"model": tmp_path / "flat", "batch_size": 2, "resolution": 1}
    toy |= {"tasks": None, "no_report": False, "n_probes": 16, "rel_error": 0.2}
    tables = common.llc(**toy, data=data, context=16, n_prompts=60)
    table, about = tables["10_llc"], tables["10_corpus"].iloc[0]
    assert about[["documents_in_file", "documents", "context"]].tolist() == [90, 60, 16]
    assert table["component"].tolist() == [f"L0H{head}" for head in range(12)]
    assert set(table["scale"]) == {"relative"}
    assert (table["status"] == "ok").sum() >= 11
    assert (table["llc_se_prompts"] > 0).all()
    # Chains on fresh minibatches, and probes on a sample that is here the whole corpus.
    quadratic = tables["10_spectrum"]["llc_quadratic"]
    assert np.median(table["llc"] / quadratic) == pytest.approx(1, abs=0.1)
    assert table["llc_over_cut"].median() == pytest.approx(1, abs=0.15)
    assert "words.txt" in (toy["out"] / "report.html").read_text()


def test_two_documents_are_enough_for_every_variant(toy, data):
    toy |= {"tasks": None, "components": "L2H1", "robustness": True, "resolution": 1}
    tables = common.llc(**toy, data=data, context=8, n_prompts=2, max_steps=60)
    assert tables["10_robustness"].filter(like="llc").notna().all(axis=None)


def test_a_task_and_a_corpus_stand_side_by_side_at_equal_settings_only(toy, data):
    toy |= {"components": ["L2H1.qk", "L2H1.ov", "embed"], "n_probes": 16, "max_steps": 30}
    toy |= {"threshold": 0.05, "localization": 2000, "n_prompts": 8}
    tables = common.llc(**toy, data=data, context=8)
    llc = tables["10_llc"].pivot(index="component", columns="task", values="llc")
    beside = tables["10_task_and_corpus"].set_index("component")
    assert set(tables["10_llc"]["scale"]) == {"absolute"}
    assert beside["task_llc"].to_dict() == llc["toy"].to_dict()
    assert beside["corpus_llc"].to_dict() == llc["words.txt"].to_dict()
    assert "3 components" in trajectory.sentences(tables)[0]
    assert [figure.name for figure in charts.figures(tables)] == ["task_and_corpus"]
    assert common.llc(**toy)["10_llc"]["run"][0] == tables["10_llc"]["run"][0]
    assert "10_task_and_corpus" not in common.llc(
        **toy | {"localization": 3000, "components": "L2H1.qk"}
    )
    assert not (toy["out"] / "10_task_and_corpus.csv").exists()


def test_a_trajectory_holds_one_model_at_a_time_and_resumes(toy, data, checkpoints, monkeypatch):
    def engines():
        return sum(type(thing) is Engine for thing in gc.get_objects())

    gc.collect()
    others, held, read = engines(), [], loading._read
    monkeypatch.setattr(loading, "_read", lambda *x: held.append(engines() - others) or read(*x))
    toy |= {"tasks": None, "data": data, "context": 8, "components": ["L2H0", "L2H1", "L2H2"]}
    toy |= {"batch_size": 2}
    tables = common.llc(**toy | {"model": checkpoints, "no_report": False})
    table = tables["10_trajectory"]
    assert held == [0, 0, 0]
    assert table["step"].tolist() == [90] * 3 + [500] * 3 + [1000] * 3
    assert set(table["scale"]) == {"absolute"}
    assert list((toy["out"] / "figures").glob("*/trajectory.png"))
    # Shared data and noise: models that barely differ have LLCs far closer than their errors.
    near, last = (table[table["step"] == step].reset_index() for step in (500, 1000))
    assert ((near["llc"] - last["llc"]).abs() < 0.3 * last["llc_se"]).all()
    monkeypatch.undo()
    monkeypatch.setattr(Unit, "run", None)
    alone = common.llc(**toy | {"model": checkpoints[2], "scale": "absolute"})
    assert alone["10_llc"]["llc"].tolist() == table["llc"][:3].tolist()
    again = common.llc(**toy | {"model": checkpoints[::-1]})
    pd.testing.assert_frame_equal(again["10_trajectory"], table)


def test_a_trajectory_follows_the_last_checkpoints_circuit(toy, checkpoints):
    toy |= {
        "components": "circuit",
        "n_prompts": 10,
        "threshold": 0.1,
        "scale": "relative",
        "n_probes": 16,
    }
    tables = common.llc(**toy | {"model": checkpoints[::2]})
    first, last = (rows for _, rows in tables["10_trajectory"].groupby("step"))
    assert first["component"].tolist() == tables["10_llc"]["component"].tolist()
    assert last["llc"].tolist() == tables["10_llc"]["llc"].tolist()
    named = {"model": checkpoints[2], "components": first["component"], "skip_task_check": True}
    alone = common.llc(**toy | named)["10_llc"]
    for column in "work", "llc":
        assert first[column].tolist() == pytest.approx(alone[column].tolist(), rel=1e-3)


def test_checkpoints_spread_over_workers(toy, data, checkpoints, tmp_path):
    toy |= {"tasks": None, "data": data, "context": 8, "components": "L2H0", "model": checkpoints}
    here = common.llc(**toy)["10_trajectory"]
    with distributed.LocalCluster(1, 1, processes=False, dashboard_address=None) as cluster:
        toy |= {"out": tmp_path / "spread", "scheduler": cluster.scheduler_address}
        there = common.llc(**toy)["10_trajectory"]
    assert there["llc"].tolist() == pytest.approx(here["llc"], rel=0.02)


def test_checkpoints_of_two_models_are_refused(toy, data, tmp_path):
    make_model("gpt2", tmp_path / "other", n_layer=2)
    toy |= {"model": [tmp_path / "other", toy["model"]], "tasks": None, "components": "L1H0"}
    with pytest.raises(AuditError, match="a trajectory follows one model"):
        common.llc(**toy, data=data, context=4, batch_size=1, max_steps=20)


def test_steps_are_read_from_names():
    steps = {"EleutherAI/pythia-70m@step1000": 1000, "run-7/checkpoint-500": 500, "out/0200": 200}
    steps |= {"olmo@stage1-step140000-tokens294B": 140_000, "m/global_step_8": 8, "gpt2": None}
    steps |= {"pythia-70m@main": None, "step-10k": None, "step5/final": None, "step5/step6": 6}
    assert {name: step_of(name) for name in steps} == steps
    ordered = in_training_order(["init", "step10", "step9", "step10", "main"])
    assert ordered == ["init", "step9", "step10", "main"]


def test_defaults_follow_the_corpus_the_components_and_the_checkpoints():
    def chosen(**flags):
        options = LLCOptions(**flags)
        return options.tasks, options.components, options.scale

    assert chosen() == (("ioi", "sva"), ("circuit", "controls"), "relative")
    assert chosen(data="a") == ((), ("all",), "relative")
    assert chosen(data="a", tasks="ioi") == (("ioi",), ("circuit", "controls"), "relative")
    assert chosen(components="L0H0 model")[2] == chosen(revision=["a", "b"])[2] == "absolute"
    assert chosen(revision=["a", "b"], resolution=5)[2] == "relative"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"components": "embed", "scale": "relative"}, "only on --scale absolute"),
        ({"components": "L0MLP.qk"}, "only a head"),
        ({"context": 64}, "none is given"),
        ({"data": "a", "components": "circuit"}, "give --tasks as well"),
        ({"model": ["a", "b"], "revision": ["c", "d"]}, "not to both"),
        ({"model": [".", "misspelled"]}, "no folder misspelled"),
        ({"revision": ["a", "b"], "circuit_size": 3}, "describes a --circuit"),
    ],
    ids=str,
)
def test_flags_without_a_meaning_are_refused(flags, message):
    with pytest.raises(AuditError, match=message):
        LLCOptions(**flags)
