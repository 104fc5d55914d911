"""Attention over a partition of the keys, and the exact merge of such partitions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import embedding_bag

from probekit.engine.kv_cache import Cached, Packed
from probekit.engine.transfers import Indices

MASKED = -1e30
"""Finite, so that a part with every key masked gets weight 0 and not NaN."""
_CUDA_ALIGNMENT = 16  # of a mask's rows and of a head's width, in elements
_CUDA_MOST_SEQUENCES = 2**16 - 1  # the limit of a kernel's grid
_BLOCK_SCORES = 2**18  # computed at a time on a CPU, so that they stay in its cache
_FEWEST_SCORES = 2**13  # of a part; below this the fused kernel's one call is quicker
_MOST_SCORES = 2**22  # of one sequence; beyond this the fused kernel's tiles are large enough
_LOG2_E = math.log2(math.e)
_LARGEST_ROUNDED = 16 * _LOG2_E  # a larger score could lose more than 1/16 to bfloat16

Index = Int[np.ndarray, " token"]
Partial = tuple[Float[Tensor, "sequence head row width"], Float[Tensor, "sequence head row"]]
"""Attention over some of the keys, and the log of its softmax's denominator."""


@dataclass(frozen=True)
class ScoreRules:
    """How one layer turns scores into weights."""

    scale: float
    window: int | None
    softcap: float | None
    sinks: Float[Tensor, " head"] | None


class Partition:
    """Some of a pass's tokens, gathered by the cached sequence that they attend to.

    Each entry is a ``token`` of the pass, its ``sequence``, its ``position`` counted from that
    sequence's first key, and the ``last`` key that it may see: by default, its own position.
    Every sequence from 0 to the highest must have an entry.

    Heads that share keys become further rows of one query matrix, so that no key is copied.
    """

    def __init__(
        self, token: Index, sequence: Index, position: Index, last: Index | None = None
    ) -> None:
        last = position if last is None else last
        entries, rank = _side_by_side(sequence)
        self.token, self.sequence, self.rank = token, sequence, rank
        self.sequences, self.width = entries.shape
        self.span = max(int(last.max()) + 1, 1)
        self._same_last = bool((last[entries] == last[entries[:, :1]]).all())
        self._indices = Indices(token[entries], position[entries], last[entries])
        self._masks: dict[tuple[object, ...], Tensor] = {}
        self._gathers: dict[tuple[object, ...], Tensor] = {}

    def mask(self, window: int | None, repeat: int, keys: Cached) -> Tensor:
        """An additive mask, with each query's row repeated for the heads that share its keys."""
        key = (window, repeat, keys.device)
        if key not in self._masks:
            position, last = (x[:, :, None] for x in self._indices.on(keys.device)[1:])
            length = keys.shape[2]
            index = torch.arange(length + -length % _CUDA_ALIGNMENT, device=keys.device)
            if window:
                hidden = (index > last) | (index <= position - window)
            else:  # one row may serve all of a sequence's queries
                hidden = index > (last[:, :1] if self._same_last else last)
            if hidden.shape[1] > 1:
                hidden = hidden.repeat_interleave(repeat, dim=1)
            self._masks[key] = (hidden[:, None].to(keys.dtype) * MASKED)[..., :length]
        return self._masks[key]

    def attend(self, query: Packed, keys: Cached, values: Cached, rules: ScoreRules) -> Partial:
        """`Merge` knows where each entry lies in the result."""
        heads, groups = query.shape[1], keys.shape[1]
        key = (heads, groups, query.device)
        if key not in self._gathers:
            token = self._indices.on(query.device)[0][:, None, :, None]
            head = torch.arange(heads, device=query.device).view(groups, 1, -1)
            self._gathers[key] = (token * heads + head).flatten()
        rows = query.flatten(0, 1).index_select(0, self._gathers[key])
        rows = rows.view(self.sequences, groups, -1, query.shape[2])
        keys, values = keys[: self.sequences], values[: self.sequences]
        # A CPU's products copy a slice, which costs more than a little padding.
        if not query.is_cpu or 4 * self.span < 3 * keys.shape[2]:
            keys, values = keys[:, :, : self.span], values[:, :, : self.span]
        return _attend(rows, keys, values, self.mask(rules.window, heads // groups, keys), rules)


def _attend(rows: Cached, keys: Cached, values: Cached, mask: Tensor, rules: ScoreRules) -> Partial:
    """The fused kernels are those behind scaled_dot_product_attention, which hides the total."""
    scores = rows.shape[1] * rows.shape[2] * keys.shape[2]
    # In bfloat16, a CPU's fused kernel is several times slower than products on small tiles.
    suited = _FEWEST_SCORES / len(rows) <= scores <= _MOST_SCORES
    plain = suited and rows.is_cpu and rows.dtype == torch.bfloat16
    if not plain and not rules.softcap and keys.shape == values.shape:
        if values.stride(3) != 1:  # The fused kernels would misread these.
            values = values.contiguous()
        if rows.is_cpu:
            fused: Partial = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                rows, keys, values, attn_mask=mask, scale=rules.scale
            )
            return fused
        fits = rows.shape[3] % _CUDA_ALIGNMENT == 0 and len(rows) <= _CUDA_MOST_SEQUENCES
        if fits and rows.device.type != "mps":
            bias = mask.expand(*rows.shape[:3], -1)
            output, total, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
                rows, keys, values, bias, True, scale=rules.scale
            )
            return output, total[:, :, : rows.shape[2]]  # the kernel pads it
    count = -(-scores * len(rows) // _BLOCK_SCORES) if rows.is_cpu else 1
    if count == 1:
        return _products(rows, keys, values, mask, rules)
    blocks = zip(*(x.chunk(count) for x in (rows, keys, values, mask)), strict=True)
    outputs, totals = zip(*(_products(q, k, v, m, rules) for q, k, v, m in blocks), strict=True)
    return torch.cat(outputs), torch.cat(totals)


def _products(
    rows: Cached, keys: Cached, values: Cached, mask: Tensor, rules: ScoreRules
) -> Partial:
    shape = rows.shape[:3]
    rows, keys, values = rows.flatten(0, 1), keys.flatten(0, 1).mT, values.flatten(0, 1)
    rounded = torch.bmm(rows, keys)
    scores, largest = _scores(rounded.float().view(*shape, -1), mask, rules)
    if rows.is_cpu and rows.dtype == torch.bfloat16 and _too_coarse(largest):
        lost = torch.baddbmm(rounded, rows, keys, beta=-1)  # it subtracts before it rounds
        scores, largest = _scores(rounded.float().add_(lost).view(*shape, -1), mask, rules)
    weights = scores.sub_(largest).exp2_()
    total = weights.sum(-1, keepdim=True)
    output = torch.bmm(weights.to(values.dtype).flatten(0, 1), values).view(*shape, -1)
    return output.float().div_(total), total.log2_().add_(largest).div_(_LOG2_E)[..., 0]


def _scores(products: Tensor, mask: Tensor, rules: ScoreRules) -> tuple[Tensor, Tensor]:
    """Scores in bits, since exp2 is the quickest, written over ``products``; and their maxima."""
    scale = rules.scale
    if rules.softcap:
        products, scale = products.mul_(scale / rules.softcap).tanh_(), rules.softcap
    scores = torch.add(mask.float(), products, alpha=scale * _LOG2_E, out=products)
    return scores, scores.amax(-1, keepdim=True)


def _too_coarse(largest: Tensor) -> bool:
    sizes = np.abs(largest.numpy())
    return bool(((sizes > _LARGEST_ROUNDED) & (sizes < -MASKED / 2)).any())


class Merge:
    """Adds up each token's entries in some parts, weighed by their shares of the whole softmax."""

    def __init__(self, parts: Sequence[Partition]) -> None:
        token = np.concatenate([part.token for part in parts])
        # For each entry: where its sequence's rows start, their number, and its own among them.
        places, offset = [], 0
        for part in parts:
            start = offset + part.sequence * part.width
            places.append(np.stack([start, np.full_like(start, part.width), part.rank]))
            offset += part.sequences * part.width
        entries, column = _side_by_side(token)
        padding = np.ones_like(entries)
        padding[token, column] = 0
        self._indices = Indices(*np.concatenate(places, axis=1)[:, entries], padding)
        self._tables: dict[tuple[object, ...], tuple[Tensor, Tensor]] = {}

    def __call__(self, partials: Sequence[Partial], heads: int, rules: ScoreRules) -> Packed:
        outputs = torch.cat([output.flatten(0, 2) for output, _ in partials]).float()
        totals = torch.cat([total.flatten() for _, total in partials])
        rows, mask = self._table(heads, partials[0][0].shape[1], outputs.device)
        totals = totals.index_select(0, rows.flatten()).view(rows.shape).add_(mask)
        if rules.sinks is not None:  # a sink takes weight and contributes nothing
            totals = torch.cat([totals, rules.sinks.float().expand(1, *rows.shape[1:])])
        weights = totals.softmax(0)[: len(rows)].flatten(1).T
        merged = embedding_bag(rows.flatten(1).T, outputs, per_sample_weights=weights, mode="sum")
        return merged.view(-1, heads, outputs.shape[1])

    def _table(self, heads: int, groups: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Which row of the parts' results each entry has, by entry, token and head."""
        key = (heads, groups, device)
        if key not in self._tables:
            start, width, rank, padding = (x.T[..., None] for x in self._indices.on(device))
            head, repeat = torch.arange(heads, device=device), heads // groups
            rows = start * heads + (head // repeat * width + rank) * repeat + head % repeat
            self._tables[key] = rows.contiguous(), padding * MASKED
        return self._tables[key]


def _side_by_side(group: Index) -> tuple[np.ndarray, Index]:
    """A row of its members for each group, padded with its first; and each member's column."""
    order = np.argsort(group, kind="stable")
    starts = np.searchsorted(group[order], np.arange(group.max() + 1))
    column = np.empty_like(order)
    column[order] = np.arange(len(order)) - starts[group[order]]
    members = np.repeat(order[starts, None], column.max() + 1, axis=1)
    members[group, column] = np.arange(len(order))
    return members, column
