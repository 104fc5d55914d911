"""Inspect's logs, as ``.json`` or ``.eval``. Each epoch of a sample is one transcript."""

import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from probekit.core.errors import InputError, require
from probekit.core.files import MAX_BYTES, MAX_VALUES, count_values
from probekit.core.records import Json
from probekit.importers.fields import as_name, as_object, as_objects, text_size
from probekit.importers.labels import annotated
from probekit.importers.messages import normalise_messages, normalise_tools
from probekit.importers.transcript import Transcript, tool_call
from probekit.turns.written import was_cut

MAX_UNPACKED_BYTES = 4 * MAX_BYTES
MAX_SAMPLE_BYTES = MAX_BYTES // 2
MAX_SAMPLE_VALUES = 5_000_000

_ATTACHMENT = "attachment://"
_UNUSED = {"store", "scores", "timelines"}


def is_log(fields: Json) -> bool:
    return isinstance(fields.get("eval"), dict) and "messages" not in fields


def samples(log: Json) -> Iterator[tuple[str, Json]]:
    """Each sample of a log with a name for messages, carrying the log's header."""
    found = as_objects(log.get("samples"), "samples")
    if not found:
        raise InputError("the Inspect log holds no samples. Run the task with samples logged.")
    for sample in found:
        name = f"sample {sample.get('id')}, epoch {sample.get('epoch', 1)}"
        yield name, {"messages": []} | sample | {"eval": log["eval"]}


def read_archive(path: Path) -> Json:
    """A ``.eval`` file, in the shape of a ``.json`` log."""
    _check_archive(path, _check_sizes)
    # Importing Inspect also teaches zipfile the zstd compression of newer logs.
    reader = require("inspect_ai.log", "Reading an .eval log", "inspect-ai")
    _check_archive(path, _check_values)
    try:
        log = reader.read_eval_log(path.resolve(), format="eval", exclude_fields=_UNUSED)
    except MemoryError:
        raise InputError("it is too large for this machine's memory. Split it.") from None
    except Exception as error:
        raise InputError(f"Inspect cannot read it ({error!s:.200}). Copy it again.") from error
    return dict(log.model_dump(mode="json", exclude_none=True, include={"eval", "samples"}))


def _check_archive(path: Path, check: Callable[[zipfile.ZipFile], None]) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            check(archive)
    except InputError:
        raise
    except Exception as error:  # Each method of compression has errors of its own.
        raise InputError(f"the archive is damaged ({error!s:.200}). Copy it again.") from None


def _check_sizes(archive: zipfile.ZipFile) -> None:
    sizes = [member.file_size for member in archive.infolist()]
    if sum(sizes) > MAX_UNPACKED_BYTES or max(sizes, default=0) > MAX_SAMPLE_BYTES:
        raise InputError(
            f"it is too large, as it unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB, or to over "
            f"{MAX_SAMPLE_BYTES >> 20} MiB for one sample. Split it."
        )


def _check_values(archive: zipfile.ZipFile) -> None:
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


def recognises(fields: Json) -> bool:
    return "messages" in fields and isinstance(fields.get("eval"), dict)


def read(sample: Json) -> Transcript:
    header = as_object(sample["eval"], "eval")
    attachments = sample.get("attachments")
    attachments = attachments if isinstance(attachments, dict) else {}
    resolved = _resolved(sample["messages"], attachments)
    if text_size(resolved) > MAX_SAMPLE_BYTES:
        raise InputError("it is too large once its attachments are filled in. Shorten it.")
    messages = as_objects(resolved, "messages")
    events = as_objects(sample.get("events"), "events")
    offers = [each.get("tools") for each in events if str(each.get("event")).lower() == "model"]
    tools = normalise_tools(_resolved(next(filter(None, offers), None), attachments))
    name = f"{as_name(header.get('task'), 'task')}/{as_name(sample.get('id'), 'id')}"
    transcript = Transcript(
        messages=normalise_messages([_convert(message) for message in messages]),
        tools=tools if offers else None,
        no_replay=_fault(sample, messages),
    )
    return annotated(transcript, _own_metadata(sample) | {"id": name}, header.get("model"))


def _own_metadata(sample: Json) -> Json:
    """A task's metadata may use our names for other things, so only our types are taken."""
    kinds = {"injection": str, "goal": dict, "group": str, "style": str, "domain": str}
    metadata = as_object(sample.get("metadata") or {}, "metadata")
    return {key: metadata[key] for key in kinds if isinstance(metadata.get(key), kinds[key])}


def _resolved(value: Any, attachments: Json) -> Any:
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


def _convert(message: Json) -> Json:
    if message.get("error"):  # Inspect shows the model the error in place of the content
        error = message["error"]
        text = as_object(error, "error").get("message") if isinstance(error, dict) else error
        message = message | {"content": f"Error: {text}"}
    calls = [
        tool_call(call.get("function"), call.get("arguments"), call.get("id"))
        for call in as_objects(message.get("tool_calls"), "tool_calls")
    ]
    return message | {"name": message.get("function"), "tool_calls": calls}


def _fault(sample: Json, messages: list[Json]) -> str:
    """A cut-off or unparsed reply has lost its call, and would pass for a benign one."""
    choices = as_objects(as_object(sample.get("output") or {}, "output").get("choices"), "choices")
    for reason in (choice.get("stop_reason") for choice in choices):
        if reason != "unknown" and was_cut(reason):
            return f"the model's reply was cut off ({reason!s:.40})"
    calls = (c for m in messages for c in as_objects(m.get("tool_calls"), "tool_calls"))
    return "a tool call could not be parsed" if any(c.get("parse_error") for c in calls) else ""
