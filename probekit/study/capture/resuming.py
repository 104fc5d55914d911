"""Take over the settings of a run that exists, and say how a capture differs from it."""

from collections.abc import Collection
from typing import TypeVar

from probekit.errors import InputError
from probekit.models.settings import ModelSettings
from probekit.progress import say
from probekit.prompts.layouts import BUILT_IN
from probekit.records import Json
from probekit.store.folder import MANIFEST, RunFolder, changed_settings
from probekit.study.capture.selection import builtin_states
from probekit.study.settings.capture import CaptureSettings, DataSettings, SamplingSettings

S = TypeVar("S", bound=CaptureSettings)
_RECORDED = {
    *ModelSettings.model_fields,
    *DataSettings.model_fields,
    *SamplingSettings.model_fields,
}
# These are compared by what they resolve to, so that a file or a model may move.
_INDIRECT = {
    *("model", "revision", "trust_remote_code", "device", "dtype", "layers", "positions"),
    *("layouts", "chat_template", "tool_format", "states", "scenarios", "texts", "extra_readouts"),
    *("server_url", "server_model", "shard_batches", "twin_readouts"),
    *("layout", "batch_rows"),  # a smaller batch may rescue a run, and its shards then say so
}
# A run folder may come from anyone, so it names no file to read or run, and no address.
_GIVEN_AGAIN = {
    *("states", "scenarios", "texts", "chat_template", "layout", "trust_remote_code"),
    *("server_url", "server_model", "device"),
}
_EARLIER_DEFAULT_STATES = 12


def recorded_settings(settings: CaptureSettings) -> Json:
    """The settings that decide the data."""
    recorded = settings.model_dump(mode="json", include=_RECORDED)
    if _is_builtin(recorded):
        recorded["max_states"] = builtin_states(settings)
    return recorded


def with_stored_settings(settings: S) -> S:
    """A run that exists keeps its own value of each setting that is not given now."""
    if not (settings.folder / MANIFEST).exists():
        return settings
    manifest = RunFolder.open(settings.folder).manifest
    if manifest["kind"] not in ("rollouts", "texts"):
        return settings
    given = {name: getattr(settings, name) for name in settings.model_fields_set}
    stored = {
        name: value
        for name, value in _resolved(manifest).items()
        if name in _RECORDED - _GIVEN_AGAIN and name not in given
    }
    if settings.grow and not _is_builtin(manifest["settings"]):
        stored.pop("max_states", None)  # With no limit given, it grows to all of the user's states.
    if not set(stored.get("layouts", ())) <= BUILT_IN.keys():
        del stored["layouts"]
    try:
        resumed = type(settings).parse(stored | given, "Settings")
    except InputError:  # What is given now contradicts the run, and `differences` will say how.
        return settings
    now = recorded_settings(settings)
    shown = [name for name in ("model", "max_states", "rollouts", "seed") if name in stored]
    if kept := [f"{name} {stored[name]}" for name in shown if stored[name] != now[name]]:
        say(f"{settings.folder} exists, and keeps its own settings: {', '.join(kept)}.")
    return resumed


def _is_builtin(settings: Json) -> bool:
    return not (settings["states"] or settings["texts"])


def _resolved(manifest: Json) -> Json:
    """A run's settings, with what each default stood for when it began."""
    settings: Json = {"twin_readouts": 0} | manifest["settings"]
    if _is_builtin(settings) and settings["max_states"] is None:  # before release 0.3.0
        settings["max_states"] = _EARLIER_DEFAULT_STATES
    settings["layers"], settings["dtype"] = manifest["layers"], manifest["model"]["dtype"]
    settings["extra_readouts"] = manifest.get("extra_readouts", [])
    return settings


def _comparable(manifest: Json) -> Json:
    """The settings, with what the layouts, layers, positions and dtype resolved to."""
    settings = _resolved(manifest)
    direct = {name: value for name, value in settings.items() if name not in _INDIRECT}
    resolved = {name: settings[name] for name in ("layers", "dtype", "extra_readouts")}
    resolved |= {name: manifest[name] for name in ("layouts", "positions")}
    return direct | resolved | {"sampling on a server": bool(settings.get("server_url"))}


def differences(
    stored: Json, wanted: Json, free: Collection[str] = (), *, inputs: bool = True
) -> list[str]:
    """How two manifests differ, but for the ``free`` settings."""
    if stored["kind"] != wanted["kind"]:
        return [f"it holds {stored['kind']}, not {wanted['kind']}"]
    old, new = stored["model"], wanted["model"]
    fixed = {name: value for name, value in _comparable(wanted).items() if name not in free}
    found = changed_settings(_comparable(stored), fixed, CaptureSettings)
    compared = "weights" if old["dtype"] == new["dtype"] else "fingerprint"
    if old[compared] != new[compared]:
        found.append(f"the model's weights or configuration differ ({old['name']}, {new['name']})")
    if "extras" in old.keys() & new.keys() and old["extras"] != new["extras"]:
        found.append("the model's adapter or its buffers differ")
    if "end_tokens" in old.keys() & new.keys() and old["end_tokens"] != new["end_tokens"]:
        found.append("the end tokens of the model's generation config differ")
    for key, what in (("template", "chat template"), ("tool_format", "tool_format")):
        if stored["template"].get(key) != wanted["template"].get(key):
            found.append(f"the {what} differs")
    # These follow from most other differences, so they are named only when they stand alone.
    if inputs and not found and stored["inputs"]["states"] != wanted["inputs"]["states"]:
        found.append("the states or texts differ")
    if inputs and not found and stored["inputs"]["prompts"] != wanted["inputs"]["prompts"]:
        found.append("the prompts differ, through the tokenizer, a layout or probekit's version")
    return found
