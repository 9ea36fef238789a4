"""Clean and donor runs that are kept from one unit to the next."""

from types import SimpleNamespace

import numpy as np
import pytest
from tokenised import task_of

import common
from common.circuits import EMPTY, Circuit
from common.engine.handle import opened
from common.engine.loading import Source
from common.patching.ablations import settings
from common.patching.gates import gate_effects
from common.patching.recent import recall
from common.patching.scoring import evaluate, gradient_effects


def test_the_least_recently_used_make_room():
    engine, made = SimpleNamespace(cache={}), []
    for key, size in zip("abacabzz", [4, 4, 4, 4, 4, 4, 11, 11]):
        recall(engine, "runs", key, lambda key=key: made.append(key), size, budget=10)
        assert sum(size for _, size in engine.cache["recent"]["runs"].values()) <= 10
    assert "".join(made) == "abcbzz"


def test_a_handle_holds_no_runs_after_an_audit(toy):
    handle = common.load(toy["model"], device="cpu")
    common.resample(**toy | {"model": handle}, method="ap", n_subsets=10)
    with opened(Source(handle), "cpu") as model:
        assert "recent" not in model.engine.cache
        assert model.engine.kept_packs == 2


def test_what_is_kept_changes_no_digit_and_spares_the_runs(model_of, monkeypatch):
    model = model_of(float32=False)
    engine, task = model.engine, task_of(model, "ioi", n=4)
    asked, metrics = (engine, task, task.discovery, "heads"), ["logit_diff", "kl"]
    units = [
        lambda s: gate_effects(*asked, [s], metrics)["effects"],
        lambda s: gradient_effects(*asked, [s], metrics, "swap")["effects"],
        lambda s: evaluate(*asked, s, [Circuit((1, 6)), EMPTY], metrics)["values"],
    ]
    every, fresh = settings(["abc", "swap"]), []
    for setting in every:
        for unit in units:
            monkeypatch.setattr(engine, "cache", {})
            fresh.append(unit(setting))
    for _ in range(2):
        kept = [unit(setting) for setting in every for unit in units]
        assert all(map(np.array_equal, kept, fresh))
    units[0](every[0])
    for forward in "record", "outputs_on":
        monkeypatch.setattr(engine, forward, lambda *_: pytest.fail("it ran again"))
    assert np.array_equal(units[2](every[0]), fresh[2])
