"""What a run says before its long work is done."""

import logging

import common
from common.instruments.sensitivity import measure


def test_eight_verdicts_are_told_before_the_cvs_and_stand(toy, monkeypatch):
    told, variation = [], measure._variation
    monkeypatch.setattr(logging.getLogger("common.verdicts.early"), "info", told.append)
    monkeypatch.setattr(measure, "_variation", lambda s: told.append("CVs") or variation(s))
    verdicts = common.sensitivity(**toy, method="ap")["verdicts"]
    early = dict(line.removeprefix("toy: ").split(",")[0].split("? ") for line in told[:-1])
    final = dict(zip(verdicts["question"], verdicts["answer"]))
    del final["stable across prompts"]
    assert (told[-1], early) == ("CVs", final)
