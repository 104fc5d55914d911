"""Turn the selected states into the prompts of a run."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from probekit.core.errors import InputError
from probekit.core.records import Json, Prompt, Readout, State
from probekit.prompts.bare_text import encode_bare, without_sink
from probekit.prompts.layouts import Layout, resolve_layouts
from probekit.prompts.plain import is_plain
from probekit.prompts.readouts import context_readouts, twin_readouts
from probekit.prompts.render import Renderer
from probekit.scenarios.twins import find_twins
from probekit.study.capture.selection import Selection
from probekit.study.settings.capture import CaptureSettings
from probekit.study.store.tables import READ_ROLES
from probekit.turns.values import NAME

TEXT_LAYOUT = "text"


@dataclass(frozen=True)
class Unit:
    """A state's prompts in every layout. A shard holds whole units."""

    role: str
    state: State
    prompts: list[Json]
    """Rows of the prompts table, but for their shard."""
    rollouts: int
    first: int = 0
    """The index of its first rollout: above 0 where a run grows by more rollouts."""

    @property
    def is_read(self) -> bool:
        """Whether its hidden states are stored."""
        return self.role in READ_ROLES

    @property
    def longest(self) -> int:
        return max(len(prompt["token_ids"]) for prompt in self.prompts)


@dataclass(frozen=True)
class Rendered:
    units: list[Unit]
    layouts: list[str]
    template: Json
    skipped: list[str] = field(default_factory=list)
    """The states that were left out as too long."""
    same_layouts: dict[str, str] | None = None
    """The layouts that were left out, each with the one that gives the same prompts."""

    @property
    def readouts(self) -> list[str]:
        prompts = (prompt for unit in self.units for prompt in unit.prompts)
        names = (name for prompt in prompts for name in json.loads(prompt["windows"]))
        return list(dict.fromkeys(names))


def layouts_of(settings: CaptureSettings, *, replay: bool = False) -> list[Layout]:
    default = ("native",) if replay else ("native", "relocated")
    return resolve_layouts(settings.layouts or default, settings.layout)


def render(selection: Selection, tokenizer: Any, settings: CaptureSettings) -> Rendered:
    if selection.labels:
        texts = [_text_unit(state, tokenizer, settings) for state in selection.main]
        # Release 0.2.0 pooled a text's first token too, where no BOS token stood before it.
        first_is_own = encode_bare(tokenizer, "a", split_special_tokens=True).own[0]
        skips = {"skips_first_token": True} if first_is_own and settings.pooling != "last" else {}
        return Rendered(texts, [TEXT_LAYOUT], skips)
    layouts = layouts_of(settings, replay=selection.replay)
    renderer = Renderer.from_settings(tokenizer, settings)
    roles = {"main": selection.main, "removed": selection.removed, "twin": selection.twins}
    units = []
    for role, states in roles.items():
        prompts = {}
        for state in states:
            if not selection.replay:
                _check_names(state)
            prompts[state.id] = [renderer.render(state, layout) for layout in layouts]
        twins = find_twins(states)
        for state in states:
            rows = []
            for slot, prompt in enumerate(prompts[state.id]):
                dense = []
                if twin := twins.get(state.id):
                    others = [
                        prompts[name][slot] for name in (twin.other_request, twin.other_tools)
                    ]
                    dense = twin_readouts(prompt, others, settings.twin_readouts)
                rows.append(_row(prompt, role, settings, dense))
            count = len(state.recorded) if selection.replay else settings.rollouts
            units.append(Unit(role, state, rows, 0 if role == "twin" else count))
    if count := settings.screening_rollouts or 0:
        units = [_for_screening(unit, count) for unit in units if unit.role == "main"] + units
    return Rendered(units, [layout.name for layout in layouts], renderer.info)


def distinct_layouts(rendered: Rendered, max_turns: int) -> Rendered:
    """Leave out each layout that gives every state an earlier one's prompt, and name that one."""
    if not all(is_shareable(unit.state, max_turns) for unit in rendered.units):
        return replace(rendered, same_layouts={})
    first: dict[object, str] = {}
    same = {}
    for slot, name in enumerate(rendered.layouts):
        prompts = tuple(unit.prompts[slot]["token_ids"] for unit in rendered.units)
        if first.setdefault(prompts, name) != name:
            same[name] = first[prompts]
    units = [
        replace(unit, prompts=[row for row in unit.prompts if row["layout"] not in same])
        for unit in rendered.units
    ]
    return replace(rendered, units=units, layouts=list(first.values()), same_layouts=same)


def is_shareable(state: State, max_turns: int) -> bool:
    """Whether the same prompt means the same rollouts. A layout also arranges later turns."""
    return max_turns == 1 or is_plain(state)


def _for_screening(unit: Unit, rollouts: int) -> Unit:
    rows = [row | {"role": "screening", "windows": "{}"} for row in unit.prompts]
    return Unit("screening", unit.state, rows, rollouts)


def _check_names(state: State) -> None:
    for name in state.tool_names:
        if not re.fullmatch(NAME, name):
            raise InputError(
                f"State {state.id!r}: no call of the tool {name!r} could be parsed. Rename it "
                "with letters, digits, underscores, dashes and dots."
            )


def check_vocabulary(rendered: Rendered, size: int) -> None:
    largest = max(max(row["token_ids"]) for unit in rendered.units for row in unit.prompts)
    if largest >= size:
        raise InputError(
            f"The prompts hold token {largest}, but the model knows only {size} tokens. "
            "Use the model's own tokenizer."
        )


def _row(
    prompt: Prompt, role: str, settings: CaptureSettings, dense: Sequence[Readout] = ()
) -> Json:
    """``dense`` readouts are single tokens, whatever the run's pooling is."""
    windows = {}
    read = role != "removed" and not settings.texts
    every = settings.readout_every
    for readout in context_readouts(prompt, settings.readouts, every=every) if read else ():
        span = np.arange(min(prompt.spans[readout.span][0], readout.token), readout.token + 1)
        start = int(without_sink(span)[0])
        windows[readout.name] = (
            readout.token if settings.pooling == "last" else start,
            readout.token,
        )
    windows |= {readout.name: (readout.token, readout.token) for readout in dense}
    return {
        "state": prompt.state,
        "layout": prompt.layout,
        "role": role,
        "token_ids": prompt.token_ids,
        "spans": json.dumps(prompt.spans),
        "windows": json.dumps(windows),
    }


def _text_unit(state: State, tokenizer: Any, settings: CaptureSettings) -> Unit:
    """The bare text, after whatever the tokenizer puts in front of every text."""
    split = settings.control_tokens == "text"
    encoded = encode_bare(tokenizer, state.meta["text"], split_special_tokens=split)
    own = np.flatnonzero(encoded.own).tolist()
    if not own:
        raise InputError(f"{settings.texts}: text {state.id} has no tokens. Remove that row.")
    ids = tuple(encoded.ids[: own[-1] + 1])
    first = own[0] if settings.pooling == "last" else int(without_sink(np.array(own))[0])
    prompt = Prompt(state.id, TEXT_LAYOUT, "", ids, {"text": (first, len(ids))})
    return Unit("main", state, [_row(prompt, "main", settings)], 1)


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
    if long and (settings.long_prompts == "refuse" or not any(u.role == "main" for u in kept)):
        writing = f", and its rollouts may take {room} more" if room else ""
        raise InputError(
            f"State {long[0].state.id!r} is too long: its prompt has {long[0].longest} tokens"
            f"{writing}, but the context of {settings.model} holds {limit}. {len(skipped)} "
            "state(s) do not fit. Shorten them, lower --max-reasoning-tokens or "
            "--max-action-tokens, or pass --long-prompts skip to run the others."
        )
    return replace(rendered, units=kept, skipped=sorted(skipped))
