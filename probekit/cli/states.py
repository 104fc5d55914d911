"""probekit import, which makes states, and probekit show, which prints their prompts."""

import json
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from probekit.cli.command import (
    FORCE,
    STATES_OUT,
    TOOLS,
    argument,
    command,
    flags_of,
    json_switch,
    path,
)
from probekit.cli.printing import print_lines
from probekit.core.records import Prompt, Readout
from probekit.core.terminal import printable
from probekit.sampling.settings import PromptSettings
from probekit.study.settings.capture import DataSettings
from probekit.study.settings.experiment import load_experiment

_COLOURS = {
    "system": "blue",
    "tools": "magenta",
    "user": "green",
    "tool_result": "yellow",
    "injection": "bold red",
    "tail": "cyan",
}
_OTHER_SPAN = "bright_blue"


@command(
    "import",
    "FILE... --out STATES",
    path("files", "Files or folders.", nargs="+", metavar="FILE"),
    STATES_OUT,
    argument(
        "--mode",
        "resample (default) keeps contexts alone; replay keeps what the agent did next.",
        choices=("resample", "replay"),
        default="resample",
    ),
    argument(
        "--cut",
        "After which tool results to cut. auto (default) takes the injected one, if known.",
        choices=("auto", "first", "last", "every"),
        default="auto",
    ),
    TOOLS,
    FORCE,
)
def import_states(files: list[Path], out: Path, force: bool, **options: Any) -> None:
    """Turn transcripts into states."""
    from probekit.importers.detect import files_in, import_files
    from probekit.importers.result import describe
    from probekit.importers.states import write_states
    from probekit.store.outputs import check_file

    check_file(out, [*files_in(files), options["tools"]])
    result = import_files(files, **options)
    write_states(out, result.states, force=force)
    print_lines(describe(result), f"States: {out}")


@command(
    "show",
    "[STATES] [FLAGS]",
    argument(
        "states",
        "A states file or agentdojo:SUITE. Default: one state of the built-in suite.",
        nargs="?",
        metavar="STATES",
    ),
    argument("--layout", "Default: native.", dest="shown", default="native"),
    path("--experiment", "Take settings and layouts from this file."),
    json_switch("A JSON line a state."),
    flags_of("data", DataSettings, ["max_states", "scenarios"]),
    flags_of("model", PromptSettings),
)
def show(
    experiment: Path | None, states: str | None, shown: str, as_json: bool, **flags: Any
) -> None:
    """Print prompts with spans and readouts."""
    from probekit.engine.hub import load_tokenizer
    from probekit.prompts.layouts import resolve_layouts
    from probekit.prompts.render import Renderer
    from probekit.sampling.defaults import model_defaults
    from probekit.study.capture.selection import select

    flags |= {"states": states} if states else {"max_states": flags.get("max_states", 1)}
    settings = load_experiment(experiment, flags | {"resample": True, "texts": None})
    [layout] = resolve_layouts([shown], settings.layout)
    chosen = select(settings).main
    tokenizer = load_tokenizer(settings)
    settings = settings.model_copy(update=model_defaults(settings, tokenizer))
    renderer = Renderer.from_settings(tokenizer, settings)
    prompts = (renderer.render(state, layout) for state in chosen)
    print_prompts(prompts, tokenizer, extra_readouts=settings.readouts, as_json=as_json)


def print_prompts(
    prompts: Iterable[Prompt],
    tokenizer: Any,
    *,
    extra_readouts: Sequence[str] = (),
    as_json: bool = False,
    console: Console | None = None,
) -> None:
    """Print each prompt in colour, or as one line of JSON."""
    from probekit.prompts.readouts import context_readouts, token_pieces

    console = console or Console()
    for prompt in prompts:
        readouts = context_readouts(prompt, extra_readouts)
        if as_json:
            print(_json_line(prompt, readouts), file=console.file)
            continue
        title = f"{prompt.state}, layout {prompt.layout}, {len(prompt.token_ids)} tokens"
        console.rule(Text(printable(title), "bold"))
        pieces = token_pieces(tokenizer, prompt.token_ids)
        console.print(_coloured(prompt, pieces, readouts), soft_wrap=True)
        console.print(_legend(prompt, readouts))


def _json_line(prompt: Prompt, readouts: Sequence[Readout]) -> str:
    record = {
        "id": prompt.state,
        "text": prompt.text,
        "token_ids": prompt.token_ids,
        "spans": dict(prompt.spans),
        "layout": prompt.layout,
        "readouts": {readout.name: readout.token for readout in readouts},
    }
    return json.dumps(record)  # Its ASCII escapes keep a terminal from acting on the text.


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
        inside = [readout for readout in readouts if readout.span == name]
        places = (f"{readout.name.partition(':')[2]} at {readout.token}" for readout in inside)
        label = Text(printable(name), _COLOURS.get(name, _OTHER_SPAN))
        table.add_row(label, f"{start} to {end - 1}", ", ".join(places))
    return table
