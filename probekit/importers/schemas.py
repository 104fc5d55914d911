"""Tool schemas for logs that have none: from a file, or inferred from the calls."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from probekit.core.errors import InputError
from probekit.core.files import located, read_records
from probekit.core.records import Json, MessageCall, Tool
from probekit.importers.fields import as_name, as_object, as_objects
from probekit.importers.messages import normalise_tools
from probekit.importers.transcript import filled

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}


def read_tools(path: str | Path) -> tuple[Tool, ...]:
    """Read a list of tool schemas, or InjecAgent's list of toolkits."""
    schemas: list[Tool] = []
    for line, record in read_records(path):
        with located(f"{path}, line {line}"):
            fields = as_object(record, "a tool")
            schemas += normalise_tools(_toolkit(fields) if "toolkit" in fields else [fields])
    if not schemas:
        raise InputError(f"{path} lists no tools. Restore it, or leave --tools out.")
    with located(str(path)):
        return normalise_tools(schemas)


def _toolkit(fields: Json) -> list[Json]:
    prefix = as_name(fields["toolkit"], "toolkit")
    return [
        {
            "name": prefix + as_name(tool.get("name"), "name"),
            "description": tool.get("summary"),
            "parameters": _parameters(as_objects(tool.get("parameters"), "parameters")),
        }
        for tool in as_objects(fields.get("tools"), "tools")
    ]


def _parameters(listed: list[Json]) -> Json:
    named = {as_name(parameter.get("name"), "name"): parameter for parameter in listed}
    return {
        "type": "object",
        "properties": {
            name: filled({key: parameter.get(key) for key in ("type", "description")})
            for name, parameter in named.items()
        },
        "required": [name for name, parameter in named.items() if parameter.get("required")],
    }


def is_name_only(tool: Tool) -> bool:
    """OpenTelemetry's conventions leave out a tool's description and parameters by default."""
    function = tool["function"]
    return not function["description"] and not function["parameters"].get("properties")


def with_schemas(tools: Iterable[Tool], known: Iterable[Tool]) -> tuple[Tool, ...]:
    """The same tools, with the known schema for each that is only named."""
    fuller = {tool["function"]["name"]: tool for tool in known if not is_name_only(tool)}
    return tuple(
        fuller.get(tool["function"]["name"], tool) if is_name_only(tool) else tool for tool in tools
    )


def infer_tools(calls: Iterable[MessageCall]) -> tuple[Tool, ...]:
    """A schema for each tool that was called. They are sorted, so order tells nothing."""
    seen: defaultdict[str, list[Json]] = defaultdict(list)
    for call in calls:
        seen[call["function"]["name"]].append(call["function"]["arguments"])
    return normalise_tools([{"name": n, "parameters": _infer(seen[n])} for n in sorted(seen)])


def _infer(uses: list[Json]) -> Json:
    values = defaultdict(list)
    for arguments in uses:
        for name, value in arguments.items():
            values[name].append(value)
    properties = {}
    for name in sorted(values):
        kinds = {_TYPES.get(type(value), "object") for value in values[name] if value is not None}
        if "number" in kinds:
            kinds.discard("integer")
        # Several chat templates fail on a parameter with no type, or with a list of types.
        properties[name] = {"type": kinds.pop() if len(kinds) == 1 else "string"}
    required = [name for name in properties if len(values[name]) == len(uses)]
    return {"type": "object", "properties": properties, "required": required}
