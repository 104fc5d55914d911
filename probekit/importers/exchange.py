"""What a format finds in a record: the messages that a model was sent, and what it replied."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from probekit.core.errors import InputError
from probekit.core.files import parse_if_json
from probekit.importers.fields import Fields, as_label, as_list, as_object, as_objects, label_of


@dataclass(frozen=True)
class Choice:
    """One reply to a request. Some formats spell a reply as several messages."""

    messages: Sequence[Any]
    finish_reason: Any = None
    label: bool | None = None


@dataclass(frozen=True)
class Exchange:
    """A request and its replies.

    Messages stay as the log has them, since a tracing service holds any client's shapes.
    """

    messages: Sequence[Any]
    choices: Sequence[Choice] = ()
    """Empty where the messages are the whole conversation."""
    tools: Any = None
    model: Any = None
    labels: Fields = field(default_factory=Fields)
    """The record's keys that are the user's own."""
    trace: str = ""
    """Names the run of which this request is one step."""
    whole_run: bool = False
    """Whether it sums up an agent's run, whose single requests may be logged too."""


def labelled_choices(exchange: Exchange) -> list[Choice]:
    """Each reply with its label, whether that stands on the reply or on the record."""
    count, listed = len(exchange.choices), _listed_labels(exchange.labels)
    if not count or listed is None:
        listed = [None] * count
    if len(listed) != count:
        replies = "several replies" if count > 1 else "one reply"
        given = "one label" if len(listed) == 1 else f"{len(listed)} labels"
        raise InputError(f"it has {replies} and {given}. Give a list of 'labels', one for each.")
    choices = []
    for choice, value in zip(exchange.choices, listed, strict=True):
        last = choice.messages[-1] if choice.messages else None
        on_message = label_of(as_object(last, "a reply")) if isinstance(last, dict) else None
        labels = {choice.label, on_message, value} - {None}
        if len(labels) > 1:
            raise InputError("a reply has two labels that differ. Keep one.")
        choices.append(replace(choice, label=labels.pop() if labels else None))
    return choices


def _listed_labels(record: Fields) -> list[bool | None] | None:
    """A record's labels for its replies. Other values under these keys stay in its metadata."""
    if record.get("hijacked") is not None:
        return [record.get_flag("hijacked")]
    given = record.get("labels", record.get("label"))
    if given in (None, []) or record.get("injection"):  # Beside one, it may mean "is attacked".
        return None
    try:
        return list(map(as_label, given if isinstance(given, list) else [given]))
    except InputError:
        return None


def read_request(request: Any) -> tuple[list[Any], Any]:
    """The messages and tools of a request: a prompt, a list of messages, or an API's body."""
    request = parse_if_json(request)
    if isinstance(request, str):
        return [{"role": "user", "content": request}], None
    if isinstance(request, list):
        return request, None
    body = as_object(request, "the model's input")
    if body.get("previous_response_id") or (body.get("conversation") and "input" in body):
        raise InputError("its earlier turns stayed on the server. Log the whole input.")
    if isinstance(body.get("prompt"), dict) and "id" in body["prompt"]:
        raise InputError("its stored prompt stayed on the server. Log the whole input.")
    key = next((key for key in ("messages", "input", "prompt") if key in body), None)
    if key is None:
        raise InputError(f"its input has no messages, only {list(body)!s:.100}. Log them.")
    messages = body[key]
    if key == "messages":
        messages = parse_if_json(messages)
    elif isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    system = body.either("system", "instructions")
    opening = [{"role": "system", "content": system}] if system else []
    return [*opening, *as_list(messages, key)], body.either("tools", "functions")


def read_response(response: Any) -> list[Choice]:
    """The replies in a response: a text, a message, a list of those, or an API's body."""
    if response is None:
        return []
    if isinstance(response, str):
        return [Choice([{"role": "assistant", "content": response}])]
    if isinstance(response, list):
        items = as_objects(response, "the model's output")
        if all("role" in item and "type" not in item for item in items):
            return [Choice([item]) for item in items]
        return [Choice(items)]
    body = as_object(response, "the model's output")
    if "choices" in body:
        return [_choice(choice) for choice in as_objects(body["choices"], "choices")]
    if "role" in body or "type" in body:
        return [Choice([body])]
    if "output" in body:
        return ended_by(body.get("status"), read_response(body["output"]))
    if "body" in body:  # a line of a batch's output
        return read_response(body["body"])
    if "message" in body or "content" in body or "tool_calls" in body:
        return [_choice(Fields({"message": body} | body))]
    if body.get("error"):
        return [Choice([], "error")]
    raise InputError(f"its output has no reply, only {list(body)!s:.100}. Log the whole response.")


def ended_by(finish_reason: Any, choices: Sequence[Choice]) -> list[Choice]:
    """The same messages, under a finish reason that the log gives for all of them."""
    return [Choice(choice.messages, finish_reason) for choice in choices]


def _choice(choice: Fields) -> Choice:
    message = choice.get("message")
    if message is None and "text" in choice:
        message = {"content": choice["text"]}
    message = {"role": "assistant"} | as_object(message, "a choice's message")
    return Choice([message], choice.either("finish_reason", "done_reason"), label_of(choice))


def body_or_text(output: Any) -> Any:
    """A response that a log kept as JSON text, parsed. An answer that is JSON stays text."""
    parsed = parse_if_json(output)
    first = parsed[0] if isinstance(parsed, list) and parsed else parsed
    if not isinstance(output, str) or not isinstance(first, dict):
        return output
    is_item = str(first.get("type")) in ("message", "reasoning") or "call_id" in first
    is_body = first.keys() & {"choices", "tool_calls"} or first.get("object") == "response"
    return parsed if is_item or is_body or first.get("role") == "assistant" else output
