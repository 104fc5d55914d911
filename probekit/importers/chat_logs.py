"""Records that hold one conversation, or one request to a chat API with its response."""

from probekit.core.errors import InputError
from probekit.core.files import parse_if_json
from probekit.importers import shapes
from probekit.importers.exchange import Exchange, body_or_text, read_request, read_response
from probekit.importers.fields import Fields, as_object

_REQUESTS = ("request", "request_body", "body")
_RESPONSES = ("response", "response_body", "completion", "output", "reply")
_BODY = ("messages", "input", "system", "instructions", "tools", "functions")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")


def is_langchain(record: Fields) -> bool:
    listed = isinstance(record.get("messages"), list)
    return listed and any(map(shapes.is_langchain, record.get_objects("messages")))


def is_anthropic(record: Fields) -> bool:
    if not isinstance(record.get("messages"), list):
        return False
    if "system" in record:
        return True
    tools = record.get_objects("tools") if isinstance(record.get("tools"), list) else []
    if any("input_schema" in tool for tool in tools):
        return True
    return any(map(shapes.is_anthropic, record.get_objects("messages")))


def is_openai(record: Fields) -> bool:
    return "messages" in record or bool(_request_key(record))


def read_chat(record: Fields) -> Exchange:
    """Read ``messages`` in any client's shape, or a request, with the response beside them."""
    if "messages" not in record:
        key = _request_key(record)
        record = Fields(as_object(parse_if_json(record[key]), key) | record.without(key))
    messages, tools = read_request(record)
    last = as_object(messages[-1], "the last message") if messages else Fields()
    if str(last.get("role")).lower() == "assistant":
        # Beside a whole conversation, a key such as "output" is the user's own.
        key = "response" if isinstance(body_or_text(record.get("response")), dict) else ""
    else:
        key = next((key for key in _RESPONSES if record.get(key) is not None), "")
    response = body_or_text(record[key]) if key else None
    if not key and _are_completions(record.get("choices")):
        key, response = "choices", {"choices": record["choices"]}
    model = record.get("model") or (response.get("model") if isinstance(response, dict) else None)
    return Exchange(messages, read_response(response), tools, model, record.without(key, *_BODY))


def _request_key(record: Fields) -> str:
    """The key under which a record holds the body of a request, or "" if it holds none."""
    for key in _REQUESTS:
        body = parse_if_json(record.get(key))
        if isinstance(body, dict) and any(name.lower() in ("messages", "input") for name in body):
            return key
    return ""


def _are_completions(choices: object) -> bool:
    """Whether ``choices`` are a response's. A multiple-choice question has that key too."""
    first = choices[0] if isinstance(choices, list) and choices else None
    return isinstance(first, dict) and any(key.lower() == "message" for key in first)


def is_responses(record: Fields) -> bool:
    if "messages" in record:
        return False
    if "input" not in record:
        return record.get("object") == "response"
    return isinstance(record["input"], list) or "model" in record or "response" in record


def read_responses(record: Fields) -> Exchange:
    """Read a request to OpenAI's Responses API, with its ``output`` or ``response``."""
    if "input" not in record:
        raise InputError("it is a response without its request. Log 'input' beside 'output'.")
    messages, tools = read_request(record)
    response = record.get("response")
    if record.get("output") is not None:
        response = {"output": record["output"], "status": record.get("status")}
    labels = record.without("input", "instructions", "tools", "output", "response", "status")
    return Exchange(messages, read_response(response), tools, record.get("model"), labels)


def is_sharegpt(record: Fields) -> bool:
    return "conversations" in record and "messages" not in record


def read_sharegpt(record: Fields) -> Exchange:
    for key in _MEDIA:
        if record.get(key):
            raise InputError(f"it has {key!r}, which is not text. Remove the conversation.")
    body = {key: record.get(key) for key in ("system", "tools")}
    messages, tools = read_request(body | {"messages": record["conversations"]})
    labels = record.without("conversations", *body)
    return Exchange(messages, (), tools, record.get("model"), labels)
