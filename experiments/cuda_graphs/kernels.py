"""A Triton kernel for the static step's attention. It reads keys and values where they lie.

It runs twice in a layer. First the tokens that follow one prompt attend to it together, so that
the prompt is read once for all of them. Then each token continues its softmax over its own pages.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from experiments.cuda_graphs.static_step import StepIndices
from probekit.engine.partial_attention import ScoreRules

_LOG2_E = tl.constexpr(math.log2(math.e))
_NOTHING = tl.constexpr(-1e30)  # the largest score before any key is seen
_TILE_BYTES = 2**14  # of keys at a time, which leaves room for several in shared memory


def attend(
    query: Tensor,
    prompts: tuple[Tensor, Tensor],
    pages: tuple[Tensor, Tensor],
    indices: StepIndices,
    rules: ScoreRules,
) -> Tensor:
    """Attention of shape (token, head, width), over each cache's keys and values."""
    tokens, heads, key_width = query.shape
    _, groups, page_size, value_width = pages[1].shape
    output = query.new_empty(tokens, heads, value_width)
    # The softmax so far: its weighted values, its largest score and its denominator.
    running = [
        query.new_empty(shape, dtype=torch.float32)
        for shape in (output.shape, (tokens, heads), (tokens, heads))
    ]
    repeat = heads // groups
    key_block, value_block = (max(16, triton.next_power_of_2(w)) for w in (key_width, value_width))
    tile = _TILE_BYTES // (max(key_block, value_block) * query.element_size())
    for own, (keys, values) in enumerate((prompts, pages)):
        blocks, block_tokens = (tokens, 1) if own else indices.followers.shape
        block_heads = 16 if own else min(4, triton.next_power_of_2(repeat))
        _attend[blocks, groups, triton.cdiv(repeat, block_heads)](
            query,
            keys,
            values,
            output,
            *running,
            indices.followers,
            indices.table_start if own else indices.slot,
            indices.tables,
            indices.at,
            indices.position,
            rules.sinks,
            keys.shape[2],
            rules.scale,
            rules.softcap or None,
            rules.window,
            own=bool(own),
            groups=groups,
            repeat=repeat,
            block_tokens=block_tokens,
            block_heads=block_heads,
            key_width=key_width,
            value_width=value_width,
            key_block=key_block,
            value_block=value_block,
            tile=max(16, min(tile, page_size)),
        )
    return output


@triton.jit(do_not_specialize=["capacity"])  # type: ignore[untyped-decorator]
def _attend(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,
    running_sum: tl.tensor,
    running_largest: tl.tensor,
    running_total: tl.tensor,
    followers: tl.tensor,
    sources: tl.tensor,
    tables: tl.tensor,
    places: tl.tensor,
    positions: tl.tensor,
    sinks: tl.tensor,
    capacity: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    window: tl.tensor,
    own: tl.constexpr,
    groups: tl.constexpr,
    repeat: tl.constexpr,
    block_tokens: tl.constexpr,
    block_heads: tl.constexpr,
    key_width: tl.constexpr,
    value_width: tl.constexpr,
    key_block: tl.constexpr,
    value_block: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """One block of tokens, in the heads that share one group's keys. Scores are in bits."""
    block, group = tl.program_id(0), tl.program_id(1)
    row = tl.arange(0, block_tokens * block_heads)
    within = tl.program_id(2) * block_heads + row % block_heads
    if own:
        leader, token = block, block + 0 * row
    else:
        leader = tl.maximum(tl.load(followers + block * block_tokens), 0)
        token = tl.load(followers + block * block_tokens + row // block_heads)
    live = (token >= 0) & (within < repeat)
    head = group * repeat + within
    entry = token * (groups * repeat) + head
    key_column, value_column = tl.arange(0, key_block), tl.arange(0, value_block)
    in_key, in_value = key_column[None, :] < key_width, value_column[None, :] < value_width
    entries = entry[:, None] * value_width + value_column[None, :]
    rows = tl.load(
        query + entry[:, None] * key_width + key_column[None, :], live[:, None] & in_key, 0.0
    )
    at = tl.load(places + token, live, 0).to(tl.int32)
    if own:
        position, stop = at, at + 1
        weighted = tl.load(running_sum + entries, live[:, None] & in_value, 0.0)
        largest = tl.load(running_largest + entry, live, _NOTHING)
        total = tl.load(running_total + entry, live, 1.0)
    else:
        position = tl.load(positions + token, live, 0).to(tl.int32)
        stop = position - at
        weighted = tl.zeros((block_tokens * block_heads, value_block), tl.float32)
        largest = tl.full((block_tokens * block_heads,), _NOTHING, tl.float32)
        total = tl.zeros((block_tokens * block_heads,), tl.float32)
    first, end = 0, tl.max(stop)
    if window is not None:
        earliest = tl.min(tl.where(live, position, end + window)) - window + 1
        first = tl.maximum(earliest, 0) // tile * tile
    source = tl.load(sources + leader)
    for start in range(first, end, tile):
        index = start + tl.arange(0, tile)
        if own:
            sequence, offset = tl.load(tables + source + start // capacity), start % capacity
        else:
            sequence, offset = source, start
        cached = ((sequence * groups + group) * capacity + offset + tl.arange(0, tile))[:, None]
        stored = index[:, None] < end
        key = tl.load(keys + cached * key_width + key_column[None, :], stored & in_key, 0.0)
        scores = tl.dot(rows, tl.trans(key), input_precision="ieee") * scale
        if softcap is not None:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh
        seen = index[None, :] < stop[:, None]
        if window is not None:
            seen &= index[None, :] > position[:, None] - window
        scores = tl.where(seen, scores * _LOG2_E, -float("inf"))
        higher = tl.maximum(largest, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(largest - higher)
        value = tl.load(
            values + cached * value_width + value_column[None, :], stored & in_value, 0.0
        )
        weighted = tl.dot(
            weights.to(value.dtype), value, weighted * shrink[:, None], input_precision="ieee"
        )
        largest, total = higher, total * shrink + tl.sum(weights, 1)
    if own:
        if sinks is not None:  # a sink takes weight and contributes nothing
            total += tl.exp2(tl.load(sinks + head, live, 0.0).to(tl.float32) * _LOG2_E - largest)
        tl.store(output + entries, weighted / total[:, None], live[:, None] & in_value)
    else:
        tl.store(running_sum + entries, weighted, live[:, None] & in_value)
        tl.store(running_largest + entry, largest, live)
        tl.store(running_total + entry, total, live)
