"""Import transcripts, telling each one's format from its content."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

from probekit.core.errors import InputError
from probekit.core.files import located, parse_records, read_text
from probekit.core.records import MessageCall, Tool
from probekit.importers import (
    agentdojo_logs,
    chat_logs,
    injecagent,
    inspect_logs,
    plain_rows,
    traces,
)
from probekit.importers.conversations import choices_of, transcript_of
from probekit.importers.cutting import Cut, Mode, cut_states, merge_states
from probekit.importers.exchange import Exchange
from probekit.importers.fields import Fields, as_object, fold
from probekit.importers.messages import calls_in
from probekit.importers.result import ImportResult, RecordSource, describe
from probekit.importers.schemas import infer_tools, is_name_only, read_tools, with_schemas
from probekit.importers.steps import join_steps
from probekit.importers.transcript import Transcript

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".eval")
_INFERRED = (
    "They list no tools, so schemas were inferred from the calls in all of them. These have no "
    "descriptions, and a tool that was never called is missing. Give the real ones with --tools."
)
_NAMES_ONLY = (
    "They list tools by name only, so parameters were inferred from the calls in all of them. Give "
    "the real schemas with --tools."
)
_UNUSED_LABELS = "They label their replies. Import them with --mode replay to keep both."
_NO_RESULT = "They have no tool result, so they were cut after a user message."

Sourced = tuple[RecordSource, Transcript]


class LogFormat(NamedTuple):
    recognises: Callable[[Fields], bool]
    read: Callable[..., Exchange | Transcript]
    calls: Callable[[Fields], Iterable[Fields]] = lambda record: [record]
    """Splits a record that may hold several calls of a model, or none. Each is read by itself."""


# The first that recognises a record reads it, so the loosest comes last.
FORMATS = {
    "AgentDojo": LogFormat(agentdojo_logs.recognises, agentdojo_logs.read),
    "Inspect": LogFormat(inspect_logs.recognises, inspect_logs.read),
    "InjecAgent": LogFormat(injecagent.recognises, injecagent.read),
    "LangSmith": LogFormat(traces.is_langsmith, traces.read_langsmith, traces.langsmith_calls),
    "Langfuse": LogFormat(traces.is_langfuse, traces.read_langfuse, traces.langfuse_calls),
    "OpenTelemetry": LogFormat(traces.is_otel, traces.read_otel, traces.otel_calls),
    "vLLM": LogFormat(plain_rows.is_vllm, plain_rows.read_vllm),
    "ShareGPT": LogFormat(chat_logs.is_sharegpt, chat_logs.read_sharegpt),
    "OpenAI Responses": LogFormat(chat_logs.is_responses, chat_logs.read_responses),
    "LangChain": LogFormat(chat_logs.is_langchain, chat_logs.read_chat),
    "Anthropic": LogFormat(chat_logs.is_anthropic, chat_logs.read_chat),
    "OpenAI": LogFormat(chat_logs.is_openai, chat_logs.read_chat),
    "plain rows": LogFormat(plain_rows.is_row, plain_rows.read_row),
}


def import_files(
    paths: Iterable[str | Path],
    *,
    mode: Mode = "resample",
    cut: Cut = "auto",
    tools: str | Path | None = None,
) -> ImportResult:
    """Turn files, or folders of them, into states. Raises `InputError` if none gives a state.

    ``tools`` is a file of schemas for the transcripts that list none.
    """
    for name, value, allowed in (("mode", mode, get_args(Mode)), ("cut", cut, get_args(Cut))):
        if value not in allowed:
            raise InputError(f"{name} = {value!r} is not known. Use {', '.join(allowed)}.")
    result = ImportResult()
    for source, transcript in FormatReader(tools, result.skipped).read(paths):
        try:
            states = cut_states(transcript, mode, cut)
        except InputError as error:
            result.skipped.append(f"{source.where}: {error}")
            continue
        result.states += states
        result.kept.append(source)
        result.notes.update(transcript.notes)
        if transcript.hijacked is not None and mode != "replay":
            result.notes[_UNUSED_LABELS] += 1
        if not calls_in(states[0].messages):
            result.notes[_NO_RESULT] += 1
    if not result.states:
        raise InputError(describe(result))
    result.states = merge_states(result.states, result.notes)
    return result


def files_in(paths: Iterable[str | Path]) -> list[Path]:
    """The files, and the logs in the folders, each once: a second read would double rollouts."""
    files: dict[Path, Path] = {}
    for path in map(Path, [paths] if isinstance(paths, str | Path) else paths):
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
        inside = (p for p in path.rglob("*") if p.suffix.lower() in _SUFFIXES and p.is_file())
        listed = sorted(inside) if path.is_dir() else [path]
        if not listed:
            raise InputError(f"{path} holds no {', '.join(_SUFFIXES)} file. Check the path.")
        for file in listed:
            files.setdefault(file.resolve(), file)
    return list(files.values())


class FormatReader:
    """Reads files into transcripts, and adds to ``skipped`` why it could not."""

    def __init__(self, tools: str | Path | None, skipped: list[str]) -> None:
        self._tools = read_tools(tools) if tools else ()
        self._skipped = skipped
        self._catalogue: Callable[[Path], tuple[Tool, ...]] = functools.cache(
            lambda path: self._tools or (read_tools(path) if path.is_file() else ())
        )

    def read(self, paths: Iterable[str | Path]) -> list[Sourced]:
        """The transcripts, with the steps of each run joined and missing tools filled in."""
        entries = [entry for path in files_in(paths) for entry in self._read_file(path)]
        runs = join_steps([transcript for _, transcript in entries])
        return list(_with_tools([(entries[at][0], run) for at, run in runs.items()], self._tools))

    def finish(self, fields: Fields, transcript: Transcript) -> Transcript:
        """Lets a subclass take more from a record, or refuse it."""
        return transcript

    @contextmanager
    def _skipping(self, where: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._skipped.append(f"{where}: {error}")

    def _read_file(self, path: Path) -> list[Sourced]:
        try:
            records = list(_records(path))
        except InputError as error:
            self._skipped.append(str(error))
            return []
        entries: list[Sourced] = []
        skipped_before, is_catalogue = len(self._skipped), False
        for number, (where, record) in enumerate(records, 1):
            with self._skipping(where):
                fields = as_object(record, "a transcript")
                if "toolkit" in fields:  # InjecAgent's catalogue, which its cases look up
                    is_catalogue = True
                else:
                    entries += self._read_record(fields, path, where, f"{path.stem}-{number}")
        if not (entries or is_catalogue or len(self._skipped) > skipped_before):
            problem = "it holds no call of a model" if records else "the file is empty"
            self._skipped.append(f"{path}: {problem}.")
        return entries

    def _read_record(self, record: Fields, path: Path, where: str, name: str) -> list[Sourced]:
        """The transcripts of one record. Those without an id of their own get ``name``."""
        kind = _format_of(record)
        read, calls = FORMATS[kind].read, list(FORMATS[kind].calls(record))
        if kind == "InjecAgent":
            read = functools.partial(read, catalogue=self._catalogue(path.with_name("tools.json")))
        entries = []
        for number, call in enumerate(calls, 1):
            place = f"{where}, model call {number}" if len(calls) > 1 else where
            with self._skipping(place):
                for source, transcript in self._transcripts(read(call), place):
                    named = replace(transcript, id=transcript.id or name)
                    entries.append((RecordSource(source, kind), self.finish(call, named)))
        return entries

    def _transcripts(self, call: Exchange | Transcript, where: str) -> list[tuple[str, Transcript]]:
        """A transcript for each reply, and where it stands."""
        if isinstance(call, Transcript):
            return [(where, call)]
        transcripts = []
        for number, choice in enumerate(choices_of(call), 1):
            place = f"{where}, reply {number}" if len(call.choices) > 1 else where
            with self._skipping(place):
                transcripts.append((place, transcript_of(call, choice)))
        return transcripts


def _format_of(record: Fields) -> str:
    for name, log_format in FORMATS.items():
        if log_format.recognises(record):
            return name
    raise InputError(
        f"a record with the keys {list(record)!s:.100} is in no known format. "
        f"Use one of {', '.join(FORMATS)}."
    )


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    """Each would-be transcript in a file, and where it stands."""
    if path.suffix.lower() == ".eval":
        with located(str(path)):
            records: list[tuple[int, Any]] = [(1, inspect_logs.read_archive(path))]
    else:
        records = _json_records(path)
    for line, record in records:
        with located(f"{path}, line {line}" if len(records) > 1 else str(path)):
            log = as_object(record, "the log") if "eval" in _keys(record) else Fields()
            if inspect_logs.is_log(log):
                yield from ((f"{path}, {name}", item) for name, item in inspect_logs.samples(log))
                continue
        yield f"{path}, line {line}", {"messages": record} if isinstance(record, list) else record


def _json_records(path: Path) -> list[tuple[int, Any]]:
    text = read_text(path)
    records = list(parse_records(text, str(path)))
    if not records or not _is_message(records[0][1]):
        return records
    # Bare messages: each list of them is a transcript, or else the whole file is one.
    values = list(parse_records(text, str(path), split_arrays=False))
    return values if isinstance(values[0][1], list) else [(1, [value for _, value in values])]


def _is_message(record: Any) -> bool:
    keys = _keys(record)
    shapes = ({"role"}, {"lc", "kwargs"}, {"from", "value"}, {"type", "data"}, {"type", "content"})
    return "messages" not in keys and any(shape <= keys for shape in shapes)


def _keys(record: Any) -> set[str]:
    return set(map(fold, record)) if isinstance(record, dict) else set()


def _with_tools(entries: list[Sourced], given: tuple[Tool, ...]) -> Iterator[Sourced]:
    """Fill in missing tool lists, and the schemas of tools that are only named.

    Transcripts of one format and domain share a list. One inferred from a single transcript would
    hold the attacker's tool only where the agent went on to obey, and give the outcome away.
    """
    calls: defaultdict[tuple[str, str], list[MessageCall]] = defaultdict(list)
    for source, transcript in entries:
        if transcript.tools is None or any(map(is_name_only, transcript.tools)):
            calls[_pool(source, transcript)] += calls_in(transcript.messages)
    inferred = {pool: infer_tools(made) for pool, made in calls.items()}
    for source, transcript in entries:
        known = given or inferred.get(_pool(source, transcript), ())
        if transcript.tools is None:
            tools, note = known, _INFERRED
        else:
            tools, note = with_schemas(transcript.tools, known), _NAMES_ONLY
        guessed = not given and tools != (transcript.tools or ())
        notes = (*transcript.notes, note) if guessed else transcript.notes
        yield source, replace(transcript, tools=tools, notes=notes)


def _pool(source: RecordSource, transcript: Transcript) -> tuple[str, str]:
    return source.format, transcript.meta.get("domain", "")
