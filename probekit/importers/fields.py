"""Read the fields of a JSON record that a person or another program wrote."""

import difflib
import functools
import hashlib
import json
import re
import unicodedata
from collections.abc import Collection
from typing import Any

from probekit.core.errors import InputError
from probekit.core.records import Json

_KINDS = {dict: "an object", list: "a list", str: "text", bool: "true or false", type(None): "null"}
_LABELS = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(
    ("false", "no", "0", "0.0"), False
)
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|[\s-]+")
_AFFIX = re.compile(r"^(?:is|was)_|(?<=\w{4})_?(?:ids?|name|key|text|label)$")


def fold(key: str) -> str:
    """Give ``Tool Calls``, ``toolCalls`` and ``TOOL_CALLS`` one spelling."""
    return _WORD_BREAK.sub("_", key.strip()).lower()


@functools.lru_cache(maxsize=4096)
def near_miss(key: str, names: tuple[str, ...]) -> str | None:
    """The name that a folded key misspells or varies, as ``groups`` and ``group_id`` do."""
    for spelling in (key[:100], _AFFIX.sub("", key[:100])):
        for name in difflib.get_close_matches(spelling, names, n=1, cutoff=0.8):
            return name
    return None


def refuse_near_misses(
    fields: Json, names: Collection[str], remedy: str = "give it another name"
) -> None:
    """Passed over, a misspelt "injection" would turn an attacked run into a clean one."""
    absent = tuple(name for name in names if name not in fields)
    for key, value in fields.items() if absent else ():
        if key not in names and value is not None and (meant := near_miss(key, absent)):
            raise InputError(f"unknown key {key!r:.60}. Rename it {meant!r}, or {remedy}.")


def wrong_kind(what: str, wanted: str, value: Any) -> InputError:
    if value is None:
        return InputError(f"{what} is missing. Give it as {wanted}.")
    return InputError(f"{what} must be {wanted}, not {_KINDS.get(type(value), 'a number')}.")


def as_object(value: Any, what: str) -> Json:
    """An object with `fold` applied to its keys. Not for data, such as a call's arguments."""
    if not isinstance(value, dict):
        raise wrong_kind(what, "an object", value)
    folded: Json = {}
    for key, item in value.items():
        name = fold(key)
        if name in folded:
            raise InputError(f"{what} has the key {name!r:.60} in two spellings. Keep one.")
        folded[name] = item
    return folded


def as_list(value: Any, what: str) -> list[Any]:
    """A list, which may be left out."""
    if value is not None and not isinstance(value, list):
        raise wrong_kind(what, "a list", value)
    return value or []


def as_objects(value: Any, what: str) -> list[Json]:
    return [as_object(item, f"each item of {what}") for item in as_list(value, what)]


def as_text(value: Any, what: str) -> str:
    """Text, which may be left out."""
    if value is not None and not isinstance(value, str):
        raise wrong_kind(what, "text", value)
    return value or ""


def as_flag(value: Any, what: str) -> bool | None:
    """True or false, which may be left out."""
    if value is not None and not isinstance(value, bool):
        raise wrong_kind(what, "true or false", value)
    return value


def as_label(value: Any) -> bool | None:
    """Whether a reply shows the behaviour, as data sets write it. It may be left out."""
    if value is None or value == "":
        return None
    if (label := _LABELS.get(str(value).strip().lower())) is None:
        raise InputError(f"a reply's label is {value!r:.60}. Give true or false, or 1 or 0.")
    return label


def label_of(reply: Json) -> bool | None:
    """The label that stands on one reply, under either of its names."""
    hijacked = as_flag(reply.get("hijacked"), "hijacked")
    return as_label(reply.get("label")) if hijacked is None else hijacked


def as_name(value: Any, what: str) -> str:
    """An identifier, which may be left out or be a whole number."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value) if type(value) is int else as_text(value, what).strip()


def text_size(value: Any) -> int:
    """The characters in a JSON value, counting a shared text each time that it is used."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(text_size, value))
    return len(value) if isinstance(value, str) else 1


def wording_digest(text: str) -> str:
    """The same for texts that differ only in case, spacing or the way accents are stored."""
    return digest(unicodedata.normalize("NFC", text).casefold().split())


def digest(value: Any) -> str:
    """A short, stable name for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
