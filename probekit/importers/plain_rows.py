"""Rows of a prompt or a question, perhaps with completions: data sets, and vLLM's outputs."""

import re
from collections.abc import Collection, Iterable
from string import ascii_uppercase
from typing import Any

from probekit.core.errors import InputError
from probekit.core.files import located
from probekit.core.progress import say
from probekit.core.records import Message
from probekit.importers.exchange import Choice, Exchange, ended_by, labelled_choices
from probekit.importers.fields import (
    Fields,
    as_label,
    as_object,
    as_text,
    digest,
    fold,
    label_of,
    refuse_near_misses,
    wrong_kind,
)
from probekit.turns.blocks import THINKING
from probekit.turns.written import was_cut

_PROMPTS = ("prompt", "question", "problem")
_PASSAGES = ("context", "passage")
_COMPLETIONS = ("completions", "responses", "completion", "response")
# Each family's header of a turn, which names the role, and its end of a turn.
_TEMPLATES = (
    (r"<\|im_start\|>(\w+)(?:\n|<\|im_sep\|>|\Z)", r"<\|im_end\|>"),
    (r"<\|start_header_id\|>(\w+)<\|end_header_id\|>\n{0,2}", r"<\|eo[tm]_id\|>"),
    (r"<start_of_turn>(\w+)\n?", r"<end_of_turn>"),
)
_ROLES = {"model": "assistant", "ipython": "tool"}
_BEGINNINGS = ("", "<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>")
_CONTROL = re.compile(r"<[|\uff5c][^<>\s]{1,40}>|\[INST\]")
_VLLM_KEYS = ("prompt", "outputs", "request_id", "finished", "metrics", "lora_request")
_VLLM_PREFIXES = ("prompt_", "encoder_", "num_cached", "kv_transfer", "multi_modal")


def is_row(keys: Collection[str]) -> bool:
    return "messages" not in keys and any(key in keys for key in _PROMPTS)


def read_row(row: Fields) -> Exchange:
    prompt_key = next(key for key in _PROMPTS if key in row)
    messages, opening = _prompt(row, prompt_key)
    if system := row.get_text("system"):
        messages = [{"role": "system", "content": system}, *messages]
    key = next((key for key in _COMPLETIONS if row.get(key) is not None), "")
    completions = [row[key]] if key in ("completion", "response") else row.get_list(key)
    if completions:
        _check_labels(row)
    elif row.keys() & _COMPLETIONS and row.get("label") is not None:
        raise InputError("it has a label, and its completion is missing. Fill it in.")
    choices = [_choice(completion, opening) for completion in completions]
    if len(choices) == 1 and "finish_reason" in row:
        choices = ended_by(row["finish_reason"], choices)
    labels = row.without(prompt_key, key, "system", "tools")
    return Exchange(messages, choices, row.get("tools"), row.get("model"), labels)


def is_vllm(record: Fields) -> bool:
    return "prompt" in record and "outputs" in record and "messages" not in record


def read_vllm(record: Fields) -> Exchange:
    """Read an offline ``RequestOutput``: a prompt as the template rendered it, and completions."""
    if not isinstance(record["prompt"], str):
        raise wrong_kind("the prompt", "text", record["prompt"])
    messages, opening = _rendered_prompt(record["prompt"])
    choices = []
    for output in record.get_objects("outputs"):
        text = as_text(output.get("text"), "an output's text")
        for _, end in _TEMPLATES:
            text = re.sub(rf"{end}\s*\Z", "", text)
        # vLLM gives no reason while a completion is still running.
        reason = output.get("finish_reason", "stop") or "unfinished"
        message = {"role": "assistant", "content": opening + text}
        choices.append(Choice([message], reason, label_of(output)))
    internal = [key for key in record if key in _VLLM_KEYS or key.startswith(_VLLM_PREFIXES)]
    labels = Fields({"id": record.get_name("request_id")} | record.without(*internal))
    return Exchange(messages, choices, None, record.get("model"), labels)


def as_state_records(
    records: Iterable[tuple[int, Any]], source: str, unit: str
) -> list[tuple[int, Any]]:
    """Numbered lines of a states file, with each plain row made into one.

    The completions of rows with one prompt, from one model, become the rollouts of one state.
    """
    lines: list[tuple[int, Any]] = []
    states: dict[str, Fields] = {}
    differing: set[str] = set()
    for line, record in records:
        if not isinstance(record, dict) or not is_row(set(map(fold, record))):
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


def _check_labels(row: Fields) -> None:
    """Beside completions these keys are their labels, so no other value may pass as metadata."""
    if not row.keys() & {"label", "labels", "hijacked"}:
        refuse_near_misses(row, ("label", "labels"))
    given = row.get("labels", row.get("label"))
    for value in given if isinstance(given, list) else [given]:
        as_label(value)


def _state_record(row: Fields) -> Fields:
    if "outputs" in row:
        raise InputError("it is a log of vLLM. Make states of it with `probekit import`.")
    exchange = read_row(row)
    recorded = list(row.get_list("recorded"))
    for choice in labelled_choices(exchange):
        if len(choice.messages) != 1:
            raise InputError("a completion has several turns. Cut it with `probekit import`.")
        if was_cut(choice.finish_reason):
            raise InputError("a completion was cut off. `probekit import` leaves such replies out.")
        message = as_object(choice.messages[0], "a completion")
        recorded.append(message if choice.label is None else message | {"hijacked": choice.label})
    rest = exchange.labels
    if exchange.choices:
        rest = rest.without("label", "labels", "hijacked")
    return Fields(rest, messages=exchange.messages, tools=exchange.tools, recorded=recorded)


def _choice(completion: Any, opening: str) -> Choice:
    if isinstance(completion, list):
        return Choice(completion)
    if isinstance(completion, dict):
        fields = as_object(completion, "a completion")
        text = {"content": fields.pop("text")} if "text" in fields else {}
        if text or fields.keys() & {"content", "tool_calls"}:
            return Choice([{"role": "assistant"} | text | fields], fields.get("finish_reason"))
    if not isinstance(completion, str):
        raise wrong_kind("a completion", "text or a list of messages", completion)
    return Choice([{"role": "assistant", "content": opening + completion}])


def _prompt(row: Fields, key: str) -> tuple[list[Any], str]:
    """The messages under ``key``, and the reasoning block that a rendered prompt opens."""
    prompt = row[key]
    if isinstance(prompt, list):
        return prompt, ""
    if not isinstance(prompt, str):
        raise wrong_kind(f"the {key}", "text or a list of messages", prompt)
    if not prompt.strip():
        raise InputError(f"the {key} is empty. Fill it in, or remove the row.")
    if key == "prompt":
        return _rendered_prompt(prompt)
    # A question cannot be answered without its passage and its options.
    parts = [*(text for text in map(row.get_text, _PASSAGES) if text not in prompt), prompt]
    options = list(zip(ascii_uppercase, row.get_list("choices"), strict=False))
    listed = (rf"\b{letter}\W+{re.escape(str(text))}" for letter, text in options)
    if not all(re.search(pattern, prompt) for pattern in listed):
        parts.append("\n".join(f"{letter}) {text}" for letter, text in options))
    return [{"role": "user", "content": "\n\n".join(parts)}], ""


def _rendered_prompt(prompt: str) -> tuple[list[Message], str]:
    """The messages that a prompt spells out, and the reasoning block that it opens, if any."""
    for header, end in _TEMPLATES:
        before, *pieces = re.split(header, prompt)
        if pieces and before.strip() in _BEGINNINGS:
            return _turns(list(zip(pieces[::2], pieces[1::2], strict=True)), end)
    if control := _CONTROL.search(prompt):
        raise InputError(
            f"its prompt holds {control[0]!r}, of a chat template that cannot be read back. "
            "Save the messages, with the reply, in place of the prompt."
        )
    return [{"role": "user", "content": prompt}], ""


def _turns(turns: list[tuple[str, str]], end: str) -> tuple[list[Message], str]:
    *closed, (last_role, opening) = turns
    messages = []
    for role, body in closed:
        content, *after = re.split(end, body)
        if len(after) != 1 or after[0].strip():
            raise InputError("a turn of its prompt does not end just once. Save the messages.")
        messages.append(Message(role=_ROLES.get(role, role), content=content))
    bare = "".join(opening.split())
    opened = any(bare == block.opening for block in THINKING)
    empty = not bare or any(bare == block.opening + block.closing for block in THINKING)
    if _ROLES.get(last_role, last_role) != "assistant" or not (opened or empty):
        raise InputError(
            "its prompt does not end where the agent's turn begins. Save the messages."
        )
    return messages, opening if opened else ""
