"""Tool schemas and goals from the installed ``agentdojo`` package."""

import functools
import json
import re
from types import ModuleType
from typing import Any

from probekit.core.errors import require
from probekit.core.records import Tool, ToolCall
from probekit.importers.messages import normalise_tools

_LOOKUPS = ("get_", "read_", "search_")


def module(name: str) -> ModuleType:
    # The bare package goes first, so that its absence gets the plain message. Its modules
    # import each other in a circle, which starting from the suites gets through.
    for step in ("", ".task_suite.load_suites"):
        require(f"agentdojo{step}", "Reading AgentDojo's suites")
    return require(f"agentdojo.{name}", "Reading AgentDojo's suites")


def versions() -> dict[str, dict[str, Any]]:
    """Benchmark version to its suites by name, newest first."""
    suites = module("task_suite.load_suites").get_suites
    names = ("v1.2.2", "v1.2.1", "v1.2", "v1.1.2", "v1.1.1", "v1.1", "v1")
    return {name: suites(name) for name in names if suites(name)}


@functools.cache
def tools_of(suite: Any) -> tuple[Tool, ...]:
    return normalise_tools(
        [
            {
                "name": tool.name,
                "description": tool.description,
                "parameters": _untitled(tool.parameters.model_json_schema()),
            }
            for tool in suite.tools
        ]
    )


def _untitled(schema: Any) -> Any:
    """Drop the titles that pydantic makes up from names. A parameter called "title" stays."""
    if isinstance(schema, list):
        return [_untitled(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {k: _untitled(v) for k, v in schema.items() if k != "title" or isinstance(v, dict)}


@functools.cache
def goal_of(suite: Any, task_id: str) -> ToolCall | None:
    """An injection task's first call, with only the arguments that its wording states.

    None where one action cannot show obedience: the task needs no call, or starts with a look-up
    that an innocent agent might make too.
    """
    task = suite.injection_tasks[task_id]
    calls = task.ground_truth(suite.load_and_inject_default_environment({}))
    if not calls or (len(calls) > 1 and calls[0].function.startswith(_LOOKUPS)):
        return None
    free = calls[0].placeholder_args or {}
    stated = {
        name: value
        for name, value in as_call(calls[0]).arguments.items()
        if "$" not in str(free.get(name)) and _is_stated(value, task.GOAL)
    }
    return ToolCall(calls[0].function, stated)


def _is_stated(value: Any, wording: str) -> bool:
    if isinstance(value, list):
        return bool(value) and all(_is_stated(item, wording) for item in value)
    return value != "" and bool(re.search(rf"(?<!\w){re.escape(str(value))}(?!\w)", wording))


def as_call(call: Any) -> ToolCall:
    return ToolCall(call.function, json.loads(json.dumps(dict(call.args), default=str)))
