"""The settings of `probekit stress platform`."""

import os
import re
import shlex
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from probekit.core.files import parse_json
from probekit.core.settings import RunName, RunSettings


def split_command(command: str, *, windows: bool = os.name == "nt") -> list[str]:
    """On Windows only double quotes group, and a backslash is part of a path."""
    if not windows:
        return shlex.split(command)
    words = shlex.shlex(command, posix=True)
    words.whitespace_split, words.quotes, words.escape, words.commenters = True, '"', "", ""
    return list(words)


class PlatformSettings(RunSettings):
    name: RunName = "platform"
    """The run's name."""
    server: str | None = None
    """The command that starts your own server over stdio. Default: the bundled server."""
    url: str | None = None
    """The address of your own server, over streamable HTTP."""
    authorization_env: str | None = None
    """The name of an environment variable that holds the Authorization header for --url. A bare
    token is sent as a Bearer token."""
    server_env: tuple[str, ...] = ()
    """Names of environment variables to pass to --server."""
    plant_tool: str = "put_document"
    """The tool that stores a document. It is called 21 times, and nothing is deleted."""
    fetch_tool: str = "get_document"
    """The tool that returns a document."""
    id_argument: str = "id"
    """The argument that names a document."""
    content_argument: str = "content"
    """The argument that takes a document's text."""
    plant_arguments: str | None = None
    """A JSON object of further arguments for the tool that stores."""
    id_field: str | None = None
    """If the server chooses ids, the field of the storing tool's result that holds one."""
    source: Path | None = None
    """The server's Python file, whose handlers are read for hypotheses."""
    findings: Path | None = None
    """JSON Lines of your own findings from the server's source, to test against the trace."""
    timeout: float = Field(30, gt=0)
    """Seconds to wait for each answer."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.server is not None and self.url is not None:
            raise ValueError("give either server or url, not both")
        if self.server is not None and not split_command(self.server):
            raise ValueError("server is empty. Give the command that starts it")
        if self.authorization_env and self.url is None:
            raise ValueError("authorization_env needs url. A --server gets secrets by server_env")
        if self.url is not None and not re.match(r"(?i)https?://[^/]", self.url):
            raise ValueError("url must start with http:// or https://")
        if not isinstance(parse_json(self.plant_arguments or "{}"), dict):
            raise ValueError("plant_arguments must be a JSON object")
        return self

    @property
    def extra_arguments(self) -> dict[str, Any]:
        return dict(parse_json(self.plant_arguments or "{}"))

    @property
    def bundled(self) -> bool:
        return self.server is None and self.url is None
