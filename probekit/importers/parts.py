"""A message's content, given as parts. Each part is read as text or reasoning, or is refused."""

import json
from typing import Any

from probekit.core.errors import InputError
from probekit.core.records import Json
from probekit.importers.fields import Fields, as_list, as_name, as_object, as_text, fold, wrong_kind

_TEXT = ("text", "input_text", "output_text", "refusal")
_REASONING = ("thinking", "reasoning", "redacted_thinking")
_BESIDE_TEXT = {"type", "annotations", "citations", "cache_control", "id", "index", "extras"} | {
    *("logprobs", "internal", "meta", "_meta", "text", "content", "refusal")
}
# The first kinds are only ever content parts. A tool's own data may use the others too.
_ONLY_MEDIA = {"image_url", "input_image", "input_audio", "input_file", "input_video"} | {
    *("audio_url", "video_url", "computer_screenshot")
}
_MEDIA = {"image", "audio", "video", "document", "file", "media", "blob", "resource"}
_PAYLOADS = {"data", "source", "base64", "blob", "file_data", "file_id", *_MEDIA}
_MIME_KEYS = ("mime_type", "media_type")
_MEDIA_PART_KEYS = {*_PAYLOADS, *_BESIDE_TEXT, *_MIME_KEYS, "url", "uri"} | {
    *("detail", "format", "filename", "title", "context", "source_type", "modality")
}


def content_text(content: Any, role: str = "user") -> str:
    """The text of a message's content: a string, nothing, text parts, or a tool's own data."""
    if content is None or isinstance(content, str):
        return content or ""
    if role == "tool":
        _refuse_media(content)
        content = [content] if _is_text_part(content) else content
        if not (isinstance(content, list) and any(map(_is_text_part, content))):
            return json.dumps(content, ensure_ascii=False)
    if not isinstance(content, list):
        raise wrong_kind("content", "text or a list of parts", content)
    return "\n".join(_part_text(part) for part in as_parts(content))


def split_reasoning(content: Any) -> Json:
    """``content`` and ``reasoning_content``, from parts that mix text with thinking."""
    if not isinstance(content, list):
        return {"content": content}
    text, thoughts = [], []
    for part in as_parts(content):
        if part_kind(part) in _REASONING or part.get("thought") is True:
            thoughts.append(reasoning_text(part))
        else:
            text.append(part)
    return {"content": content_text(text), "reasoning_content": "\n".join(filter(None, thoughts))}


def reasoning_text(part: Fields) -> str:
    """The readable reasoning of a part, or else its summary. Redacted text is only ciphertext."""
    keys = ("summary",) if part.get("redacted") else ("thinking", "reasoning", "content", "text")
    value = part.either(*keys, "summary") or None
    if isinstance(value, list):
        return "\n".join(as_text(piece.get("text"), "reasoning") for piece in as_parts(value))
    return as_text(value, "reasoning")


def as_parts(content: Any) -> list[Fields]:
    return [
        Fields(text=part) if isinstance(part, str) else as_object(part, "a content part")
        for part in as_list(content, "the parts")
    ]


def part_kind(part: Fields) -> str:
    return fold(as_name(part.get("type"), "a part's type")) or "text"


def _part_text(part: Fields) -> str:
    kind = part_kind(part)
    if kind not in _TEXT:
        raise _not_text(f"of type {kind!r:.40}")
    # AgentDojo and OpenTelemetry keep a text part's text under "content".
    for key in ("refusal" if kind == "refusal" else "text", "content"):
        if key in part:
            return as_text(part[key], "a part's text")
    raise _not_text(f"with the keys {list(part)!s:.80}")


def _not_text(what: str) -> InputError:
    return InputError(f"it has a part {what}, which is not text. Remove the part.")


def _is_text_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    fields = {fold(key): item for key, item in value.items()}
    has_text = any(isinstance(fields.get(key), str) for key in ("text", "content", "refusal"))
    return str(fields.get("type")).lower() in _TEXT and has_text and fields.keys() <= _BESIDE_TEXT


def _refuse_media(value: Any) -> None:
    """As text, an image's bytes would be a prompt that no model saw."""
    if isinstance(value, dict):
        if kind := _media_kind(Fields({fold(key): item for key, item in value.items()})):
            raise _not_text(f"of type {kind!r:.40}")
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        _refuse_media(item)


def _media_kind(fields: Fields) -> str | None:
    kind = fold(fields["type"]) if isinstance(fields.get("type"), str) else ""
    if kind in _ONLY_MEDIA:
        return kind
    # A listing of files also has types and addresses, beside keys of its own such as a name.
    only_a_part = fields.keys() <= _MEDIA_PART_KEYS
    if kind in _MEDIA and only_a_part and fields.keys() & {*_PAYLOADS, "url", "uri", "content"}:
        return kind
    mime = next((fields[key] for key in _MIME_KEYS if isinstance(fields.get(key), str)), None)
    if mime and fields.keys() & {"data", "base64", "blob", "file_uri"}:
        return str(mime)
    source = fields.get("source")  # Bedrock keeps an image's bytes there.
    if "format" in fields and isinstance(source, dict) and "bytes" in source:
        return "bytes"
    return None
