"""The sampler on losses whose LLC is known."""

import itertools

import numpy as np
import pytest
import torch
from scipy.integrate import quad

from common.slt.chains import Chains
from common.slt.directions import common_directions
from common.slt.estimate import Plan, sample
from common.slt.posterior import Posterior
from common.slt.quadratic import Quadratic
from common.stats.chains import USABLE, Draws, prompt_error, summarise
from common.stats.step_bias import Landscape

N_BETA, GAMMA = 30.0, 200.0
SPECTRA = {
    "soft": np.geomspace(2, 0.01, 60),
    "stiff": np.geomspace(300, 0.1, 40),
    "one wall": np.array([100, *[0.1] * 300]),
}


def exact(h):
    return (N_BETA * h / (N_BETA * h + GAMMA)).sum() / 2


def estimate(function, shape, plan, seed=0, n_folds=1, model=None, n_shifts=1):
    """With folds, `function` takes them too."""
    loss = lambda w, folds: [function(w, folds) if n_folds > 1 else function(w)]  # noqa: E731
    posterior = Posterior(loss, N_BETA, GAMMA, n_folds, model, n_shifts)
    draws = sample(posterior, shape, plan, torch.Generator().manual_seed(seed))
    return summarise(draws, GAMMA, plan.sampler, plan.rel_error)


def quadratic(h, seed=0, **plan):
    weights = torch.tensor(h, dtype=torch.float32)
    return estimate(lambda w: w**2 @ weights / 2, (8, len(h)), Plan(**plan), seed)


@pytest.mark.parametrize("name", SPECTRA)
def test_a_quadratic_comes_out_within_its_error(name):
    found = quadratic(SPECTRA[name], rel_error=0.02, max_steps=40_000)
    assert found.status == "ok"
    assert found.llc_se <= 0.02 * found.llc
    assert abs(found.llc - exact(SPECTRA[name])) < 3 * found.llc_se


@pytest.mark.parametrize("name", ["soft", "one wall"])
def test_intervals_cover_and_early_stopping_adds_no_bias(name):
    truth, runs = exact(SPECTRA[name]), [quadratic(SPECTRA[name], seed) for seed in range(150)]
    assert 0.9 <= np.mean([run.llc_lo <= truth <= run.llc_hi for run in runs]) < 1
    assert np.mean([run.llc for run in runs]) == pytest.approx(truth, rel=0.015)


def test_minibatch_noise_is_kept_below_the_error():
    """Each fold has stiff directions of its own: the worst case for minibatches."""
    h, folds = np.tile(np.geomspace(10, 0.5, 4), 8), np.arange(8)
    by_fold = torch.tensor(8 * h * (np.arange(32) // 4 == folds[:, None]), dtype=torch.float32)

    def loss(w, folds):
        return (w**2 * by_fold[folds]).sum(1) / 2

    tuned = estimate(loss, (8, 32), Plan(0.03, 20_000), n_folds=8)
    assert tuned.status == "ok"
    assert abs(tuned.llc - exact(h)) < 3 * tuned.llc_se
    hasty = estimate(loss, (8, 32), Plan(0.03, step_size=3e-3), n_folds=8)
    assert hasty.llc > 1.2 * exact(h)
    assert hasty.status == "biased"


def test_plain_sgld_has_the_bias_that_we_state():
    h = np.full(200, 1.0)
    plain = quadratic(h, sampler="sgld", step_size=5e-3, start="trained")
    expected = exact(h) / (1 - 5e-3 * (N_BETA + GAMMA) / 4)
    assert plain.llc == pytest.approx(expected, abs=3 * plain.llc_se)
    assert plain.status == "biased"
    assert plain.llc_lo < exact(h) < plain.llc_hi
    assert plain.step_bias / plain.llc == pytest.approx(expected / exact(h) - 1, rel=0.05)
    corrected = quadratic(h, step_size=5e-3)
    assert corrected.llc == pytest.approx(exact(h), abs=3 * corrected.llc_se)


def test_a_cliff_does_not_inflate_the_mean():
    def loss(w):
        return (w[:, 1:] ** 2).sum(1) / 20 + 2 * torch.sigmoid((w[:, 0] * GAMMA**0.5 - 2.4) * 300)

    found = estimate(loss, (8, 41), Plan(0.02, 5000))
    assert found.llc == pytest.approx(exact(np.full(40, 0.1)), rel=0.06)


def walled(height, width, thickness):
    """A soft bowl, and along four more directions a wall that begins 1.5 deviations out.

    Its sides are `width` deviations wide. Gives the loss, and its LLC by quadrature.
    """

    def wall(x):
        return height * (
            torch.sigmoid((x - 1.5) / width) - torch.sigmoid((x - 1.5 - thickness) / width)
        )

    def loss(w):
        return (w[:, 4:] ** 2).sum(1) / 20 + wall(w[:, :4] * GAMMA**0.5).sum(1) / N_BETA

    x = torch.linspace(-8, 8, 400_001, dtype=torch.float64)
    weight = torch.softmax(-wall(x) - x**2 / 2, 0)
    return loss, exact(np.full(30, 0.1)) + 4 * float(weight @ wall(x))


def test_intervals_cover_where_the_loss_has_walls():
    """The walls have three heights, two widths and two thicknesses."""
    covered = []
    for shape in itertools.product([0.5, 2, 6], [0.002, 0.1], [0.3, 9]):
        loss, truth = walled(*shape)
        runs = [estimate(loss, (8, 34), Plan(), seed) for seed in range(6)]
        covered += [run.llc_lo <= truth <= run.llc_hi for run in runs if run.status == "ok"]
    assert len(covered) >= 48
    assert np.mean(covered) >= 0.9


def test_walls_are_found_under_minibatches_and_named_where_the_budget_is_short():
    loss, truth = walled(3, 0.002, 9)
    runs = [
        estimate(lambda w, _: loss(w), (8, 34), Plan(max_steps=budget), n_folds=8)
        for budget in (4000, 60)
    ]
    assert [run.status for run in runs] == ["ok", "walls"]
    assert runs[0].llc == pytest.approx(truth, abs=3 * runs[0].llc_se)


@pytest.mark.parametrize("n_shifts", [1, 2])
@pytest.mark.parametrize("error", [0, 0.3], ids=["right model", "wrong model"])
def test_a_quadratic_model_makes_a_stiff_loss_cheap_and_leaves_its_llc_alone(error, n_shifts):
    """Each fold has directions of its own, up to 3,000 times as stiff as the localisation."""
    generator, n_folds = torch.Generator().manual_seed(0), 8 * n_shifts
    fold_of = torch.arange(64) % n_folds
    rows = torch.randn(64, 200, generator=generator) * torch.logspace(0.6, -2, 64)[:, None]
    stiffness = torch.linalg.svdvals(rows) ** 2
    truth = float((stiffness / (1 + stiffness)).sum()) / 2
    model = Quadratic(rows * (1 + error * torch.randn(64, 1, generator=generator).tanh()), fold_of)

    def loss(w, folds):
        own = fold_of == torch.as_tensor(folds)[:, None]
        return GAMMA / N_BETA * n_folds * (own * (w @ rows.T) ** 2).sum(1) / 2

    plan = Plan(max_steps=300)
    runs = [estimate(loss, (8, 200), plan, seed, n_folds, model, n_shifts) for seed in range(30)]
    assert np.mean([run.llc for run in runs]) == pytest.approx(truth, rel=0.03 if error else 1e-3)
    if error:
        assert {run.status for run in runs} == {"ok"}
        assert np.mean([run.llc_lo <= truth <= run.llc_hi for run in runs]) >= 0.9
    assert estimate(loss, (8, 200), plan, n_folds=n_folds).status not in USABLE


def rare_walls(steepness, n_folds=240):
    """A soft bowl and, as for a sharp head on a corpus, minibatches with walls of their own.

    Each has 16, on 48 directions. Gives the loss, and its LLC by quadrature along each direction.
    """
    rng = np.random.default_rng(0)
    axis, sign = rng.integers(48, size=(n_folds, 16)), rng.choice([-1, 1], (n_folds, 16))
    start, steep = rng.uniform(1, 2.5, axis.shape), steepness * rng.lognormal(0, 1, axis.shape)
    axis, sign, start, steep = map(torch.as_tensor, (axis, sign, start, steep))

    def loss(w, folds):
        x = w.gather(1, axis[folds]) * GAMMA**0.5
        walls = steep[folds] * (sign[folds] * x - start[folds]).relu() ** 2 / 2
        return (w[:, 48:] ** 2).sum(1) / 2 + walls.sum(1).float() / N_BETA

    x, truth = torch.linspace(-7, 7, 2001, dtype=torch.float64), exact(np.ones(80))
    for own in axis == torch.arange(48)[:, None, None]:
        wall = (sign[own] * x[:, None] - start[own]).relu() ** 2 @ steep[own] / 2 / n_folds
        truth += float(torch.softmax(-wall - x**2 / 2, 0) @ wall)
    return loss, truth


def test_intervals_cover_where_a_few_of_many_minibatches_are_far_stiffer():
    loss, truth = rare_walls(15)
    runs = [estimate(loss, (4, 128), Plan(), seed, n_folds=240) for seed in range(16)]
    llc, se, bias = np.mean([(run.llc, run.llc_se, run.step_bias) for run in runs], axis=0)
    assert truth > 1.25 * exact(np.ones(80))
    assert sum(run.status == "ok" and run.llc_lo <= truth <= run.llc_hi for run in runs) >= 15
    assert llc - bias == pytest.approx(truth, abs=3 * se / 4)


def test_a_wall_in_one_of_many_minibatches_is_no_cliff():
    """It is 24 nats high there, and a tenth of a nat in the posterior."""

    def loss(w, folds):
        return [(w**2).sum(1) / 20 + 0.8 * torch.as_tensor(folds == 7) * (w[:, 0] > 0)]

    posterior = Posterior(loss, N_BETA, GAMMA, 240)
    draws = sample(posterior, (8, 5), Plan(1e-3, 600), torch.Generator().manual_seed(0))
    assert (draws.losses > 24).sum() >= 5
    assert not draws.tamed.any()


def test_walls_too_steep_for_the_budget_leave_a_biased_value_whose_interval_covers():
    loss, truth = rare_walls(300)
    found = estimate(loss, (4, 128), Plan(step_size=1e-3, max_steps=300), n_folds=240)
    assert found.status == "biased"
    assert found.llc_lo < truth < found.llc - 2 * found.llc_se


def test_a_wall_that_no_step_has_felt_counts_as_the_posterior_has_it():
    """One minibatch in 40 has it. Chains stand on it e^h times too often, h being a few nats."""
    x = torch.linspace(-7, 7, 4001, dtype=torch.float64)
    wall = 3 * (x - 0.5).relu() ** 2
    truth = float(torch.softmax(-wall - x**2 / 2, 0) @ wall)

    def loss(w, folds):
        walls = 40 * 3 * (w[:, 0] * GAMMA**0.5 - 0.5).relu() ** 2 * torch.as_tensor(folds == 0)
        return [(walls + 0.5) / N_BETA]

    plan, generator = Plan(1e-6, 1500, step_size=7e-3), torch.Generator().manual_seed(0)
    draws = sample(Posterior(loss, N_BETA, GAMMA, 40), (40, 1), plan, generator)
    assert draws.losses.mean() - 0.5 > 3 * truth
    assert summarise(draws, GAMMA, "corrected", 0.1).llc - 0.5 == pytest.approx(truth, rel=0.25)


def test_a_model_from_a_sample_serves_minibatches_that_it_has_not_seen():
    """All share five very stiff directions, and each has a soft one of its own."""
    generator = torch.Generator().manual_seed(0)
    shared = torch.randn(5, 300, generator=generator) * 2
    own = torch.randn(200, 1, 300, generator=generator) / 10
    sizes = torch.rand(200, 5, 1, generator=generator) + 0.5
    rows = torch.cat([sizes * shared, own], dim=1)
    stiffness = torch.linalg.svdvals(rows.flatten(0, 1)) ** 2 / 200
    truth = float((stiffness / (1 + stiffness)).sum()) / 2
    probes = torch.randn(32, 8, 6, generator=generator) @ rows[:32] / 32**0.5
    model = Quadratic(common_directions(probes))
    torch.testing.assert_close(
        model.stiffness[-5:].float(), stiffness[:5].flip(0), rtol=0.4, atol=0
    )
    # In the sample itself, each minibatch's own direction has a stiffness of 0.1.
    assert model.stiffness[-6] < 0.03

    def loss(w, folds):
        return GAMMA / N_BETA * ((rows[folds] @ w[..., None]) ** 2).sum((1, 2)) / 2

    plan = Plan(max_steps=200)
    runs = [estimate(loss, (4, 300), plan, seed, 200, model) for seed in range(20)]
    assert {run.status for run in runs} == {"ok"}
    assert np.mean([run.llc for run in runs]) == pytest.approx(truth, rel=0.04)
    assert estimate(loss, (4, 300), plan, n_folds=200).status not in USABLE


def test_a_move_that_was_undone_makes_no_jump_on_a_quadratic():
    """Each fold has a level of its own, so two ends on different folds would look like a wall."""

    def loss(w, folds):
        assert sorted(folds) == list(range(folds[0] % 2, 16, 2))  # one whole shift
        return [(w**2).sum(1) / 20 + torch.as_tensor(folds) / 30 + 100 * (w[:, 0] > 0.12)]

    posterior, generator = Posterior(loss, N_BETA, GAMMA, 16, n_shifts=2), torch.Generator()
    chains = Chains(posterior, torch.zeros(8, 5), "corrected", 4e-3, generator.manual_seed(0))
    chains.watching = True
    for _ in range(60):
        chains.move(4e-3)
    draws = chains.draws(1)
    assert draws.tamed.sum() > 5
    assert np.isfinite(draws.jumps).mean() > 0.8
    assert np.nanmax(np.abs(draws.jumps)) < 1e-3


def test_a_one_dimensional_quartic_matches_quadrature():
    def weight(w):
        return np.exp(-N_BETA * 200 * w**4 - GAMMA * w**2 / 2)

    truth = quad(lambda w: N_BETA * 200 * w**4 * weight(w), -1, 1)[0] / quad(weight, -1, 1)[0]
    found = estimate(lambda w: 200 * (w**4).sum(1), (8, 10), Plan(0.03, 20_000))
    assert found.status == "ok"
    assert found.llc == pytest.approx(10 * truth, abs=3 * found.llc_se)


@pytest.mark.parametrize("powers", [(1,), (2,), (1, 2), (1, 3), (0, 2)])
def test_normal_crossings(powers):
    k = torch.tensor(powers)
    plan = Plan(rel_error=1e-4, max_steps=6000, step_size=6e-5, start="trained")
    found = long_run(lambda w: (w ** (2 * k)).prod(1), (500, len(k)), plan)
    assert found == pytest.approx(1 / (2 * max(powers)), rel=0.15)


@pytest.mark.parametrize(
    ("sizes", "rank", "truth"),
    [
        ((5, 4, 5), 0, 8),
        ((4, 3, 8), 0, 6),
        ((8, 3, 4), 0, 6),
        ((3, 8, 4), 0, 6),
        ((5, 4, 5), 2, 10.5),
        ((5, 4, 5), 4, 12),
    ],
)
def test_reduced_rank_regression(sizes, rank, truth):
    """Aoyagi and Watanabe's values for (input, hidden, output)."""
    m, h, n = sizes
    a, b = torch.eye(h, m) * (torch.arange(m) < rank), torch.eye(n, h) * (torch.arange(h) < rank)

    def loss(w):
        product = (b + w[:, h * m :].view(-1, n, h)) @ (a + w[:, : h * m].view(-1, h, m))
        return ((product - b @ a) ** 2).sum((1, 2))

    plan = Plan(max_steps=4000, step_size=4e-6, start="trained")
    assert long_run(loss, (32, h * (m + n)), plan) == pytest.approx(truth, rel=0.15)


def long_run(function, shape, plan):
    """With so weak a localisation the flat directions never settle, so take the later half."""
    posterior = Posterior(lambda w, _: [function(w)], n_beta=1e4, gamma=1.0)
    draws = sample(posterior, shape, plan, torch.Generator().manual_seed(0))
    return draws.losses[:, plan.max_steps // 2 :].mean()


def test_failures_are_named():
    soft = SPECTRA["soft"]
    assert quadratic(soft * 1e4, sampler="sgld", step_size=1e-2).status == "diverged"
    assert quadratic(soft, step_size=1e-5, max_steps=60).status == "not mixed"
    assert quadratic(soft, rel_error=0.001, max_steps=200).status == "imprecise"
    for rel_error in 0.1, 1e-4:
        found = quadratic(soft, sampler="rmsprop", step_size=1e-3, rel_error=rel_error)
        assert found.status == "unchecked" not in USABLE
    assert estimate(lambda w: w.sum(1), (8, 20), Plan()).status == "negative"
    assert estimate(lambda w: w.sum(1) * np.nan, (8, 2), Plan()).status == "diverged"


def drawn(losses, modelled=np.nan):
    zeros, steps = np.zeros_like(losses, int), np.full(losses.shape[1], 5e-3)
    draws = Draws(
        losses, losses**2, zeros, zeros > 0, zeros, zeros, steps, zeros[0], 0, False, modelled, 1
    )
    return summarise(draws, GAMMA, "corrected", 0.1)


def test_chains_that_disagree_are_flagged():
    losses = np.random.default_rng(0).normal(5, 0.1, (8, 100)) + (np.arange(8) == 3)[:, None]
    assert drawn(losses).status == "not mixed"


def test_one_flung_chain_is_no_sign_of_a_negative_llc():
    losses = np.random.default_rng(0).normal(0.5, 0.1, (16, 8))
    losses[3, 5] = -80
    assert drawn(losses).status == "negative"
    assert drawn(losses, modelled=0.5).status == "biased"  # which is repeated at a shorter step


def test_the_step_rule_inverts_the_bias_formula():
    kappas, shares = np.array([0.3, 2.5, 900]), np.array([2, 0.7, 0.3])
    for seen in Landscape(kappas, shares), Landscape(kappas, shares, exposure=0.5, damped=True):
        assert seen.bias(seen.pull_for(0.03, most=1)) == pytest.approx(0.03)
    assert Landscape(kappas, 0 * shares).pull_for(0.03, most=0.5) == 0.5


def test_the_prompt_error_leaves_out_monte_carlo_noise():
    rng = np.random.default_rng(0)
    losses = rng.normal(1, 0.5, 2000) + rng.normal(0, 2, (16, 2000))
    assert prompt_error(losses, range(2000)) == pytest.approx(0.5 / 2000**0.5, rel=0.1)
    repeated = prompt_error(np.repeat(losses, 4, axis=1), np.repeat(range(2000), 4))
    assert repeated == pytest.approx(prompt_error(losses, range(2000)))
