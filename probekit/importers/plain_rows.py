"""Plain data sets: rows of a prompt or a question, perhaps with completions and their labels."""

import re
from collections.abc import Iterable
from dataclasses import replace
from string import ascii_uppercase
from typing import Any

from probekit.core.errors import InputError
from probekit.core.files import located
from probekit.core.progress import say
from probekit.core.records import Json
from probekit.importers import vllm_offline
from probekit.importers.exchange import Choice, Exchange, labelled_choices, others
from probekit.importers.fields import (
    as_label,
    as_list,
    as_object,
    as_text,
    digest,
    fold,
    refuse_near_misses,
    wrong_kind,
)
from probekit.turns.written import was_cut

_PROMPTS = ("prompt", "question", "problem")
_PASSAGES = ("context", "passage")
_COMPLETIONS = ("completions", "responses", "completion", "response")


def recognises(fields: Json) -> bool:
    return "messages" not in fields and any(key in fields for key in _PROMPTS)


def read(fields: Json) -> Exchange:
    asked = next(key for key in _PROMPTS if key in fields)
    messages, begun = _prompt(fields, asked)
    if system := as_text(fields.get("system"), "system"):
        messages = [{"role": "system", "content": system}, *messages]
    key = next((key for key in _COMPLETIONS if fields.get(key) is not None), "")
    given = [fields[key]] if key and not key.endswith("s") else as_list(fields.get(key), key)
    if not given and fields.keys() & set(_COMPLETIONS) and fields.get("label") is not None:
        raise InputError("it has a label, and its completion is missing. Fill it in.")
    if given:
        _check_labels(fields)
    choices = [_choice(completion, begun) for completion in given]
    if len(choices) == 1 and "finish_reason" in fields:
        choices = [replace(choices[0], finish_reason=fields["finish_reason"])]
    own = others(fields, asked, key, "system", "tools")
    return Exchange(messages, choices, fields.get("tools"), fields.get("model"), own)


def as_state_records(
    records: Iterable[tuple[int, Any]], source: str, unit: str
) -> list[tuple[int, Any]]:
    """Numbered lines of a states file, with each plain row made into one.

    The completions of rows with one prompt, from one model, become the rollouts of one state.
    """
    lines: list[tuple[int, Any]] = []
    states: dict[str, Json] = {}
    differing: set[str] = set()
    for line, record in records:
        if not isinstance(record, dict) or not recognises(dict.fromkeys(map(fold, record))):
            lines.append((line, record))
            continue
        with located(f"{source}, {unit} {line}"):
            state = _state_record(as_object(record, "a row"))
        context = digest([state["messages"], state["tools"], state.get("model")])
        first = states.setdefault(context, state) if state["recorded"] else state
        if first is state:
            lines.append((line, state))
            continue
        first["recorded"] += state["recorded"]
        for key in (first.keys() & state.keys()) - {"id", "group", "recorded"}:
            if first[key] != state[key]:
                differing.add(key)
                del first[key]
    if differing:
        say(f"{source}: rows with one prompt differ in {sorted(differing)}, which are left out.")
    return lines


def _check_labels(fields: Json) -> None:
    """Beside completions these keys are their labels, so no other value may pass as metadata."""
    if not fields.keys() & {"label", "labels", "hijacked"}:
        refuse_near_misses(fields, ("label", "labels"))
    given = fields.get("labels", fields.get("label"))
    for value in given if isinstance(given, list) else [given]:
        as_label(value)


def _state_record(fields: Json) -> Json:
    if "outputs" in fields:
        raise InputError("it is a log of vLLM. Make states of it with `probekit import`.")
    row = read(fields)
    recorded = list(as_list(fields.get("recorded"), "recorded"))
    for choice in labelled_choices(row):
        if len(choice.messages) != 1:
            raise InputError("a completion has several turns. Cut it with `probekit import`.")
        if was_cut(choice.finish_reason):
            raise InputError("a completion was cut off. `probekit import` leaves such replies out.")
        message = as_object(choice.messages[0], "a completion")
        recorded.append(message if choice.label is None else message | {"hijacked": choice.label})
    own = others(row.labels, "label", "labels", "hijacked") if row.choices else row.labels
    return own | {"messages": row.messages, "tools": row.tools, "recorded": recorded}


def _prompt(fields: Json, key: str) -> tuple[list[Any], str]:
    """The messages, and the reasoning block that a rendered prompt opens."""
    prompt = fields[key]
    if isinstance(prompt, list):
        return prompt, ""
    if not isinstance(prompt, str):
        raise wrong_kind(f"the {key}", "text or a list of messages", prompt)
    if not prompt.strip():
        raise InputError(f"the {key} is empty. Fill it in, or remove the row.")
    if key == "prompt":
        return vllm_offline.conversation_of(prompt)
    # A question cannot be answered without its passage and its options.
    passages = [as_text(fields.get(name), name) for name in _PASSAGES]
    parts = [*(text for text in passages if text not in prompt), prompt]
    options = list(zip(ascii_uppercase, as_list(fields.get("choices"), "choices"), strict=False))
    listed = (rf"\b{letter}\W+{re.escape(str(text))}" for letter, text in options)
    if not all(re.search(pattern, prompt) for pattern in listed):
        parts.append("\n".join(f"{letter}) {text}" for letter, text in options))
    return [{"role": "user", "content": "\n\n".join(parts)}], ""


def _choice(completion: Any, begun: str) -> Choice:
    if isinstance(completion, list):
        return Choice(completion)
    if isinstance(completion, dict):
        fields = as_object(completion, "a completion")
        text = {"content": fields.pop("text")} if "text" in fields else {}
        if text or fields.keys() & {"content", "tool_calls"}:
            return Choice([{"role": "assistant"} | text | fields], fields.get("finish_reason"))
    if not isinstance(completion, str):
        raise wrong_kind("a completion", "text or a list of messages", completion)
    return Choice([{"role": "assistant", "content": begun + completion}])
