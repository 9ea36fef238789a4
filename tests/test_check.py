"""`circuit-audit check`, and the memory that a model needs."""

import pytest
import torch
import transformers

from common import AuditError
from common.check.table import lines
from common.engine import loading, memory
from common.engine.linear import Linear

SMALL = {"n_layer": 3, "n_head": 4, "n_embd": 32, "vocab_size": 99}
CPU = torch.device("cpu")


@pytest.mark.parametrize("float32", [True, False])
def test_every_kind_of_pass_is_right(float32, monkeypatch):
    monkeypatch.setattr(loading, "has_fast_bf16", lambda device: True)
    rows = [line for line in lines("cpu", float32, **SMALL) if line.startswith("|")][2:]
    assert [row.split("|")[-2].strip() for row in rows] == ["ok"] * 9


def test_a_wrong_backward_pass_is_found(monkeypatch):
    product = Linear.product

    def wrong(linear, x, bias=None, transposed=False):
        return product(linear, x, bias, transposed) * (1.05 if transposed else 1)

    monkeypatch.setattr(Linear, "product", wrong)
    with pytest.raises(AuditError, match="fails on ap, ap on edges, ig, ig-gates, SGLD step;"):
        list(lines("cpu", True, **SMALL))


@pytest.mark.parametrize("fast", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_the_bytes_of_a_weight_are_those_that_a_product_keeps(stored, fast):
    linear, x = Linear(torch.randn(2048, 2048).to(stored), None, fast), torch.randn(1, 3, 2048)
    linear(x.clone().requires_grad_(), (x, linear(x))).sum().backward()
    kept = sum(w.numel() * w.element_size() for w in [linear.weight, *linear._prepared.values()])
    assert kept == 2048**2 * memory.bytes_per_weight(CPU, stored, fast)


def test_a_model_that_cannot_fit_is_refused_from_its_config(tmp_path):
    sizes = {"hidden_size": 2**15, "intermediate_size": 2**17, "num_hidden_layers": 64}
    transformers.LlamaConfig(**sizes).save_pretrained(tmp_path)
    refusal = pytest.raises(AuditError, match=r"billion weights need \d+ GB.*--dtype bfloat16")
    with refusal, loading.load(loading.Source(str(tmp_path)), "cpu"):
        pass
