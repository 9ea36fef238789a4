"""The relative LLC: its definition by plain hooks, its invariance, and a closed form."""

import itertools

import numpy as np
import oracle
import pandas as pd
import pytest
import torch
from tiny import WORDS, make_model, make_tokenizer, plain
from tokenised import task_of

import common
from common.components import parse
from common.slt.coordinates import whitened_blocks
from common.slt.cotangents import gaussian, principal
from common.slt.folds import Folds
from common.slt.losses import RestrictedLoss
from common.slt.restriction import n_params
from common.slt.texts import Prompts
from common.slt.work import work
from common.stats.cut import Cut, offset


def llcs(folder, tasks, out, **options):
    options |= {"skip_task_check": True, "float32": True, "no_report": True, "device": "cpu"}
    tables = common.llc(model=folder, tasks=tasks, out=out, method="ap", **options)
    return tables["10_llc"].merge(tables["10_spectrum"], on="component", suffixes=("", "_"))


@pytest.mark.parametrize("family", ["gpt2", "pythia", "llama"])
def test_work_is_the_loss_with_the_output_at_its_mean(family, model_of, folder_of):
    model, task = plain(folder_of(family)), task_of(model_of(family), "sva")
    prompts, sets = task.prompts[:8], {"L2H1": [(2, 1)], "L0MLP L1H3": [(0, "mlp"), (1, 3)]}
    parsed = [list(map(parse, names.split())) for names in sets]
    found = work(model_of(family).engine, task, range(8), parsed)["work"]
    runs = [oracle.run(model, p.clean) for p in prompts]
    means = {s: torch.cat([r[s][0, 1:] for _, r in runs]).mean(0).detach() for s in runs[0][1]}
    for row, prompt, (full, _) in zip(found, prompts, runs):
        values = {site: mean.expand(1, len(prompt.clean), -1) for site, mean in means.items()}
        for value, parts in zip(row, sets.values()):
            logits = oracle.ablate(model, prompt, values, [(*p, slice(1, None)) for p in parts], 4)
            assert value == pytest.approx(-oracle.metric("kl", logits, prompt, full), rel=2e-3)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_an_offset_is_as_defined_and_leaves_the_heads_siblings_alone(family, model_of, folder_of):
    """Against the same model written with a key and a value head for each query head."""
    engine, prompts = model_of(family).engine, task_of(model_of(family), "sva").prompts[:8]
    sequences, grouped, d = [p.clean for p in prompts], plain(folder_of(family)), engine.d_head
    config = type(grouped.config)(**grouped.config.to_dict() | {"num_key_value_heads": 4})
    model = type(grouped)(config).eval()
    model.load_state_dict(
        {
            name: x.unflatten(0, (2, d)).repeat_interleave(2, 0).flatten(0, 1)
            if name.endswith(("k_proj.weight", "v_proj.weight"))
            else x
            for name, x in grouped.state_dict().items()
        }
    )
    attention, seen = model.model.layers[1].self_attn, {name: [] for name in "qkv"}
    for name, ys in seen.items():
        layer = getattr(attention, f"{name}_proj")
        layer.register_forward_hook(lambda _, x, y, ys=ys: ys.append(y[0, :, 3 * d :].detach()))
    before = [oracle.run(model, tokens)[0].detach() for tokens in sequences]
    (restriction,) = whitened_blocks(engine, sequences, [[parse("L1H3")]])
    assert n_params(restriction) == 3 * d * (d + 1)
    w = torch.randn(1, 3 * d * (d + 1), generator=torch.Generator().manual_seed(0)) / 3
    for (name, ys), block, xi in zip(seen.items(), restriction, w.view(3, d, d + 1)):
        y = torch.cat(ys)
        values, vectors = torch.linalg.eigh(y.T.cov(correction=0))
        root = vectors * values.sqrt() @ vectors.T
        # The same Xi, turned from the eigenvectors of S to the head's own basis.
        xi = block.axes.T @ xi @ torch.block_diag(block.axes, torch.ones(1))

        def move(_, x, out, mean=y.mean(0), root=root, xi=xi):  # noqa: B008
            white = (out[..., 3 * d :] - mean) @ root.inverse()
            u = torch.nn.functional.pad(white, (0, 1), value=1) / (d + 1) ** 0.5
            out[..., 3 * d :] += u @ xi.T @ root

        getattr(attention, f"{name}_proj").register_forward_hook(move)
    after = [oracle.run(model, tokens)[0] for tokens in sequences]
    expected = -np.mean([oracle.metric("kl", q, prompts[0], p) for p, q in zip(before, after)])
    loss = RestrictedLoss(Folds(engine, Prompts(prompts), np.zeros(8, int)), restriction, "kl")
    assert sum(loss(w, np.zeros(1, int))).item() == pytest.approx(expected, rel=2e-3)


def test_each_chain_gets_the_loss_of_its_own_fold_in_any_shift(model_of):
    engine, prompts = model_of().engine, task_of(model_of(), "sva").prompts[:9]
    (restriction,) = whitened_blocks(engine, [p.clean for p in prompts], [[parse("L1H3")]])
    loss = RestrictedLoss(Folds(engine, Prompts(prompts), np.arange(9) % 6, 2), restriction, "kl")
    w = torch.randn(3, loss.size, generator=torch.Generator().manual_seed(0)) / 3
    for dealt in [4, 0, 2], [3, 5, 1]:
        for found, own, fold in zip(sum(loss(w, np.array(dealt))), w, dealt):
            alone = prompts[fold::6]
            folds = Folds(engine, Prompts(alone), np.zeros(len(alone), int))
            mean = sum(RestrictedLoss(folds, restriction, "kl")(own[None], np.zeros(1, int)))
            assert found.item() == pytest.approx(mean.item() * len(alone) * 6 / 9, rel=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_principal_cotangents_beat_gaussian_ones(family, model_of, folder_of):
    engine, texts = model_of(family).engine, Prompts(task_of(model_of(family), "sva").prompts[:1])
    run = engine.record(*texts.packs(engine))
    model = plain(folder_of(family))
    cap = getattr(model.config, "final_logit_softcapping", None) or 1e4

    def log_q(hidden):
        return (cap * torch.tanh(model.lm_head(hidden) / cap)).log_softmax(-1)

    hidden = run.hidden[0, 0]
    exact = torch.autograd.functional.hessian(lambda h: -log_q(hidden).exp() @ log_q(h), hidden)
    errors = []
    for kind in principal, gaussian:
        draws = torch.stack([kind(engine, texts, run, 32, seed)[:, 0] for seed in range(40)])
        models = draws.mT @ draws / 32
        assert (models.mean(0) - exact).norm() < 0.2 * exact.norm()
        errors.append((models - exact).norm(dim=(1, 2)).mean())
    assert errors[0] < errors[1] / 2


def test_a_change_of_basis_changes_the_absolute_llc_and_not_the_relative(toy, tmp_path):
    model, generator = plain(toy["model"]), torch.Generator().manual_seed(0)
    attention = model.transformer.h[1].attn
    q, k, v = (slice(start + 16, start + 24) for start in (0, 32, 64))  # of L1H2
    a, b = (torch.randn(8, 8, generator=generator) + 4 * torch.eye(8) for _ in range(2))
    for x in attention.c_attn.weight.data, attention.c_attn.bias.data:
        x[..., q], x[..., k], x[..., v] = x[..., q] @ a, x[..., k] @ a.inverse().T, x[..., v] @ b
    attention.c_proj.weight.data[16:24] = b.inverse() @ attention.c_proj.weight.data[16:24]
    model.save_pretrained(tmp_path / "turned")
    make_tokenizer().save_pretrained(tmp_path / "turned")

    def both(**options):
        folders = toy["model"], tmp_path / "turned"
        return (
            llcs(f, toy["tasks"], toy["out"], components="L1H2", **options).iloc[0] for f in folders
        )

    one, other = both()
    assert (one["status"], other["status"], one["scale"]) == ("ok", "ok", "relative")
    assert one["work"] == pytest.approx(other["work"], rel=1e-3)
    for name in "llc", "llc_quadratic", "effective_rank":
        assert one[f"{name}_se"] < 0.1 * one[name]
        assert one[name] == pytest.approx(other[name], abs=3 * 2**0.5 * one[f"{name}_se"])
    one, other = both(scale="absolute", max_steps=20, n_probes=16)
    assert other["fisher_trace"] > 2 * one["fisher_trace"]


def copying_model(folder, k, strength):
    """One head that copies the symbol which a prompt repeats, to a logit of `strength`."""
    make_model("gpt2", folder, n_layer=1, n_head=1, tie_word_embeddings=False)
    model, tokenizer = plain(folder), make_tokenizer()
    symbols = [tokenizer.encode(f" {word}")[0] for word in WORDS[:k]]
    for name, parameter in model.named_parameters():
        parameter.data.fill_(float("ln_" in name and name.endswith("weight")))
    (block,), eye = model.transformer.h, torch.eye(k)
    # Each symbol is +1 and -1 in places of its own, so a norm multiplies it by sqrt(32 / 2).
    model.transformer.wte.weight.data[symbols, : 2 * k] = torch.cat([eye, -eye], dim=1)
    block.attn.c_attn.weight.data[:k, 64 : 64 + k] = eye / 4
    block.attn.c_proj.weight.data[:k, 16 : 16 + 2 * k] = torch.cat([eye, -eye], dim=1) / 100
    model.lm_head.weight.data[symbols, 16 : 16 + k] = eye * strength * 25
    # The last norm passes on a constant there, which puts every other token out of the running.
    model.transformer.ln_f.weight.data[31], model.transformer.ln_f.bias.data[31] = 0, 1
    model.lm_head.weight.data[symbols, 31] = 30
    model.save_pretrained(folder)
    rows = [
        (f" {word}" * count, word, WORDS[9])
        for word, count in itertools.product(WORDS[:k], range(2, 2 + 40 // k))
    ]
    pd.DataFrame(rows, columns=["clean", "correct", "incorrect"]).to_csv(folder / "task.csv")


@pytest.mark.parametrize("strength", [0.08, 0.16])
@pytest.mark.parametrize("k", [2, 4, 8])
def test_a_head_that_copies_one_of_k_symbols(k, strength, tmp_path):
    copying_model(tmp_path, k, strength)
    found = llcs(
        tmp_path,
        tmp_path / "task.csv",
        tmp_path / "out",
        components="L0H0",
        no_bos=True,
        rel_error=0.03,
    ).iloc[0]
    d = k * (k - 1)
    assert found["status"] == "ok"
    assert found["n_params"] == d  # q and k are constant, and have no coordinates
    assert found["work"] == pytest.approx(strength**2 * (k - 1) / k**2 / 2, rel=0.15)
    assert found["llc"] == pytest.approx(10 * d / (d + 20), rel=0.1)
    assert found["llc_quadratic"] == pytest.approx(10 * d / (d + 20), rel=0.1)


def test_a_head_that_does_no_work_is_idle(tmp_path):
    copying_model(tmp_path, 4, 0.01)
    found = llcs(tmp_path, tmp_path / "task.csv", tmp_path / "out", components="L0H0", no_bos=True)
    assert found["status"].item() == "idle"
    assert found[["llc", "llc_quadratic"]].isna().all(axis=None)
    assert 0 < found["work"].item() < 1e-4
    assert "idle" in common.report(tmp_path / "out").read_text()


def test_the_prompt_error_is_the_spread_over_sets_of_prompts(toy):
    runs = pd.concat(
        llcs(
            toy["model"],
            "sva",
            toy["out"],
            components="L2H1",
            seed=seed,
            n_prompts=24,
            threshold=0.1,
        )
        for seed in range(8)
    )
    stated = np.hypot(runs["llc_se_prompts"], runs["llc_se"]).mean()
    assert runs["llc"].std() > 2 * runs["llc_se"].mean()
    assert 0.55 < stated / runs["llc"].std() < 1.8


def test_the_cut_ignores_outliers_and_its_error_is_its_spread():
    rng, fits = np.random.default_rng(0), []
    for _ in range(40):
        amounts = np.exp(rng.uniform(-9, -2, 60))
        llc = 3 * amounts**-0.25 * np.exp(rng.normal(0, 0.3, 60))
        llc[:4] *= [1e3, 1e-3, 1e3, 1e-3]
        fits.append(Cut.fit(amounts, llc, rng).logarithm(0.01))
    values, errors = np.transpose(fits)
    assert values.mean() == pytest.approx(np.log(3 * 0.01**-0.25), abs=0.03)
    assert errors.mean() == pytest.approx(values.std(), rel=0.35)
    assert np.isnan(Cut.fit(amounts[:5], llc[:5], rng).slope)
    assert offset(np.array([1.05, 1.05, 9, np.nan]), np.full(4, 0.02))[0] == np.log(1.05)
