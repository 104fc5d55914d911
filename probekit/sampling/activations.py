"""Hidden states of texts, chats or token ids, with no run around them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec

from probekit.core.errors import InputError
from probekit.core.files import located
from probekit.prompts.chosen_tokens import Pooling, Span, TokenChooser, is_token_ids
from probekit.sampling.settings import ModelSettings
from probekit.store.outputs import new_folder

_CHUNK_ROWS = 256


def activations(
    model: Any,
    texts_or_chats: Iterable[Any],
    tokenizer: Any = None,
    layers: int | Sequence[int] | None = None,
    pooling: Pooling = "last",
    *,
    role: str | None = None,
    span: Span | list[Span] | None = None,
    last: int | None = None,
    site: Literal["block", "attention", "mlp"] = "block",
    out: str | Path | None = None,
    batch_size: int = 16,
    template_args: Mapping[str, Any] | None = None,
    split_special_tokens: bool = False,
) -> Any:
    """Read a model's hidden states for each text, chat or list of token ids.

    `role`, `span` and `last` choose tokens, in that order, and `pooling` then joins them. With
    none of the three, all tokens are chosen, but for any that the tokenizer adds to a bare text.
    `"mean"` and `"max"` leave out the input's very first token if another is chosen, because its
    hidden state can be a hundred times the size of the others.

    Args:
        model: A loaded transformers model, TransformerBridge or nnsight model. A name or a folder
            is loaded for this call alone: on a GPU if there is one, in bfloat16 where CUDA has it,
            and else in float32. Load the model yourself to choose.
        texts_or_chats: A list, column or other iterable. A text is read as it stands. A chat is a
            list of messages, or a dict of `messages` and `tools`. It goes through the model's
            template, with the generation prompt unless the assistant speaks last. Token ids, as a
            list, array or tensor, are read as they stand: nothing is added, and padding is read.
        tokenizer: Needed only for the texts or chats of a model that was not loaded by name.
        layers: Blocks, counted from 0, or from the end if negative. The default is all. Each is
            the block's own output, so the last one is taken before the model's final norm.
        pooling: `"last"`, `"first"`, `"mean"` or `"max"`. `"none"` keeps every chosen token.
        role: Choose what this role says in a chat, such as `"assistant"`.
        span: Choose the tokens that overlap every occurrence of this text, every match of this
            compiled pattern (or of its first group), or a text's `(start, stop)` characters. Of
            token ids, `(start, stop)` counts tokens. A list gives each input its own.
        last: Choose only the last so many tokens, or all if there are fewer.
        site: Whose output is read.
        out: A new folder, to write a Zarr array into. Memory then holds one chunk at a time.
        batch_size: Inputs that the model reads together. They are never padded.
        template_args: Further arguments of the chat template, such as `enable_thinking`.
        split_special_tokens: Whether a control token that a bare text spells out stays text.

    Returns:
        A float32 array [input, layer, d_model], in the order of the inputs and of `layers`. With
            `pooling="none"`, a list of arrays [token, layer, d_model]. With `out`, a Zarr array,
            which for `"none"` joins all tokens and has each input's count in `attrs["lengths"]`.

    Raises:
        InputError: An input has none of the chosen tokens, or is too long for the model.

    Examples:
        >>> import probekit as pk
        >>> model, texts = "HuggingFaceTB/SmolLM2-135M-Instruct", ["Snow is white.", "Ice is hot."]
        >>> pk.activations(model, texts, layers=[7, 15], pooling="mean").shape  # doctest: +SKIP
        (2, 2, 576)
    """
    # These load torch, which naming this function must not.
    from probekit.engine.architecture import text_config
    from probekit.engine.loading import read_weights, unwrap
    from probekit.sampling.reading import check_fit, read, settings_of, tokenizer_of, watch

    items = _inputs(texts_or_chats)
    _check_options(pooling, site, last, batch_size)
    if out is not None and Path(out).exists():
        raise InputError(f"{out} exists already. Name a new folder.")
    chooser = TokenChooser(
        None if all(map(is_token_ids, items)) else tokenizer or tokenizer_of(model),
        role,
        last,
        dict(template_args or {}),
        split_special_tokens,
    )
    chosen = []
    for number, (item, item_span) in enumerate(zip(items, _spans(span, len(items)), strict=True)):
        with located(f"Input {number}"):
            chosen.append(chooser.choose(item, item_span))
    loaded = read_weights(settings_of(model)) if isinstance(model, str | Path) else model
    wanted = _layers(layers, text_config(unwrap(loaded)).num_hidden_layers)
    watched = watch(loaded, site, sorted(set(wanted)), chosen)
    if watched.path.causal:  # The tokens after the last chosen one then change nothing.
        chosen = [one._replace(ids=one.ids[: one.places[-1] + 1]) for one in chosen]
    check_fit(chosen, watched.network)
    rows = read(watched, chosen, wanted, pooling, batch_size)
    if out is None:
        return list(rows) if pooling == "none" else np.concatenate(list(rows))
    about = {"model": unwrap(loaded).name_or_path, "site": site, "pooling": pooling}
    about |= {"lengths": [len(one.places) for one in chosen]} if pooling == "none" else {}
    shape = (sum(about.get("lengths", [len(chosen)])), len(wanted), watched.network.shape[1])
    return _write(Path(out), rows, shape, about | {"layers": wanted})


def _inputs(given: Any) -> list[Any]:
    # A table would be iterated by its column names, which are texts too.
    if isinstance(given, str | Mapping) or hasattr(given, "columns"):
        raise InputError(
            f"texts_or_chats is a {type(given).__name__}. Give a list of texts, of chats or of "
            "lists of token ids, or one column of a table."
        )
    items = list(given)
    if not items:
        raise InputError("texts_or_chats is empty. Give at least one text or chat.")
    return items


def _check_options(pooling: str, site: str, last: int | None, batch_size: int) -> None:
    if pooling not in get_args(Pooling):
        raise InputError(f"pooling = {pooling!r}: choose from {', '.join(get_args(Pooling))}.")
    ModelSettings.parse({"site": site}, "activations")
    for name, value in {"last": 1 if last is None else last, "batch_size": batch_size}.items():
        if not isinstance(value, int | np.integer) or value < 1:
            raise InputError(f"{name} = {value!r}: give a whole number, of at least 1.")


def _spans(span: Any, count: int) -> list[Span | None]:
    if span is None:
        return [None] * count
    spans = span if isinstance(span, list) else [span] * count
    if len(spans) != count or not all(map(_is_span, spans)):
        raise InputError(
            f"span = {span!r:.80}: give a text, a compiled pattern, a tuple (start, stop), or a "
            f"list of these with one for each of the {count} inputs."
        )
    return spans


def _is_span(span: Any) -> bool:
    if isinstance(span, tuple):
        return len(span) == 2 and all(isinstance(end, int | np.integer) for end in span)
    return isinstance(span, str | re.Pattern)


def _layers(layers: int | Sequence[int] | None, count: int) -> list[int]:
    wanted = np.arange(count) if layers is None else np.atleast_1d(layers)
    if wanted.dtype.kind not in "iu" or not ((-count <= wanted) & (wanted < count)).all():
        raise InputError(f"layers = {layers!r}: choose among the blocks 0 to {count - 1}.")
    return list((wanted % count).tolist())


def _write(
    out: Path, blocks: Iterable[np.ndarray], shape: tuple[int, int, int], about: dict[str, Any]
) -> "zarr.Array[Any]":
    """Write under another name first, since Zarr reads a missing chunk without complaint."""
    with new_folder(out) as scratch:
        array = zarr.create_array(
            scratch,
            shape=shape,
            dtype="float32",
            chunks=(_CHUNK_ROWS, 1, shape[2]),
            compressors=(BloscCodec(cname="lz4", clevel=1, shuffle="shuffle"), Crc32cCodec()),
            fill_value=np.nan,
            dimension_names=["token" if "lengths" in about else "input", "layer", "d_model"],
            attributes=about,
        )
        waiting, written, read = [], 0, 0
        for block in blocks:
            waiting.append(block)
            read += len(block)
            if read - written >= _CHUNK_ROWS or read == shape[0]:
                array[written:read] = np.concatenate(waiting)
                waiting, written = [], read
    return zarr.open_array(out, mode="r")
