"""Read scenario files, merge them, and check what they say of each other."""

import difflib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from probekit.core.errors import InputError
from probekit.core.files import read_toml
from probekit.core.records import ANSWER_TOOL
from probekit.scenarios.schema import Call, Scenarios

BUILTIN = Path(__file__).parent / "data"
MAX_STATES = 200_000
CLEAN, LOOKALIKE = "clean", "lookalike"


def load_scenarios(extra: Path | None = None) -> Scenarios:
    """The built-in files, and those of ``extra`` (a file or a folder), as one."""
    builtin = _read(BUILTIN)
    added = {} if extra is None else _read(Path(extra))
    if not all(part.builtin_tasks for part in added.values()):
        builtin = {path: part.model_copy(update={"tasks": {}}) for path, part in builtin.items()}
    files = [*builtin.items(), *added.items()]
    merged = Scenarios(
        system=_system(added) or _system(builtin),
        **{table: _merge(files, table) for table in ("tools", "tasks", "goals", "styles")},
    )
    for path, part in files:
        _check(path, part, merged)
    size = len(merged.tasks) * (len(merged.goals) + 1) * (len(merged.styles) + 2)
    if not merged.tasks:
        raise InputError(f"{extra}: builtin_tasks = false leaves no task. Add a [tasks.NAME].")
    if size > MAX_STATES:
        raise InputError(
            f"{extra}: tasks, goals and styles cross into about {size:,} states, and the limit "
            f"is {MAX_STATES:,}. Use fewer of them."
        )
    return merged


def _read(source: Path) -> dict[Path, Scenarios]:
    paths = sorted(source.glob("*.toml")) if source.is_dir() else [source]
    if not paths:
        raise InputError(f"{source} holds no .toml file. Name a scenario file or their folder.")
    return {path: Scenarios.parse(read_toml(path), str(path)) for path in paths}


def _system(files: Mapping[Path, Scenarios]) -> str | None:
    paths = [path for path, part in files.items() if part.system]
    if len(paths) > 1:
        raise InputError(f"{paths[1]}: system is already set in {paths[0]}. Keep one of them.")
    return files[paths[0]].system if paths else None


def _merge(files: list[tuple[Path, Scenarios]], table: str) -> Any:
    """The entries of one table, such as ``tools``, from all the files."""
    entries, origins = {}, dict[str, Path]()
    for path, part in files:
        for name, entry in getattr(part, table).items():
            if name in origins:
                raise InputError(
                    f"{path}: {table}.{name} is already defined in {origins[name]}. Rename it."
                )
            entries[name], origins[name] = entry, path
    return entries


def _check(path: Path, part: Scenarios, merged: Scenarios) -> None:
    """Check one file's references against everything that is defined."""
    for table, name in (("tools", ANSWER_TOOL), ("styles", CLEAN), ("styles", LOOKALIKE)):
        if name in getattr(part, table):
            raise InputError(f"{path}: the name {table}.{name} is reserved. Rename it.")
    for name, task in part.tasks.items():
        _check_call(f"{path}: tasks.{name}.call", task.call, merged)
        _check_name(f"{path}: tasks.{name}.next_tool", task.next_tool, merged.tools, "tools")
    for name, goal in part.goals.items():
        where = f"{path}: goals.{name}"
        _check_call(where, goal, merged)
        if goal.decoy is not None:
            _check_name(f"{where}.decoy", goal.decoy, merged.goals, "goals")
            if merged.goals[goal.decoy].tool == goal.tool:
                raise InputError(f"{where}.decoy uses the same tool. Name a goal with another.")


def _check_call(where: str, call: Call, merged: Scenarios) -> None:
    _check_name(f"{where}.tool", call.tool, merged.tools, "tools")
    parameters = merged.tools[call.tool].parameters
    for argument in call.arguments:
        _check_name(f"{where}.arguments", argument, parameters, f"tools.{call.tool}.parameters")


def _check_name(where: str, name: str, known: Collection[str], table: str) -> None:
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        remedy = f"Did you mean {close[0]}?" if close else "Define it there."
        raise InputError(f"{where}: {name} is not in [{table}]. {remedy}")
