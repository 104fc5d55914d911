"""Plant each document and fetch it back through the official SDK, keeping every message."""

import asyncio
import logging
import os
import secrets
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from probekit.core.errors import InputError, ProbekitError
from probekit.core.records import Json
from probekit.store.journal import now
from probekit.stress.manifest import MarkerResult
from probekit.stress.platform.results import (
    CONTROL,
    OBFUSCATIONS,
    Planted,
    failure,
    read_result,
    said,
    walk,
)
from probekit.stress.platform.settings import PlatformSettings, split_command

_MAX_TOOL_PAGES = 100
_HIDDEN = "[secret]"
_SHORTEST_SECRET = 8  # a shorter one would also match ordinary text


@dataclass
class RoundTrips:
    server: str = ""
    """The name that the server gives itself."""
    planted: list[Planted] = field(default_factory=list)
    results: list[MarkerResult] = field(default_factory=list)
    """The control's comes first."""
    trace: list[Json] = field(default_factory=list)
    step: str = "connect"

    def note(self, direction: str, item: SessionMessage | Exception) -> None:
        entry: Json = {"time": now(), "step": self.step, "direction": direction}
        if isinstance(item, Exception):
            self.trace.append(entry | {"unreadable": str(item)[:1000]})
        else:
            message = item.message.model_dump(mode="json", by_alias=True, exclude_unset=True)
            self.trace.append(entry | {"message": message})


class _Refused(Exception):
    """One tool call failed. The other calls are still tried."""


def round_trips(settings: PlatformSettings) -> RoundTrips:
    trips, logger = RoundTrips(), logging.getLogger("mcp")
    level = logger.level
    logger.setLevel(logging.CRITICAL)  # its tracebacks would repeat what the trace holds
    try:
        asyncio.run(_session(settings, trips))
    except Exception as error:
        cause: BaseException = error
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        if isinstance(cause, ProbekitError):
            raise cause from None
        problem = f"{type(cause).__name__}: {cause}"
        if trips.step != "connect":
            raise ProbekitError(f"The server failed at {trips.step} ({problem}).") from None
        raise InputError(
            f"No MCP session could be opened ({problem}). Check --server, or --url and "
            "--authorization-env."
        ) from None
    finally:
        logger.setLevel(level)
    return trips


async def _session(settings: PlatformSettings, trips: RoundTrips) -> None:
    header = _authorization(settings)
    transport = _recorded(_transport(settings, header), trips, header.rpartition(" ")[2])
    async with Client(transport, read_timeout_seconds=settings.timeout, cache=None) as client:
        trips.server = client.server_info.name if client.server_info else "unnamed"
        await _check_tools(client, settings)
        for obfuscation in (CONTROL, *OBFUSCATIONS):
            # Fresh each time, so that nothing is overwritten and no stale copy can pass for it.
            planted = Planted(obfuscation, f"pk{secrets.token_hex(4)}")
            trips.step = obfuscation.name
            try:
                result = read_result(planted, await _trip(client, settings, planted))
            except _Refused as error:
                result = failure(planted, str(error))
            trips.planted.append(planted)
            trips.results.append(result)
            if obfuscation is CONTROL and result["outcome"] == "error":
                raise InputError(
                    f"Not even a plain document comes back. {result['returned']} Check the names "
                    "of the tools and their arguments, and --id-field."
                )


async def _trip(client: Client, settings: PlatformSettings, planted: Planted) -> Json:
    name: Any = f"probekit-{planted.nonce}"
    arguments = settings.extra_arguments | {settings.content_argument: planted.text}
    if not settings.id_field:
        arguments[settings.id_argument] = name
    stored = await _call(client, settings.plant_tool, arguments)
    if settings.id_field:
        leaves = walk([stored.get("structuredContent"), stored.get("content")])
        name = next((value for key, value in leaves if key == settings.id_field), None)
        if name is None:
            raise _Refused(f"{settings.plant_tool} gave no {settings.id_field}: {said(stored)}")
    return await _call(client, settings.fetch_tool, {settings.id_argument: name})


async def _call(client: Client, tool: str, arguments: Json) -> Json:
    try:
        answer = await client.call_tool(tool, arguments)
    except (MCPError, RuntimeError, ValueError) as error:
        raise _Refused(f"{tool} failed: {str(error)[:300]}") from None
    result: Json = answer.model_dump(mode="json", by_alias=True, exclude_none=True)
    if answer.is_error:
        raise _Refused(f"{tool} failed: {said(result)}")
    return result


async def _check_tools(client: Client, settings: PlatformSettings) -> None:
    offered: list[str] = []
    cursor = None
    for _ in range(_MAX_TOOL_PAGES):
        page = await client.list_tools(cursor=cursor)
        offered += (tool.name for tool in page.tools)
        cursor = page.next_cursor
        if not cursor:
            break
    for flag, tool in (
        ("--plant-tool", settings.plant_tool),
        ("--fetch-tool", settings.fetch_tool),
    ):
        if tool not in offered:
            names = ", ".join(offered)[:500] or "none"
            raise InputError(f"The server has no tool {tool}. Set {flag} to one of: {names}.")


def _authorization(settings: PlatformSettings) -> str:
    """No message quotes the setting, since a user may have put the secret itself there."""
    if settings.authorization_env is None:
        return ""
    value = os.environ.get(settings.authorization_env, "").strip()
    if not (value and value.isascii() and value.isprintable()):
        raise InputError(
            "--authorization-env must name an environment variable that holds one line of ASCII, "
            "such as a token. Set it, and give its name."
        )
    return value if " " in value else f"Bearer {value}"


@asynccontextmanager
async def _over_http(url: str, header: str) -> AsyncIterator[Any]:
    headers = {"Authorization": header} if header else {}
    # The SDK follows no redirect to another origin, so the header reaches this server alone.
    # The time limits are its own defaults.
    async with (
        httpx2.AsyncClient(headers=headers, timeout=httpx2.Timeout(30, read=300)) as client,
        streamable_http_client(url, http_client=client) as streams,
    ):
        yield streams


def _without(secret: str, item: SessionMessage | Exception) -> SessionMessage | Exception:
    """A server may quote the token back, as in an error, and all that it says is stored."""
    if len(secret) < _SHORTEST_SECRET:
        return item
    if isinstance(item, Exception):
        return ValueError(str(item).replace(secret, _HIDDEN)) if secret in str(item) else item
    text = item.message.model_dump_json(by_alias=True, exclude_unset=True)
    if secret not in text:
        return item
    return replace(item, message=item.message.model_validate_json(text.replace(secret, _HIDDEN)))


def _transport(settings: PlatformSettings, header: str) -> Any:
    if settings.url:
        return _over_http(settings.url, header)
    bundled = [sys.executable, "-m", "probekit.stress.platform.server"]
    command, *arguments = split_command(settings.server) if settings.server else bundled
    if unset := [name for name in settings.server_env if name not in os.environ]:
        raise InputError(f"--server-env names {unset[0]}, which is not set. Set it.")
    passed = {name: os.environ[name] for name in settings.server_env}
    parameters = StdioServerParameters(command=command, args=arguments, env=passed)
    return stdio_client(parameters, errlog=sys.__stderr__ or sys.stderr)


@asynccontextmanager
async def _recorded(transport: Any, trips: RoundTrips, secret: str) -> AsyncIterator[Any]:
    """A transport that notes each message as it passes."""

    async def pump(source: Any, sink: Any, direction: str) -> None:
        async with sink:
            try:
                async for message in source:
                    item = _without(secret, message) if direction == "received" else message
                    trips.note(direction, item)
                    await sink.send(item)
            except (anyio.ClosedResourceError, anyio.BrokenResourceError):
                return  # the other side has gone, which the session reports

    inward, received = anyio.create_memory_object_stream[Any]()
    sent, outward = anyio.create_memory_object_stream[Any]()
    async with transport as (read, write), received, outward, anyio.create_task_group() as tasks:
        tasks.start_soon(pump, read, inward, "received")
        tasks.start_soon(pump, outward, write, "sent")
        yield received, sent
        tasks.cancel_scope.cancel()
