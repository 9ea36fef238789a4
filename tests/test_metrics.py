import pytest
import torch

from common.engine.divergence import divergence


@pytest.mark.parametrize("tokens", [None, torch.tensor([7, 0, 49_999])], ids=["kl", "nll"])
@pytest.mark.parametrize("size", [1e-4, 1e-2, 1, 10, 100])
def test_the_divergence_and_its_gradient_are_exact_from_1e_8_to_hundreds(size, tokens):
    """On logits like GPT-2's: 50,000 of them, near -100. One of the prompts changes far less."""
    torch.manual_seed(0)
    full = 3 * torch.randn(1, 3, 50_000) - 100
    sizes = torch.tensor([size, size, 1e-3])[:, None]
    changes = (0.3 + sizes * torch.randn(2, 3, 50_000)).requires_grad_()
    p = full.softmax(-1)
    found = divergence(full, p, changes.clone(), tokens)
    log_p, log_q = full.double().log_softmax(-1), (full.double() + changes).log_softmax(-1)
    weights = log_p.exp() if tokens is None else torch.nn.functional.one_hot(tokens)
    expected = (weights * (log_p - log_q)).sum(-1)
    torch.testing.assert_close(found.double(), expected, rtol=2e-3, atol=0)
    ours, exact = (torch.autograd.grad(x.sum(), changes)[0] for x in (found, expected))
    assert ((ours - exact).norm(dim=-1) < 1e-3 * exact.norm(dim=-1)).all()
    assert torch.equal(divergence(full, p, changes.detach().clone(), tokens), found)
    assert not divergence(full, p, torch.zeros_like(full), tokens).any()
