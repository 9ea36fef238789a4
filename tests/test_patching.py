import numpy as np
import oracle
import pytest
import torch
from tiny import FAMILIES, plain
from tokenised import task_of

from common.circuits import EMPTY, FULL, Circuit
from common.patching.ablations import ABLATIONS, Setting, settings
from common.patching.gates import gate_effects, path_shares
from common.patching.masks import learn_ranking, soft_top
from common.patching.metrics import METRICS
from common.patching.scoring import evaluate, gradient_effects
from common.stats.faithfulness import ratio

CORRUPT = Setting("corrupt", "abc")
EVERYWHERE = slice(None)


def dropped(engine, circuit):
    parts = [*range(engine.shape.n_heads), "mlp"]
    every = [(layer, part, EVERYWHERE) for layer in range(engine.shape.n_layers) for part in parts]
    return [part for part, kept in zip(every, circuit.mask(len(every))) if not kept]


@pytest.mark.parametrize("family", FAMILIES)
def test_circuits_and_effects_match_plain_hooks(family, model_of, folder_of):
    engine, model, task = (
        model_of(family).engine,
        plain(folder_of(family)),
        task_of(model_of(family), "ioi"),
    )
    circuits = [
        Circuit((1, 4, 5, 7, 9)),
        Circuit((6,), complement=True),
        Circuit((9,), complement=True),
        EMPTY,
    ]
    values = evaluate(engine, task, range(4), "heads+mlps", CORRUPT, circuits, list(METRICS))[
        "values"
    ]
    ap, ig = (
        gradient_effects(engine, task, range(4), "heads+mlps", [CORRUPT], ["logit_diff"], path)[
            "effects"
        ]
        for path in (None, "abc")
    )
    for i, prompt in enumerate(task.prompts[:4]):
        donor = oracle.donated(model, prompt, [prompt.corrupted["abc"]])
        full = oracle.run(model, prompt.clean)[0].detach()
        for found, circuit in zip(values[i], circuits):
            logits = oracle.ablate(model, prompt, donor, dropped(engine, circuit), 4)
            np.testing.assert_allclose(
                found, [oracle.metric(m, logits, prompt, full) for m in METRICS], atol=3e-4
            )
        for found, path in (ap, None), (ig, prompt.corrupted["abc"]):
            np.testing.assert_allclose(
                found[i, 0, 0], oracle.attribution(model, prompt, donor, 4, path), atol=3e-4
            )


@pytest.mark.parametrize("family", ["gpt2", "pythia", "gemma2"])
@pytest.mark.parametrize("kept", [(), (4, 9, 14), (1, 14), (4, 7), (2, 4, 12)])
def test_a_pass_that_skips_what_is_wholly_ablated_matches_plain_hooks(
    family, kept, model_of, folder_of
):
    """Alone in its pass, a circuit spares the layers that it has no part in."""
    engine, model, circuit = model_of(family).engine, plain(folder_of(family)), Circuit(kept)
    task = task_of(model_of(family), "ioi")
    values = evaluate(engine, task, range(3), "heads+mlps", CORRUPT, [circuit], ["logit_diff"])
    for found, prompt in zip(values["values"].flatten(), task.prompts):
        donor = oracle.donated(model, prompt, [prompt.corrupted["abc"]])
        logits = oracle.ablate(model, prompt, donor, dropped(engine, circuit), 4)
        assert found == pytest.approx(oracle.metric("logit_diff", logits, prompt), abs=3e-4)


def test_every_setting_matches_plain_hooks(model_of, folder_of):
    engine, model, task = model_of().engine, plain(folder_of()), task_of(model_of(), "ioi", n=20)
    every, circuit = settings(task.corruptions), Circuit((2, 4, 6, 13))
    assert len(every) == 8
    effects = gradient_effects(engine, task, range(5), "heads+mlps", every, ["logit_diff"], None)[
        "effects"
    ]
    for s, setting in enumerate(every):
        values = evaluate(engine, task, range(5), "heads+mlps", setting, [circuit], ["logit_diff"])[
            "values"
        ]
        for i, prompt in enumerate(task.prompts[:5]):
            donor = oracle.donated(model, prompt, setting.donors(task, i))
            logits = oracle.ablate(model, prompt, donor, dropped(engine, circuit), 4)
            assert values[i, 0, 0] == pytest.approx(
                oracle.metric("logit_diff", logits, prompt), abs=2e-4
            )
            np.testing.assert_allclose(
                effects[i, s, 0], oracle.attribution(model, prompt, donor, 4), atol=3e-4
            )


@pytest.mark.parametrize("ablation", ABLATIONS)
def test_keeping_every_head_gives_one_and_none_zero(ablation, model_of, folder_of):
    """Against m(full) and m(empty) from plain hooks, so that it is no identity."""
    model, task, setting = (
        plain(folder_of()),
        task_of(model_of(), "ioi", n=20),
        Setting.of(ablation, "abc"),
    )
    every_head = [(layer, head, EVERYWHERE) for layer in range(3) for head in range(4)]
    prompt, circuits = task.prompts[0], [Circuit.of(range(12)), EMPTY]
    donor = oracle.donated(model, prompt, setting.donors(task, 0))
    full, empty = (
        oracle.metric("logit_diff", oracle.ablate(model, prompt, donor, d, 4), prompt)
        for d in ([], every_head)
    )
    kept = evaluate(model_of().engine, task, [0], "heads", setting, circuits, ["logit_diff"])[
        "values"
    ].flatten()
    assert [ratio(np.array([m, full, empty])) for m in kept] == pytest.approx([1, 0], abs=1e-3)


def test_a_head_can_be_kept_at_named_positions(model_of, folder_of):
    model, task = plain(folder_of()), task_of(model_of(), "ioi")
    circuit = Circuit((1, 6, 9), positions=((1, "s1+1"), (1, "s2"), (9, "end")))
    values = evaluate(
        model_of().engine, task, range(6), "heads", CORRUPT, [circuit, FULL], ["logit_diff"]
    )["values"]
    for found, prompt in zip(values[:, 0, 0], task.prompts):
        subject = [i for i, token in enumerate(prompt.clean) if token == prompt.incorrect[0]]
        every = range(len(prompt.clean))
        kept = {(0, 1): [subject[0] + 1, subject[1]], (1, 2): every, (2, 1): [every[-1]]}
        gone = [
            (la, h, [i for i in every if i not in kept.get((la, h), [])])
            for la in range(3)
            for h in range(4)
        ]
        logits = oracle.ablate(
            model, prompt, oracle.donated(model, prompt, [prompt.corrupted["abc"]]), gone, 4
        )
        assert found == pytest.approx(oracle.metric("logit_diff", logits, prompt), abs=2e-4)


def test_a_mask_finds_the_heads_that_matter(folder_of, prompts_csv, tmp_path, model_of):
    """All but two heads are silenced, so the answer is known."""
    from common.engine.loading import Source, load

    model = plain(folder_of())
    for layer, block in enumerate(model.transformer.h):
        for head in range(4):
            block.attn.c_proj.weight.data[8 * head : 8 * head + 8] *= (layer, head) in (
                (0, 1),
                (1, 3),
            )
    model.save_pretrained(tmp_path)
    model_of().tokenizer.save_pretrained(tmp_path)
    with load(Source(str(tmp_path), float32=True), "cpu") as two_heads:
        task, setting = task_of(two_heads, prompts_csv), Setting("corrupt", "corrupted")
        start = [0 if head in (1, 7) else 1 + head for head in range(12)]  # the worst order
        scores = learn_ranking(two_heads.engine, task, range(8), "heads", setting, start, 0)
    assert set(np.argsort(-scores["scores"])[:2]) == {1, 7}


def test_a_soft_top_k_keeps_k_and_has_the_gradient_of_its_values():
    scores = torch.tensor([2.0, -1, 0.5, 0, 4], dtype=torch.float64, requires_grad=True)
    assert soft_top(scores, 2.5).sum().item() == pytest.approx(2.5)
    assert torch.autograd.gradcheck(lambda x: soft_top(x, 2.5), scores, eps=1e-4)


@pytest.mark.parametrize(("family", "mlps"), [("gpt2", False), ("pythia", True), ("llama", True)])
def test_gate_effects_match_plain_hooks(family, mlps, model_of, folder_of):
    model, task = plain(folder_of(family)), task_of(model_of(family), "ioi")
    nodes, metrics = "heads+mlps" if mlps else "heads", ["kl", "logit_diff"]
    found = gate_effects(model_of(family).engine, task, range(3), nodes, [CORRUPT], metrics)
    for effects, prompt in zip(found["effects"][:, 0, 1], task.prompts):
        donor, expected = oracle.donated(model, prompt, [prompt.corrupted["abc"]]), 0
        for g in 0.1, 0.3, 0.5, 0.7, 0.9:
            gates = torch.full((3, 5), g, requires_grad=True)

            def change(kind, layer, value, gates=gates, donor=donor):
                if kind == "mlp" and not mlps:
                    return value
                own = gates[layer, 4] if kind == "mlp" else gates[layer, :4].repeat_interleave(8)
                return own * value + (1 - own) * donor[kind, layer]

            logits = oracle.run(model, prompt.clean, change)[0]
            value = logits[prompt.correct[0]] - logits[prompt.incorrect[0]]
            expected += torch.autograd.grad(value, gates)[0][:, : 4 + mlps].flatten() / 5
        np.testing.assert_allclose(effects, expected, atol=3e-4)


@pytest.mark.parametrize("family", ["gpt2", "pythia", "gemma2"])
@pytest.mark.parametrize("setting", [CORRUPT, Setting("mean", "abc")], ids=lambda s: s.ablation)
def test_gate_effects_of_edges_are_the_slopes_of_true_edge_patching(family, setting, model_of):
    engine, task = model_of(family).engine, task_of(model_of(family), "ioi")
    found = gate_effects(engine, task, range(3), "edges", [setting], ["logit_diff"])["effects"]
    slopes = path_shares(engine, task, range(3), "edges", setting, "logit_diff", [(EMPTY, FULL)], 5)
    assert np.abs(slopes["sums"]).max() > 0.05
    np.testing.assert_allclose(found[:, 0, 0].sum(0), slopes["sums"][0], atol=1e-3)


def test_shares_add_up_to_the_change_between_two_circuits(model_of):
    engine, task = model_of().engine, task_of(model_of(), "ioi")
    ends = Circuit((1, 6), positions=((1, "s2"),)), Circuit((6, 9), complement=True)
    asked = engine, task, range(4), "heads", CORRUPT
    first, second = evaluate(*asked, ends, ["logit_diff"])["values"].sum(0)[:, 0]
    shares = path_shares(*asked, "logit_diff", [ends], 30)["sums"][0]
    assert shares.sum() == pytest.approx(second - first, rel=0.02)
    assert shares[9] == 0  # it is in neither


def test_the_rest_of_a_circuit_lacks_its_heads_at_their_positions_only(model_of, folder_of):
    model, task = plain(folder_of()), task_of(model_of(), "ioi")
    rest, prompt = Circuit((1, 6), positions=((1, "s2"),)).rest(), task.prompts[0]
    found = evaluate(model_of().engine, task, [0], "heads", CORRUPT, [rest], ["logit_diff"])
    donor = oracle.donated(model, prompt, [prompt.corrupted["abc"]])
    gone = [(0, 1, [prompt.positions["s2"]]), (1, 2, EVERYWHERE)]
    expected = oracle.metric("logit_diff", oracle.ablate(model, prompt, donor, gone, 4), prompt)
    assert found["values"].item() == pytest.approx(expected, abs=2e-4)
