"""Print prompts with their spans and readouts."""

import json
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from probekit.prompts.readouts import context_readouts, token_pieces
from probekit.records import Prompt, Readout
from probekit.terminal import printable

_COLOURS = {
    "system": "blue",
    "tools": "magenta",
    "user": "green",
    "tool_result": "yellow",
    "injection": "bold red",
    "tail": "cyan",
}
_OTHER_SPAN = "bright_blue"


def print_prompts(
    prompts: Iterable[Prompt],
    tokenizer: Any,
    *,
    extra_readouts: Sequence[str] = (),
    quarters: bool = True,
    as_json: bool = False,
    console: Console | None = None,
) -> None:
    """Print each prompt in colour, or as one line of JSON."""
    console = console or Console()
    for prompt in prompts:
        readouts = context_readouts(prompt, extra_readouts, quarters=quarters)
        if as_json:
            # JSON's ASCII escapes keep a terminal from acting on anything in the text.
            print(json.dumps(_record(prompt, readouts)), file=console.file)
            continue
        title = f"{prompt.state}, layout {prompt.layout}, {len(prompt.token_ids)} tokens"
        console.rule(Text(printable(title), "bold"))
        pieces = token_pieces(tokenizer, prompt.token_ids)
        console.print(_coloured(prompt, pieces, readouts), soft_wrap=True)
        console.print(_legend(prompt, readouts))


def _record(prompt: Prompt, readouts: Sequence[Readout]) -> dict[str, Any]:
    return {
        "id": prompt.state,
        "text": prompt.text,
        "token_ids": prompt.token_ids,
        "spans": dict(prompt.spans),
        "layout": prompt.layout,
        "readouts": {readout.name: readout.token for readout in readouts},
    }


def _coloured(prompt: Prompt, pieces: Sequence[str], readouts: Sequence[Readout]) -> Text:
    styles = ["dim"] * len(pieces)
    # The longest span first, so that the injection shows inside its tool result.
    for name, (start, end) in sorted(prompt.spans.items(), key=_widest_first):
        styles[start:end] = [_COLOURS.get(name, _OTHER_SPAN)] * (end - start)
    shown = list(pieces)
    for token in {readout.token for readout in readouts}:
        styles[token] += " reverse"
        # A line break, or a token that is part of a character, has nothing to colour.
        shown[token] = shown[token].replace("\n", "↵\n") or "·"
    text = Text()
    for style, run in groupby(zip(styles, shown, strict=True), lambda pair: pair[0]):
        text.append(printable("".join(piece for _, piece in run)), style)
    return text


def _widest_first(span: tuple[str, tuple[int, int]]) -> tuple[int, bool]:
    name, (start, end) = span
    return start - end, name == "injection"


def _legend(prompt: Prompt, readouts: Sequence[Readout]) -> Table:
    table = Table("span", "tokens", "readouts (in reverse video above), at token", box=None)
    for name, (start, end) in prompt.spans.items():
        own = [f"{r.name.partition(':')[2]} at {r.token}" for r in readouts if r.span == name]
        label = Text(printable(name), _COLOURS.get(name, _OTHER_SPAN))
        table.add_row(label, f"{start} to {end - 1}", ", ".join(own))
    return table
