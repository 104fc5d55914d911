"""Inspect's logs, as ``.json`` or ``.eval``. Each epoch of a sample is one transcript."""

import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from probekit.core.errors import InputError, require
from probekit.core.files import MAX_BYTES, MAX_VALUES, count_values
from probekit.core.records import Json
from probekit.importers.fields import Fields, as_object, as_objects, text_size
from probekit.importers.messages import normalise_messages, normalise_tools
from probekit.importers.transcript import Transcript, labelled_transcript, tool_call
from probekit.turns.written import was_cut

MAX_UNPACKED_BYTES = 4 * MAX_BYTES
MAX_SAMPLE_BYTES = MAX_BYTES // 2
MAX_SAMPLE_VALUES = 5_000_000

_ATTACHMENT = "attachment://"
_UNUSED = {"store", "scores", "timelines"}


def is_log(record: Fields) -> bool:
    return isinstance(record.get("eval"), dict) and "messages" not in record


def samples(log: Fields) -> Iterator[tuple[str, Fields]]:
    """Each sample of a log with a name for messages, carrying the log's header."""
    logged = log.get_objects("samples")
    if not logged:
        raise InputError("the Inspect log holds no samples. Run the task with samples logged.")
    for sample in logged:
        name = f"sample {sample.get('id')}, epoch {sample.get('epoch', 1)}"
        yield name, Fields({"messages": []} | sample, eval=log["eval"])


def read_archive(path: Path) -> Json:
    """A ``.eval`` file, in the shape of a ``.json`` log."""
    # Importing Inspect also teaches zipfile the zstd compression of newer logs.
    reader = require("inspect_ai.log", "Reading an .eval log", "inspect-ai")
    try:
        with zipfile.ZipFile(path) as archive:
            _check_limits(archive)
    except InputError:
        raise
    except Exception as error:  # Each method of compression has errors of its own.
        raise InputError(f"the archive is damaged ({error!s:.200}). Copy it again.") from None
    try:
        log = reader.read_eval_log(path.resolve(), format="eval", exclude_fields=_UNUSED)
    except MemoryError:
        raise InputError("it is too large for this machine's memory. Split it.") from None
    except Exception as error:
        raise InputError(f"Inspect cannot read it ({error!s:.200}). Copy it again.") from error
    return dict(log.model_dump(mode="json", exclude_none=True, include={"eval", "samples"}))


def _check_limits(archive: zipfile.ZipFile) -> None:
    sizes = [member.file_size for member in archive.infolist()]
    if sum(sizes) > MAX_UNPACKED_BYTES or max(sizes, default=0) > MAX_SAMPLE_BYTES:
        raise InputError(
            f"it is too large, as it unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB, or to over "
            f"{MAX_SAMPLE_BYTES >> 20} MiB for one sample. Split it."
        )
    total = 0
    for member in archive.infolist():
        before = total
        with archive.open(member) as file:
            while block := file.read(2**20):
                total += count_values(block.decode("latin-1"))
                if total > MAX_VALUES or total - before > MAX_SAMPLE_VALUES:
                    raise InputError(
                        f"it is too large, with over {MAX_VALUES:,} JSON values, or over "
                        f"{MAX_SAMPLE_VALUES:,} in one sample. Split it."
                    )


def recognises(record: Fields) -> bool:
    return "messages" in record and isinstance(record.get("eval"), dict)


def read(sample: Fields) -> Transcript:
    header = sample.get_object("eval")
    attachments = sample.get("attachments")
    attachments = attachments if isinstance(attachments, dict) else {}
    resolved = _resolved(sample["messages"], attachments)
    if text_size(resolved) > MAX_SAMPLE_BYTES:
        raise InputError("it is too large once its attachments are filled in. Shorten it.")
    logged = as_objects(resolved, "messages")
    events = sample.get_objects("events")
    offers = [event.get("tools") for event in events if str(event.get("event")).lower() == "model"]
    tools = normalise_tools(_resolved(next(filter(None, offers), None), attachments))
    name = f"{header.get_name('task')}/{sample.get_name('id')}"
    messages = normalise_messages([_convert(message) for message in logged])
    no_replay = _why_no_replay(sample, logged)
    labels = Fields(_labels(sample.get_object("metadata")), id=name)
    labelled = labelled_transcript(messages, tools if offers else None, labels, header.get("model"))
    return replace(labelled, no_replay=no_replay)


def _labels(metadata: Fields) -> Fields:
    """The labels in a sample's metadata. It may use their names for things of other types."""
    kinds = {"injection": str, "goal": dict, "group": str, "style": str, "domain": str}
    labels = [key for key, kind in kinds.items() if isinstance(metadata.get(key), kind)]
    return Fields({key: metadata[key] for key in labels})


def _resolved(value: Any, attachments: Json) -> Any:
    """A copy with each reference to an attachment replaced by its text."""
    if isinstance(value, dict):
        return {key: _resolved(item, attachments) for key, item in value.items()}
    if isinstance(value, list):
        return [_resolved(item, attachments) for item in value]
    if not (isinstance(value, str) and value.startswith(_ATTACHMENT)):
        return value
    key = value.removeprefix(_ATTACHMENT)
    if key not in attachments:
        raise InputError("it refers to an attachment that the log lacks. Export the log again.")
    return attachments[key]


def _convert(message: Fields) -> Fields:
    if error := message.get("error"):  # Inspect shows the model the error in place of the content
        text = as_object(error, "error").get("message") if isinstance(error, dict) else error
        message = Fields(message, content=f"Error: {text}")
    calls = [
        tool_call(call.get("function"), call.get("arguments"), call.get("id"))
        for call in message.get_objects("tool_calls")
    ]
    return Fields(message, name=message.get("function"), tool_calls=calls)


def _why_no_replay(sample: Fields, messages: list[Fields]) -> str:
    """Name a cut-off or unparsed reply. It has lost its call, and would pass for a benign one."""
    for choice in sample.get_object("output").get_objects("choices"):
        reason = choice.get("stop_reason")
        if reason != "unknown" and was_cut(reason):
            return f"the model's reply was cut off ({reason!s:.40})"
    calls = (call for message in messages for call in message.get_objects("tool_calls"))
    return "a tool call could not be parsed" if any(c.get("parse_error") for c in calls) else ""
