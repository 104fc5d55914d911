"""The products that stand in for torch's own, whichever processor runs the test."""

import pytest
import torch
from torch import nn

from probekit.engine import products


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-8)])
@pytest.mark.parametrize("rows", [0, 1, 37])
def test_a_rerouted_layer_gives_the_exact_product_and_is_restored(dtype, error, rows, monkeypatch):
    monkeypatch.setattr(products, "has_fast_bfloat16", lambda device: False)
    monkeypatch.setattr(products, "has_slow_blas", torch.backends.mkldnn.is_available)
    torch.manual_seed(0)
    layer = nn.Linear(600, 2000, dtype=dtype)
    inputs = torch.randn(600, rows, 2, dtype=dtype).permute(2, 1, 0)  # not contiguous
    exact = inputs.double() @ layer.weight.double().T + layer.bias.double()
    with torch.no_grad(), products.faster_products(layer):
        assert "forward" in vars(layer) or not torch.backends.mkldnn.is_available()
        found = layer(inputs)
    assert found.dtype == dtype
    torch.testing.assert_close(found.double(), exact, rtol=error, atol=error)
    assert "forward" not in vars(layer)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 2**-7)])
def test_a_packed_weight_gives_the_same_product_and_does_not_outlive_its_run(
    dtype, error, monkeypatch
):
    monkeypatch.setattr(products, "has_slow_blas", torch.backends.mkldnn.is_available)
    torch.manual_seed(0)
    layer = nn.Linear(300, 250, dtype=dtype).requires_grad_(False)
    for _ in range(2):
        with products.faster_products(layer):
            for rows in range(1, 40):
                inputs = torch.randn(1, rows, 300, dtype=dtype)
                exact = inputs.double() @ layer.weight.double().T + layer.bias.double()
                torch.testing.assert_close(layer(inputs).double(), exact, rtol=error, atol=error)
        layer.weight.data.neg_()


def test_a_strided_weight_keeps_torchs_own_product(monkeypatch):
    monkeypatch.setattr(products, "has_slow_blas", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", None, raising=False)
    layer, inputs = nn.Linear(300, 300), torch.randn(2, 300)
    layer.weight = nn.Parameter(layer.weight.T)
    with torch.no_grad(), products.faster_products(layer):
        torch.testing.assert_close(layer(inputs), inputs @ layer.weight.T + layer.bias)
