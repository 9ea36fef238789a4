import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright
from tiny import ROOT

import common
from common.cli import script
from common.output import methods
from common.output.dossier import dossiers
from common.output.reading import reading
from common.output.store import Store
from common.output.verdicts import headline, verdicts

BROWSER = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
HOSTILE = "</script><img src=x onerror=alert(1)>"


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_every_chart_draws_offline_and_text_stays_text(toy, tmp_path):
    prompts = pd.read_csv(toy["tasks"][0])
    prompts["structure"] = np.where(prompts.index % 2, HOSTILE, "=1+1")
    toy["tasks"] = tmp_path / "=<img src=y>.csv"
    prompts.to_csv(toy["tasks"], index=False)
    toy |= {"nodes": "edges", "threshold": 0.03}
    common.llc(**toy, n_probes=16, components="circuit", localization=[2000, 4000])
    common.sensitivity(**toy)
    common.resample(**toy, n_subsets=10)
    report, trouble = common.report(toy["out"]), []
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        page = playwright.chromium.launch(executable_path=BROWSER, args=quiet).new_page()
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on(
            "request",
            lambda request: request.url != report.as_uri() and trouble.append(request.url),
        )
        page.on("pageerror", lambda error: trouble.append(error))
        page.goto(report.as_uri())
        page.wait_for_selector("body[data-drawn]")
        marks = [chart.locator(".role-mark > *").count() for chart in page.locator(".chart").all()]
        assert page.locator("img").count() == 0
        assert HOSTILE in page.locator("body").text_content()
    assert not trouble
    assert len(marks) == 20
    assert min(marks) > 0
    for suffix, start in ("png", b"\x89PNG"), ("pdf", b"%PDF"):
        assert [path.read_bytes()[:4] for path in toy["out"].glob(f"figures/*/*.{suffix}")] == [
            start
        ] * 20
    stored = pd.read_csv(toy["out"] / "35_templates.csv")
    assert (stored["task"][0], stored["structure"][1]) == ("'=<img src=y>", "'=1+1")


def test_the_printed_command_reproduces_the_run(toy, tmp_path, monkeypatch):
    monkeypatch.setattr("common.cli._show_log", lambda: None)
    common.resample(
        **toy,
        n_subsets=10,
        metric="prob_diff",
        no_bos=True,
        skip_task_check=True,
        circuit="L1H1 2.2",
    )
    (run,) = Store(toy["out"]).runs()
    _, command, *arguments = shlex.split(methods.command(run))
    script(
        command,
        "",
        [*arguments, "--out", str(tmp_path / "again"), "--no-report", "--device", "cpu"],
    )
    (again,) = Store(tmp_path / "again").runs()
    assert again.manifest["run"] == run.manifest["run"]


@pytest.fixture
def tables():
    """A stored audit, in which every check is then made to pass."""
    found = dossiers(Store(ROOT / "tests" / "format_1").latest())[0].measured
    put(found["circuit_summary"], "faithfulness", 0.9, 1.0)
    put(found["35_resample_complement"], "jaccard", 0.8, 0.9)
    put(found["35_resample_complement"], "jaccard_null", 0.3, 0.4)
    put(found["29_alternatives"], "change", -0.1, 0.1)
    return found


def put(table, name, lo, hi):
    table[name], table[f"{name}_lo"], table[f"{name}_hi"] = (np.add(lo, hi) / 2, lo, hi)


@pytest.mark.parametrize(
    ("stem", "name", "interval", "answers", "overall"),
    [
        ("circuit_summary", "faithfulness", (0.8, 1.2), "yyyyy", "yes"),
        ("circuit_summary", "faithfulness", (0.75, 0.9), "uyyyy", "undecided"),
        ("circuit_summary", "faithfulness", (1.3, 1.5), "nyyyy", "no"),
        ("35_resample_complement", "jaccard", (0.65, 0.9), "yuyyy", "undecided"),
        ("35_resample_complement", "jaccard", (0.5, 0.6), "ynyyy", "no"),
        ("35_resample_complement", "jaccard_null", (0.7, 0.85), "yuyyy", "undecided"),
        ("29_alternatives", "change", (-0.5, -0.3), "yynnn", "no"),
    ],
)
def test_verdicts_follow_their_rules(stem, name, interval, answers, overall, tables):
    put(tables[stem], name, *interval)
    found = verdicts(tables)
    assert "".join(verdict.answer[0] for verdict in found) == answers
    assert headline(found)[0] == overall


def test_a_stable_but_unfaithful_circuit_does_not_read_as_good(tables):
    put(tables["circuit_summary"], "faithfulness", 0.4, 0.5)
    sweep = tables["29_thresholds"].assign(size=range(130, 0, -10))
    put(sweep, "faithfulness_heldout", np.where(sweep["size"] >= 90, 0.85, 0.75), 0.95)
    found = verdicts(tables | {"29_thresholds": sweep})
    assert headline(found)[1].startswith("Do not trust")
    assert "smallest faithful circuit in the sweep has 90 components" in found[0].sentence


def test_the_reading_and_its_confidence():
    names = pd.DataFrame({"component": list("abcdefg")})
    cv = {"cv_normalized": [0.1, 2, 0.1, 0.1, 0.1, 0.1, 0.1], "cv_normalized_se": 0.01}
    cv |= {"cv_normalized_lo": 0, "cv_normalized_hi": 3, "both_signs": names["component"] == "d"}
    llc = {"llc": [1, 1, 9, 9, 5.5, 99, 99], "llc_se": 0.3, "llc_se_prompts": 0.4}
    tables = {
        "29_hyperparam_sensitivity": names.assign(in_circuit=names["component"] != "g", **cv),
        "10_llc": names.assign(**llc, status=["ok"] * 5 + ["not mixed", "ok"]),
        "10_spectrum": names.assign(effective_rank=1.0, effective_rank_se=0.1),
    }
    found = reading(tables, 5, 0.5)
    assert found["reading"].tolist() == [
        "specialized",
        "fragile",
        "polyfunctional",
        "unstable",
        "polyfunctional",
        "",
    ]
    assert found["confidence"][:5].tolist() == pytest.approx([1, 1, 1, 1, 0.8413], abs=1e-3)
    by_median = reading(tables, None, 0.5)
    assert by_median["llc_cut"][0] == 5.5
    assert by_median["doubtful"].tolist() == [False] * 4 + [True, False]
