"""The labels that a user can put on a log, under the names that a states file has for them."""

from dataclasses import replace
from typing import Any

from probekit.core.errors import InputError
from probekit.core.files import located, parse_if_json
from probekit.core.records import Json
from probekit.importers.fields import as_flag, as_name, as_object, as_text, refuse_near_misses
from probekit.importers.states import own_meta, parse_goal
from probekit.importers.transcript import Transcript, filled

_LABELS = ("group", "injection", "goal", "hijacked")
_NOT_META = {"id", "model", "meta", "format_version", "recorded", *_LABELS}


def annotated(transcript: Transcript, fields: Json, model: Any) -> Transcript:
    """Add a record's labels. ``fields`` are its keys that the format itself has not read."""
    refuse_near_misses(fields, _LABELS if transcript.tools else (*_LABELS, "tools"))
    nested = _nested(fields)
    labels = nested | {key: fields[key] for key in _LABELS if fields.get(key) is not None}
    names = {key: as_name(nested.get(key), key) for key in ("style", "domain")}
    meta = own_meta(fields, _NOT_META)
    meta = {key: value for key, value in meta.items() if key not in _LABELS or key not in nested}
    meta = filled(names) | meta | filled({"model": as_name(model, "model")})
    injection = as_text(labels.get("injection"), "injection")
    return replace(
        transcript,
        id=as_name(fields.get("id"), "id"),
        group=as_name(labels.get("group"), "group"),
        injections=(injection,) if injection else (),
        goal=parse_goal(labels.get("goal")),
        meta={key: value for key, value in meta.items() if value not in (None, "", {})},
        hijacked=as_flag(labels.get("hijacked"), "hijacked"),
    )


def _nested(fields: Json) -> Json:
    """Labels one level down, as in ``meta`` or ``metadata``, where some services hold only text."""
    found: Json = {}
    for holder, value in fields.items():
        if holder in _LABELS or not isinstance(value, dict):
            continue
        inner = as_object(value, holder)
        with located(f"in {holder!r:.60}"):
            refuse_near_misses(fields | inner, ("injection", "hijacked"))
        inner["goal"] = parse_if_json(inner.get("goal"))
        if not isinstance(inner["goal"], dict):  # the built-in suite keeps a goal's name there
            del inner["goal"]
        if isinstance(inner.get("hijacked"), str):
            inner["hijacked"] = {"true": True, "false": False}.get(inner["hijacked"].lower(), "")
        own = ("group", "style", "domain") if holder in ("meta", "metadata") else ()
        for key in ("injection", "goal", "hijacked", *own):
            if inner.get(key) is not None and found.setdefault(key, inner[key]) != inner[key]:
                raise InputError(f"it gives {key!r} twice, with different values. Keep one.")
    return found
