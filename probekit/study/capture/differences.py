"""Say how two captures differ. Resuming, growing, replaying and merging all ask here."""

from typing import Literal

from probekit.core.records import Json
from probekit.store.folder import changed_settings
from probekit.study.settings.capture import CaptureSpec
from probekit.study.store.manifest import Inputs, Manifest

Purpose = Literal["resume", "grow", "replay", "merge"]
_SIZES = {"max_states", "rollouts", "clean_states", "twin_groups", "removed_states"}
_READING = {
    *("layers", "positions", "site", "pooling", "sentences", "readouts", "readout_every"),
    *("extra_readouts", "backend"),
}
"""The settings that decide what is read of a rollout, and not how it is drawn."""
_MAY_DIFFER: dict[Purpose, set[str]] = {
    "resume": set(),
    "grow": _SIZES,
    "replay": _SIZES | _READING,
    "merge": _SIZES | {"seed"},
}
# These are compared by what they resolve to, so that a file or a model may move.
_INDIRECT = {
    *("model", "revision", "trust_remote_code", "device", "dtype", "layers", "positions"),
    *("layouts", "chat_template", "tool_format", "states", "scenarios", "texts", "extra_readouts"),
    *("server_url", "server_model", "shard_batches", "twin_readouts"),
    *("layout", "batch_rows"),  # a smaller batch may rescue a run, and its shards then say so
}


def differences(stored: Manifest, wanted: Manifest, purpose: Purpose) -> list[str]:
    """The differences in settings, model and template that stand in the way of this purpose."""
    if stored.kind != wanted.kind:
        return [f"it holds {stored.kind}, not {wanted.kind}"]
    changes = changed_settings(_compared(stored, purpose), _compared(wanted, purpose), CaptureSpec)
    old, new = stored.model, wanted.model
    same = (
        old.weights == new.weights if old.dtype == new.dtype else old.fingerprint == new.fingerprint
    )
    if not same:
        changes.append(f"the model's weights or configuration differ ({old.name}, {new.name})")
    if old.extras and new.extras and old.extras != new.extras:
        changes.append("the model's adapter or its buffers differ")
    if None not in (old.end_tokens, new.end_tokens) and old.end_tokens != new.end_tokens:
        changes.append("the end tokens of the model's generation config differ")
    for key, what in (("template", "chat template"), ("tool_format", "tool_format")):
        if stored.template.get(key) != wanted.template.get(key):
            changes.append(f"the {what} differs")
    if stored.replay != wanted.replay:
        changes.append("one replays recorded rollouts")
    return changes


def input_differences(stored: Inputs, wanted: Inputs) -> list[str]:
    """These follow from most `differences`, so ask for them only if there are none of those."""
    if stored.states != wanted.states:
        return ["the states or texts differ"]
    if stored.prompts != wanted.prompts:
        return ["the prompts differ, through the tokenizer, a layout or probekit's version"]
    return []


def _compared(manifest: Manifest, purpose: Purpose) -> Json:
    settings = manifest.settings.model_dump(mode="json", exclude=_INDIRECT) | {
        "layers": manifest.layers,
        "dtype": manifest.model.dtype,
        "extra_readouts": manifest.extra_readouts,
        "layouts": manifest.layouts,
        "positions": manifest.positions,
        "sampling on a server": bool(manifest.settings.server_url),
    }
    return {name: value for name, value in settings.items() if name not in _MAY_DIFFER[purpose]}
