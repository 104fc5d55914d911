"""Tool schemas for logs that have none: from a file, or inferred from the calls."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from probekit.core.errors import InputError
from probekit.core.files import located, read_records
from probekit.core.records import CalledFunction, Json, MessageCall, Tool
from probekit.importers.fields import Fields, as_object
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


def _toolkit(toolkit: Fields) -> list[Fields]:
    """The tools of one of InjecAgent's toolkits, each named with the toolkit in front."""
    prefix, tools = toolkit.get_name("toolkit"), []
    for tool in toolkit.get_objects("tools"):
        name = prefix + tool.get_name("name")
        parameters = {entry.get_name("name"): entry for entry in tool.get_objects("parameters")}
        properties = {
            key: filled({"type": entry.get("type"), "description": entry.get("description")})
            for key, entry in parameters.items()
        }
        required = [key for key, entry in parameters.items() if entry.get("required")]
        schema = {"type": "object", "properties": properties, "required": required}
        tools.append(Fields(name=name, description=tool.get("summary"), parameters=schema))
    return tools


def is_name_only(tool: Tool) -> bool:
    """Whether a tool lacks description and parameters, as by default in OpenTelemetry."""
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
    uses = defaultdict(list)
    for call in calls:
        uses[call["function"]["name"]].append(call["function"])
    schemas = [{"name": name, "parameters": _infer(uses[name])} for name in sorted(uses)]
    return normalise_tools(schemas)


def _infer(uses: list[CalledFunction]) -> Json:
    """The JSON Schema of one tool's parameters. Those that every call gives are required."""
    values = defaultdict(list)
    for use in uses:
        for name, value in use["arguments"].items():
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
