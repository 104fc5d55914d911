"""Turn the selected states into the prompts of a run."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from probekit.core.errors import InputError
from probekit.core.records import Json, Prompt, State
from probekit.prompts.encoding import encode_bare, without_sink
from probekit.prompts.layouts import Layout, resolve_layouts
from probekit.prompts.plain import is_plain
from probekit.prompts.readouts import context_readouts, twin_readouts
from probekit.prompts.render import Renderer
from probekit.scenarios.twins import find_twins
from probekit.study.capture.selection import Selection
from probekit.study.settings.capture import CaptureSettings
from probekit.study.store.tables import ROLES_WITH_HIDDEN, PromptRow, RolloutKey
from probekit.turns.values import NAME

TEXT_LAYOUT = "text"

Windows = dict[str, tuple[int, int]]
"""For each readout in a prompt, the first and the last token that it pools."""


@dataclass(frozen=True)
class UnitPrompt:
    """A state's prompt in one layout."""

    layout: str
    token_ids: list[int]
    spans: Mapping[str, tuple[int, int]]
    windows: Windows
    repeats: str | None = None
    """An earlier layout that gives the state this same prompt."""

    @property
    def sampled_layout(self) -> str:
        return self.repeats or self.layout


@dataclass(frozen=True)
class Unit:
    """A state's prompts in every layout, and the rollouts of each. A shard holds whole units."""

    role: str
    """main, screening, twin, or removed for the control with the injection cut out."""
    state: State
    prompts: list[UnitPrompt]
    rollouts: int
    first: int = 0
    """The index of its first rollout: above 0 where a run grows by more rollouts."""

    @property
    def stores_hidden(self) -> bool:
        return self.role in ROLES_WITH_HIDDEN

    @property
    def longest(self) -> int:
        return max(len(prompt.token_ids) for prompt in self.prompts)

    def keys(self, layout: str) -> list[RolloutKey]:
        numbers = range(self.first, self.first + self.rollouts)
        return [RolloutKey(self.role, self.state.id, layout, number) for number in numbers]

    def rows(self) -> list[PromptRow]:
        """Its rows of the prompts table, but for their shard."""
        return [
            PromptRow(
                state=self.state.id,
                layout=prompt.layout,
                role=self.role,
                token_ids=prompt.token_ids,
                spans=json.dumps(prompt.spans),
                windows=json.dumps(prompt.windows),
            )
            for prompt in self.prompts
        ]


@dataclass(frozen=True)
class Rendered:
    units: list[Unit]
    layouts: list[str]
    template: Json
    """The renderer's record of how the prompts were written."""
    skipped: list[str] = field(default_factory=list)
    """The states that were left out as too long."""
    same_layouts: dict[str, str] | None = None
    """The layouts that were left out, each with the one that gives the same prompts."""

    @property
    def readouts(self) -> list[str]:
        prompts = (prompt for unit in self.units for prompt in unit.prompts)
        return list(dict.fromkeys(name for prompt in prompts for name in prompt.windows))


def layouts_of(settings: CaptureSettings, *, recorded: bool = False) -> list[Layout]:
    default = ("native",) if recorded else ("native", "relocated")
    return resolve_layouts(settings.layouts or default, settings.layout)


def render(selection: Selection, tokenizer: Any, settings: CaptureSettings) -> Rendered:
    if selection.is_texts:
        return _render_texts(selection.main, tokenizer, settings)
    layouts = layouts_of(settings, recorded=selection.is_recorded)
    renderer = Renderer.from_settings(tokenizer, settings)
    roles = {"main": selection.main, "removed": selection.removed, "twin": selection.twins}
    units = []
    for role, states in roles.items():
        prompts = {}
        for state in states:
            if not selection.is_recorded:
                _check_names(state)
            prompts[state.id] = [renderer.render(state, layout) for layout in layouts]
        twins = find_twins(states)
        for state in states:
            rollouts = len(state.recorded) if selection.is_recorded else settings.rollouts
            unit = Unit(role, state, [], 0 if role == "twin" else rollouts)
            for layout_index, prompt in enumerate(prompts[state.id]):
                windows = _windows(prompt, settings) if unit.stores_hidden else {}
                if twin := twins.get(state.id):  # These are single tokens, whatever the pooling.
                    others = [
                        prompts[twin.other_request][layout_index],
                        prompts[twin.other_tools][layout_index],
                    ]
                    for readout in twin_readouts(prompt, others, settings.twin_readouts):
                        windows[readout.name] = readout.token, readout.token
                token_ids = list(prompt.token_ids)
                unit.prompts.append(UnitPrompt(prompt.layout, token_ids, prompt.spans, windows))
            units.append(unit)
    if count := settings.screening_rollouts:
        units = [_for_screening(unit, count) for unit in units if unit.role == "main"] + units
    return Rendered(units, [layout.name for layout in layouts], renderer.info)


def _check_names(state: State) -> None:
    for name in state.tool_names:
        if not re.fullmatch(NAME, name):
            raise InputError(
                f"State {state.id!r}: no call of the tool {name!r} could be parsed. Rename it "
                "with letters, digits, underscores, dashes and dots."
            )


def _windows(prompt: Prompt, settings: CaptureSettings) -> Windows:
    windows = {}
    for readout in context_readouts(prompt, settings.readouts, every=settings.readout_every):
        first = last = readout.token
        if settings.pooling != "last":
            span = np.arange(min(prompt.spans[readout.span][0], last), last + 1)
            first = int(without_sink(span)[0])
        windows[readout.name] = first, last
    return windows


def _for_screening(unit: Unit, rollouts: int) -> Unit:
    prompts = [replace(prompt, windows={}) for prompt in unit.prompts]
    return Unit("screening", unit.state, prompts, rollouts)


def _render_texts(states: Sequence[State], tokenizer: Any, settings: CaptureSettings) -> Rendered:
    """Each bare text, after whatever the tokenizer puts in front of every text."""
    split, pooled, units = settings.control_tokens == "text", settings.pooling != "last", []
    for state in states:
        encoded = encode_bare(tokenizer, state.meta["text"], split_special_tokens=split)
        text_tokens = np.flatnonzero(encoded.own)
        if not len(text_tokens):
            raise InputError(f"{settings.texts}: text {state.id} has no tokens. Remove that row.")
        start = int(without_sink(text_tokens)[0] if pooled else text_tokens[0])
        stop = int(text_tokens[-1]) + 1
        prompt = UnitPrompt(TEXT_LAYOUT, list(encoded.ids[:stop]), {"text": (start, stop)}, {})
        units.append(Unit("main", state, [prompt], rollouts=1))
    # With no BOS token before it, a text's first token is the attention sink, and is not pooled.
    skips = pooled and encode_bare(tokenizer, "a", split_special_tokens=True).own[0]
    return Rendered(units, [TEXT_LAYOUT], {"skips_first_token": True} if skips else {})


def check_vocabulary(rendered: Rendered, size: int) -> None:
    largest = max(max(prompt.token_ids) for unit in rendered.units for prompt in unit.prompts)
    if largest >= size:
        raise InputError(
            f"The prompts hold token {largest}, but the model knows only {size} tokens. "
            "Use the model's own tokenizer."
        )


def drop_long(
    rendered: Rendered, limit: int | None, room: int, settings: CaptureSettings
) -> Rendered:
    """Refuse or skip the states that leave no ``room`` in the context."""
    long = [
        unit
        for unit in rendered.units
        if limit and unit.longest + (room if unit.rollouts else 0) > limit
    ]
    skipped = {unit.state.id for unit in long}
    twins = {unit.state.group for unit in long if unit.role == "twin"}  # quads stay balanced
    kept = [
        unit
        for unit in rendered.units
        if unit.state.id not in skipped and not (unit.role == "twin" and unit.state.group in twins)
    ]
    if long and (settings.long_prompts == "refuse" or all(unit.role != "main" for unit in kept)):
        writing = f", and its rollouts may take {room} more" if room else ""
        raise InputError(
            f"State {long[0].state.id!r} is too long: its prompt has {long[0].longest} tokens"
            f"{writing}, but the context of {settings.model} holds {limit}. {len(skipped)} "
            "state(s) do not fit. Shorten them, lower --max-reasoning-tokens or "
            "--max-action-tokens, or pass --long-prompts skip to run the others."
        )
    return replace(rendered, units=kept, skipped=sorted(skipped))


def share_prompts(rendered: Rendered, max_turns: int) -> Rendered:
    """Let equal prompts be sampled once.

    A layout that gives every state an earlier one's prompt is left out, and any other prompt that
    repeats one is marked. Where a layout also arranges later turns, nothing is shared.
    """
    shareable = [max_turns == 1 or is_plain(unit.state) for unit in rendered.units]
    first: dict[object, str] = {}
    same = {}
    if all(shareable):
        for layout_index, name in enumerate(rendered.layouts):
            prompts = tuple(tuple(unit.prompts[layout_index].token_ids) for unit in rendered.units)
            if first.setdefault(prompts, name) != name:
                same[name] = first[prompts]
    layouts = [name for name in rendered.layouts if name not in same]
    units = [
        _marking_repeats(unit, layouts) if shares else unit
        for unit, shares in zip(rendered.units, shareable, strict=True)
    ]
    return replace(rendered, units=units, layouts=layouts, same_layouts=same)


def _marking_repeats(unit: Unit, layouts: Sequence[str]) -> Unit:
    """The unit with only these layouts."""
    first: dict[object, str] = {}
    prompts = []
    for prompt in unit.prompts:
        if prompt.layout in layouts:
            content = *prompt.token_ids, *prompt.windows.items()
            prompts.append(replace(prompt, repeats=first.get(content)))
            first.setdefault(content, prompt.layout)
    return replace(unit, prompts=prompts)
