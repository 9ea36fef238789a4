"""The LLC on a corpus and of whole parameters, against plain models and devinterp."""

import numpy as np
import pytest
import torch
from datasets import Dataset
from devinterp.slt.llc import llc as devinterp_llc
from devinterp.slt.weight_restrictions import create_param_masks
from test_llc import moved_llama
from test_long_answers import TASK
from tiny import make_model, make_native, plain
from tokenised import task_of

from common import AuditError
from common.components import parse_weights
from common.engine import memory, whole
from common.engine.loading import Source, load
from common.inputs.corpus import Corpus
from common.slt import texts
from common.slt.coordinates import whitened_blocks
from common.slt.curvature import gradient_grams
from common.slt.estimate import Plan
from common.slt.folds import Folds, FreshFolds
from common.slt.losses import ParameterLoss, RestrictedLoss
from common.slt.restriction import blocks, n_params
from common.slt.sampling import Temperature, absolute_chains
from common.slt.work import work
from common.stats import spectrum
from common.stats.chains import Draws, summarise


def corpus_of(lengths, n_folds, n_vocab=20):
    rng = np.random.default_rng(0)
    documents = [rng.integers(n_vocab, size=length) for length in lengths]
    return Corpus("random", documents, np.arange(len(lengths)) % n_folds, len(lengths), 64)


def log_probs(model, tokens):
    output = model(input_ids=torch.as_tensor(tokens)[None, :-1])
    return getattr(output, "logits", output)[0].log_softmax(-1)


def summed_loss(kind, trained, moved, tokens):
    log_p, log_q = log_probs(trained, tokens).detach(), log_probs(moved, tokens)
    if kind == "kl":
        return (log_p.exp() * (log_p - log_q)).sum()
    return (log_p - log_q)[range(len(tokens) - 1), tokens[1:]].sum()


def fold_loss(kind, trained, moved, corpus, fold):
    total = sum(summed_loss(kind, trained, moved, d) for d in corpus.documents[fold::10])
    return total * 10 / corpus.positions.sum()


def value_and_gradient(loss, w, dealt):
    w = w.requires_grad_()
    value = sum(loss(w, dealt))
    return value.detach(), torch.autograd.grad(value.sum(), w)[0]


def noise(*shape):
    return 0.05 * torch.randn(*shape, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def thin_slices(monkeypatch):
    monkeypatch.setattr(texts, "_LOGITS", 10_000)


@pytest.mark.parametrize("kind", ["kl", "nll"])
def test_the_loss_is_the_mean_over_all_positions(kind, model_of, folder_of, thin_slices):
    engine, corpus = model_of("llama").engine, corpus_of(range(2, 32), 10)
    restriction = blocks(engine, [parse_weights("L1H3"), parse_weights("L2MLP")])
    loss = RestrictedLoss(FreshFolds(engine, corpus, corpus.fold_of), restriction, kind)
    w, dealt, trained = noise(3, loss.size), np.array([7, 0, 7]), plain(folder_of("llama"))
    values, gradients = value_and_gradient(loss, w, dealt)
    for chain, fold in enumerate(dealt):
        moved = moved_llama(folder_of("llama"), w[chain].detach())
        expected = fold_loss(kind, trained, moved, corpus, fold)
        (slope,) = torch.autograd.grad(expected, moved.model.layers[1].self_attn.q_proj.weight)
        assert values[chain].item() == pytest.approx(expected.item(), abs=1e-5)
        torch.testing.assert_close(gradients[chain, :256], slope[24:].flatten(), atol=1e-5, rtol=0)


def test_the_folds_of_a_strided_minibatch_read_each_position_once(model_of, thin_slices):
    engine, corpus = model_of("llama").engine, corpus_of(range(2, 32), 10)
    restriction = blocks(engine, [parse_weights("L1H3")])
    whole, strided = (
        RestrictedLoss(FreshFolds(engine, corpus, corpus.fold_of, stride=stride), restriction, "kl")
        for stride in (1, 4)
    )
    w = noise(1, whole.size)
    expected = value_and_gradient(whole, w, np.array([7]))
    parts = value_and_gradient(strided, w.detach().repeat(4, 1), np.arange(28, 32))
    assert parts[0].std() > 0.01 * parts[0].mean()
    for found, true in zip(parts, expected):
        torch.testing.assert_close(found.mean(0), true[0], atol=1e-7, rtol=1e-3)


def test_a_rough_baseline_adds_no_floor_to_a_small_loss(model_of):
    corpus, found = corpus_of([30] * 4, 1), []
    for float32 in True, False:
        engine = model_of(float32=float32).engine
        folds = FreshFolds(engine, corpus, corpus.fold_of)
        loss = RestrictedLoss(folds, blocks(engine, [parse_weights("L1H3")]), "kl")
        found.append(value_and_gradient(loss, noise(1, loss.size) / 1000, np.array([0])))
    (exact, slope), (rough, rough_slope) = found
    assert exact < 1e-7
    assert rough.item() == pytest.approx(exact.item(), rel=0.02)
    assert (rough_slope - slope).norm() < 0.05 * slope.norm()


@pytest.mark.parametrize("family", ["gpt2", "pythia", "qwen3", "gemma2"])
def test_model_and_embed_have_the_weights_that_devinterp_gives_them(family, model_of, folder_of):
    engine, model = model_of(family).engine, plain(folder_of(family))
    for name, ours in ("full", whole.all_parameters), ("embed", whole.token_embedding):
        theirs = [model.get_parameter(key) for key in create_param_masks(model, name)]
        found, expected = (
            torch.cat([x.flatten() for x in xs]) for xs in (ours(engine).values(), theirs)
        )
        assert torch.equal(found.sort().values, expected.sort().values)


@pytest.mark.parametrize("kind", ["kl", "nll"])
def test_the_whole_model_moves_and_is_left_as_it_was(kind, tmp_path):
    trained, moved = make_native(tmp_path), make_native(tmp_path)
    corpus = corpus_of(range(2, 32), 10)
    with load(Source(str(tmp_path), float32=True), "cpu") as model:
        before, parameters = model.fingerprint(), whole.all_parameters(model.engine)
        loss = ParameterLoss(
            FreshFolds(model.engine, corpus, corpus.fold_of, True), parameters, kind
        )
        w = noise(2, loss.size)
        values, gradients = value_and_gradient(loss, w, np.array([3, 8]))
        assert model.fingerprint() == before
    weights = [moved.get_parameter(name.replace("._original_component", "")) for name in parameters]
    assert len(weights) == len(list(moved.parameters()))
    for weight, offset in zip(weights, w[1].detach().split(loss.sizes)):
        weight.data += offset.view_as(weight)
    expected = fold_loss(kind, trained, moved, corpus, 8)
    slopes = torch.cat([g.flatten() for g in torch.autograd.grad(expected, weights)])
    assert values[1].item() == pytest.approx(expected.item(), abs=1e-5)
    torch.testing.assert_close(gradients[1], slopes, atol=1e-5, rtol=0)


def test_a_tied_embedding_moves_in_both_places_on_a_task_too(model_of, folder_of):
    engine, prompts = model_of().engine, task_of(model_of(), "sva").prompts[:6]
    folds = FreshFolds(engine, texts.Prompts(prompts), np.arange(6) % 2, apart=True)
    loss = ParameterLoss(folds, whole.token_embedding(engine), "kl")
    w, trained, moved = noise(2, loss.size), plain(folder_of()), plain(folder_of())
    moved.lm_head.weight.data += w[0].view(-1, 32)
    ends = [[log_probs(m, (*p.clean, 0))[-1] for m in (trained, moved)] for p in prompts[1::2]]
    expected = sum((p.exp() * (p - q)).sum().item() for p, q in ends) / 3
    assert sum(loss(w, np.array([1, 0])))[0].item() == pytest.approx(expected, rel=1e-3)


def test_the_halves_of_a_head_share_out_its_weights(model_of):
    engine, names = model_of().engine, ["L1H2", "l1h2.qk", "1.2.ov"]
    sets = [[parse_weights(name)] for name in names]
    assert [str(c) for (c,) in sets] == ["L1H2", "L1H2.qk", "L1H2.ov"]
    head, qk, ov = (blocks(engine, each) for each in sets)
    assert (qk + ov, [block.site[1] for block in qk]) == (head, ["q", "k"])
    head, qk, ov = whitened_blocks(engine, [tuple(range(30))], sets)
    assert (qk + ov, n_params(ov)) == (head, 8 * 9)


def test_work_is_the_mean_over_all_positions(model_of, folder_of, thin_slices):
    corpus, trained, moved = corpus_of(range(3, 30, 3), 1), plain(folder_of()), plain(folder_of())
    seen, sets = [], [[parse_weights("L1H2")], [parse_weights("L1H2.qk")]]
    output = trained.transformer.h[1].attn.c_proj
    with output.register_forward_pre_hook(lambda _, x: seen.append(x[0][0, 1:, 16:24].detach())):
        for tokens in corpus.documents:
            log_probs(trained, tokens)

    def replace(_, x):
        x[0][:, 1:, 16:24] = torch.cat(seen).mean(0)

    moved.transformer.h[1].attn.c_proj.register_forward_pre_hook(replace)
    sums = np.array([summed_loss("kl", trained, moved, d).item() for d in corpus.documents])
    found, mean = work(model_of().engine, corpus, range(9), sets)["work"], sums.sum() / 126
    assert found.mean(0) == pytest.approx([mean, mean], rel=1e-3)
    # The error of a ratio of sums.
    assert found[:, 0].std() == pytest.approx((sums - mean * corpus.positions).std() / 14, rel=1e-2)


@pytest.mark.parametrize("data", [corpus_of(range(3, 18, 3), 1), TASK], ids=["corpus", "answers"])
def test_the_probes_give_the_curvature_of_the_loss(data, model_of, thin_slices):
    """For small w, E L(w) = sigma^2 tr(H) / 2."""
    engine, head = model_of().engine, [parse_weights("L1H2")]
    found = gradient_grams(engine, data, range(5), head, "absolute", 96, 3, 0)
    trace, se = spectrum.fisher_trace(found["gram"][0], 96)
    source = data if isinstance(data, Corpus) else texts.Prompts(data.prompts)
    loss = RestrictedLoss(FreshFolds(engine, source, np.zeros(5, int)), blocks(engine, head), "kl")
    with torch.no_grad():
        draws = sum(loss(noise(64, loss.size) / 50, np.zeros(64, int))).double().numpy() * 2e6
    assert se < 0.05 * trace
    assert trace == pytest.approx(draws.mean(), abs=3 * np.hypot(se, draws.std() / 8))


@pytest.mark.parametrize("kind", ["kl", "nll"])
def test_a_long_answers_loss_sums_over_its_positions(kind, model_of, folder_of):
    engine, trained = model_of("llama").engine, plain(folder_of("llama"))
    restriction = blocks(engine, [parse_weights("L1H3"), parse_weights("L2MLP")])
    folds = Folds(engine, texts.Prompts(TASK.prompts), np.zeros(5, int))
    w = noise(1, n_params(restriction))
    moved, expected = moved_llama(folder_of("llama"), w[0]), 0
    for prompt in TASK.prompts:
        kls, totals = [], []
        for answer in prompt.answers("correct"):
            p, q = (log_probs(m, prompt.clean + answer)[-len(answer) :] for m in (trained, moved))
            kls.append((p.exp() * (p - q)).sum().item())
            totals.append([x[range(len(answer)), answer].sum().item() for x in (p, q)])
        expected += np.mean(kls) if kind == "kl" else np.subtract(*np.logaddexp.reduce(totals))
    found = sum(RestrictedLoss(folds, restriction, kind)(w, np.zeros(1, int)))
    assert found.item() == pytest.approx(expected / 5, abs=1e-5)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0)
    make_model("gpt2", folder, n_layer=1, n_embd=16, n_head=2, vocab_size=24, **dropouts)
    with load(Source(str(folder), float32=True), "cpu") as model:
        return model.engine, plain(folder)


def ours(engine, corpus, name, plan, seed=0):
    components, temperature = (parse_weights(name),), Temperature(30, 200)
    raw = absolute_chains(engine, corpus, [], components, "kl", temperature, plan, seed)
    return summarise(Draws.of(raw), 200, plan.sampler, plan.rel_error)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "restriction"), [("L0H1", "l0h1"), ("model", "full")])
def test_parity_with_devinterp(name, restriction, small):
    (engine, model), corpus = small, corpus_of([12] * 96, 24)

    def kl(moved, ids):
        log_p, log_q = (m(ids).logits[:, :-1].log_softmax(-1) for m in (model, moved))
        return torch.kl_div(log_q, log_p.detach(), log_target=True).sum(-1)

    data = Dataset.from_dict({"input_ids": np.stack(corpus.documents)}).with_format("torch")
    settings = {"lr": 1e-3, "n_beta": 30, "localization": 200, "batch_size": 4, "device": "cpu"}
    counts = {"num_chains": 1, "num_draws": 1, "num_steps_bw_draws": 440}
    masks = create_param_masks(model, restriction)
    result = devinterp_llc(
        model,
        data,
        {},
        param_masks=masks,
        loss_fn=kl,
        num_init_loss_batches=1,
        **settings,
        **counts,
    )
    means = 30 * result["loss_trace"].values[0, 40:].astype(float).reshape(-1, 40).mean(1)
    theirs, their_se = means.mean(), means.std(ddof=1) / len(means) ** 0.5
    found = ours(engine, corpus, name, Plan(0.04, 1000, "sgld", 1e-3, "trained"))
    assert their_se < 0.06 * theirs
    assert found.llc == pytest.approx(theirs, abs=3 * np.hypot(found.llc_se, their_se))


def test_chains_that_cannot_fit_are_refused_before_the_first_step(small, monkeypatch):
    monkeypatch.setattr(memory, "_total", lambda _: 100_000)
    corpus = corpus_of([12] * 8, 8)
    with pytest.raises(AuditError, match="name smaller --components"):
        ours(small[0], corpus, "model", Plan())
    assert ours(small[0], corpus, "L0H1.qk", Plan()).status == "ok"


def test_the_error_includes_that_of_the_minibatches(small):
    """Documents so unlike that they are most of the error, against all of them at every step."""
    engine, corpus = small[0], corpus_of([2, 3, 4, 20] * 10, 40)
    runs = [ours(engine, corpus, "L0H1", Plan(0.1), seed) for seed in range(36)]
    values, errors = np.array([(run.llc, run.llc_se) for run in runs]).T
    truth = ours(engine, corpus_of([2, 3, 4, 20] * 10, 1), "L0H1", Plan(0.05))
    assert errors.mean() == pytest.approx(values.std(ddof=1), rel=0.35)
    assert values.mean() == pytest.approx(
        truth.llc, abs=3 * np.hypot(truth.llc_se, errors.mean() / 6)
    )
