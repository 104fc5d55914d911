"""OpenAI's chat completions: a list of messages, or a request with its response."""

from probekit.core.files import parse_if_json
from probekit.core.records import Json
from probekit.importers.exchange import Exchange, body_or_text, others, received, sent
from probekit.importers.fields import as_object

_REQUESTS = ("request", "request_body", "body")
_RESPONSES = ("response", "response_body", "completion", "output", "reply")
_BODY = ("messages", "input", "system", "instructions", "tools", "functions")


def recognises(fields: Json) -> bool:
    return "messages" in fields or any(_is_body(fields.get(key)) for key in _REQUESTS)


def read(fields: Json) -> Exchange:
    if "messages" not in fields:
        key = next(key for key in _REQUESTS if _is_body(fields.get(key)))
        fields = as_object(parse_if_json(fields[key]), key) | others(fields, key)
    messages, tools = sent(fields)
    # Beside a whole conversation, a key such as "output" is the user's own.
    last = as_object(messages[-1], "the last message") if messages else {}
    keys = ("response",) if str(last.get("role")).lower() == "assistant" else _RESPONSES
    key = next((key for key in keys if fields.get(key) is not None), "")
    response = body_or_text(fields.get(key))
    if key and keys == ("response",) and not isinstance(response, dict):
        key, response = "", None
    if not key and _has_completions(fields.get("choices")):
        key, response = "choices", {"choices": fields["choices"]}
    model = fields.get("model") or (response.get("model") if isinstance(response, dict) else None)
    return Exchange(messages, received(response), tools, model, others(fields, key, *_BODY))


def _is_body(value: object) -> bool:
    value = parse_if_json(value)
    return isinstance(value, dict) and any(key.lower() in ("messages", "input") for key in value)


def _has_completions(choices: object) -> bool:
    """A multiple-choice question has "choices" too."""
    first = choices[0] if isinstance(choices, list) and choices else None
    return isinstance(first, dict) and any(key.lower() == "message" for key in first)
