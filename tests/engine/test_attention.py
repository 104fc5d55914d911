"""Attention in parts, against one softmax in float64."""

import numpy as np
import pytest
import torch

from probekit.engine import partial_attention
from probekit.engine.partial_attention import Merge, Partition, ScoreRules


@pytest.fixture(autouse=True)
def products_at_any_size(monkeypatch):
    monkeypatch.setattr(partial_attention, "_FEWEST_SCORES", 0)


def error_in_bfloat16(offset):
    """Five tokens read two halves of one of three sequences. ``offset`` adds to every score."""
    torch.manual_seed(0)
    query, keys, values = torch.randn(5, 6, 16), *torch.randn(2, 3, 2, 40, 16)
    query[..., 0], keys[..., 0] = 4, offset
    query, keys, values = query.bfloat16(), keys.bfloat16(), values.bfloat16()
    token, sequence = np.arange(5), np.array([2, 0, 1, 0, 0])
    position, rules = np.array([39, 7, 25, 20, 33]), ScoreRules(0.25, None, None, None)
    parts = [Partition(token, sequence, position - start) for start in (0, 20)]
    partials = [
        part.attend(query, keys[:, :, half], values[:, :, half], rules)
        for part, half in zip(parts, (slice(20), slice(20, 40)), strict=True)
    ]
    found = Merge(parts)(partials, 6, rules)
    expected = torch.stack(
        [
            torch.nn.functional.scaled_dot_product_attention(
                query[i, :, None].double(),
                keys[own, :, : last + 1].double(),
                values[own, :, : last + 1].double(),
                enable_gqa=True,
            )[:, 0]
            for i, own, last in zip(token, sequence, position, strict=True)
        ]
    )
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("block", [2**18, 100])
@pytest.mark.parametrize("offset", [0, 200, -200])
def test_bfloat16_keeps_its_precision_however_large_the_scores(offset, block, monkeypatch):
    monkeypatch.setattr(partial_attention, "_BLOCK_SCORES", block)
    assert error_in_bfloat16(offset) < 0.005


def test_large_scores_would_lose_it_if_they_were_rounded(monkeypatch):
    monkeypatch.setattr(partial_attention, "_LARGEST_ROUNDED", 1e9)
    assert error_in_bfloat16(200) > 0.05
