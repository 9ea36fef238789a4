import torch

from common.engine.gelu import gelu_tanh


def test_the_sigmoid_form_has_the_values_and_slopes_of_the_tanh_form():
    x = torch.cat([torch.linspace(-12, 12, 2001), torch.tensor([-1e4, 1e4])]).requires_grad_()
    found, expected = gelu_tanh(x), torch.nn.functional.gelu(x.double(), approximate="tanh")
    torch.testing.assert_close(found, expected.float(), atol=1e-6, rtol=1e-6)
    slopes = (torch.autograd.grad(y.sum(), x)[0] for y in (found, expected))
    torch.testing.assert_close(*slopes, atol=1e-5, rtol=0)
    assert torch.equal(gelu_tanh(x.detach()), found)
