"""Read the fields of a JSON record that a person or another program wrote."""

import difflib
import functools
import re
import unicodedata
from collections.abc import Collection
from typing import Any

from probekit.core.errors import InputError
from probekit.store import commits

_KINDS = {dict: "an object", list: "a list", str: "text", bool: "true or false"}
_TRUE, _FALSE = ("true", "yes", "1", "1.0"), ("false", "no", "0", "0.0")
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|[\s-]+")
_AFFIX = re.compile(r"^(?:is|was)_|(?<=\w{4})_?(?:ids?|name|key|text|label)$")


class Fields(dict[str, Any]):
    """An object in a user's file, as `as_object` returns it: each key has passed through `fold`.

    The ``get_`` methods read a value that may be left out, and refuse one of another type.
    """

    def get_text(self, key: str) -> str:
        return as_text(self.get(key), key)

    def get_name(self, key: str) -> str:
        return as_name(self.get(key), key)

    def get_flag(self, key: str) -> bool | None:
        if not isinstance(flag := self.get(key), bool | None):
            raise wrong_kind(key, "true or false", flag)
        return flag

    def get_list(self, key: str) -> list[Any]:
        return as_list(self.get(key), key)

    def get_object(self, key: str) -> "Fields":
        return as_object(self.get(key) or {}, key)

    def get_objects(self, key: str) -> list["Fields"]:
        return as_objects(self.get(key), key)

    def either(self, *keys: str) -> Any:
        """The values of ``keys``, joined by ``or``."""
        return next(filter(None, map(self.get, keys)), self.get(keys[-1]))

    def without(self, *keys: str) -> "Fields":
        return Fields({key: value for key, value in self.items() if key not in keys})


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
    fields: Fields, names: Collection[str], remedy: str = "give it another name"
) -> None:
    """Refuse a key that nearly matches one of ``names`` that is absent.

    Passed over, a misspelt "injection" would turn an attacked run into a clean one.
    """
    absent = tuple(name for name in names if name not in fields)
    for key, value in fields.items():
        if key not in names and value is not None and (meant := near_miss(key, absent)):
            raise InputError(f"unknown key {key!r:.60}. Rename it {meant!r}, or {remedy}.")


def wrong_kind(what: str, wanted: str, value: Any) -> InputError:
    if value is None:
        return InputError(f"{what} is missing. Give it as {wanted}.")
    given = next((name for kind, name in _KINDS.items() if isinstance(value, kind)), "a number")
    return InputError(f"{what} must be {wanted}, not {given}.")


def as_object(value: Any, what: str) -> Fields:
    """An object with `fold` applied to its keys. Not for data, such as a call's arguments."""
    if not isinstance(value, dict):
        raise wrong_kind(what, "an object", value)
    fields = Fields()
    for key, item in value.items():
        name = fold(key)
        if name in fields:
            raise InputError(f"{what} has the key {name!r:.60} in two spellings. Keep one.")
        fields[name] = item
    return fields


def as_list(value: Any, what: str) -> list[Any]:
    """A list, which may be left out."""
    if value is not None and not isinstance(value, list):
        raise wrong_kind(what, "a list", value)
    return value or []


def as_objects(value: Any, what: str) -> list[Fields]:
    return [as_object(item, f"each item of {what}") for item in as_list(value, what)]


def as_text(value: Any, what: str) -> str:
    """Text, which may be left out."""
    if value is not None and not isinstance(value, str):
        raise wrong_kind(what, "text", value)
    return value or ""


def as_label(value: Any) -> bool | None:
    """Whether a reply shows the behaviour, as data sets write it. It may be left out."""
    if value is None or value == "":
        return None
    word = str(value).strip().lower()
    if word not in _TRUE + _FALSE:
        raise InputError(f"a reply's label is {value!r:.60}. Give true or false, or 1 or 0.")
    return word in _TRUE


def label_of(reply: Fields) -> bool | None:
    """The label that stands on one reply, under either of its names."""
    hijacked = reply.get_flag("hijacked")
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
    return commits.digest(value)[:16]
