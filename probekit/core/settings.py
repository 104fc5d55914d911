"""What all settings share: they are frozen, and a bad one gets a plain message."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, ValidationError

from probekit.core.errors import InputError
from probekit.core.files import parse_json, read_toml

_PATHS = (
    *("root", "states", "scenarios", "texts", "chat_template", "export_tokens", "replay_from"),
    *("document", "code", "keywords", "baseline", "probe"),
)
_CODE = ("layout", "layouts", "function", "monitors", "defenses")
_PYTHON_FILE = re.compile(r"(python:)?(.+\.py)(:\w+)")

RunName = Annotated[str, Field(pattern=r"^\w[\w.+-]{0,99}$")]


def _from_json(value: Any) -> Any:
    return parse_json(value) if isinstance(value, str) else value


JsonObject = Annotated[dict[str, JsonValue], BeforeValidator(_from_json)]
"""A setting that is a table in an experiment file, and JSON text on the command line."""


class Settings(BaseModel):
    """Frozen, validated settings. Each field's docstring is the help of its flag."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any], source: str = "settings") -> Self:
        """Validate ``values``; ``source`` says where they came from, for the message."""
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            problems = dict.fromkeys(cls._explain(problem) for problem in error.errors())
            raise InputError(f"{source}: " + "; ".join(problems) + ".") from None

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        name = ".".join(str(part) for part in problem["loc"])
        if problem["type"] == "extra_forbidden":
            close = difflib.get_close_matches(name, cls.model_fields, n=1)
            return f"{name} is not a setting" + (f" (did you mean {close[0]}?)" if close else "")
        message = str(problem["msg"]).removeprefix("Value error, ")
        if not name:
            return message
        return f"{name} = {problem['input']!r:.80}: {message[0].lower()}{message[1:]}"


class RunSettings(Settings):
    """Where a run is kept."""

    root: Path = Path()
    """The run goes to ROOT/activations/NAME, and its report to ROOT/figures/NAME."""
    name: RunName

    @classmethod
    def load(cls, file: Path | None, overrides: Mapping[str, Any]) -> Self:
        """The file's settings, with ``overrides`` on top."""
        values = read_settings(file) if file else {}
        for given, replaced in (("model", "targets"), ("targets", "model")):
            if given in overrides and "targets" in cls.model_fields:
                values.pop(replaced, None)
        return cls.parse(values | dict(overrides), str(file or "Settings"))

    @property
    def folder(self) -> Path:
        return self.root / "activations" / self.name


def read_settings(file: Path) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in read_toml(file).items():
        name = key.strip().lower().replace("-", "_")
        if name in values:
            raise InputError(f"{file} sets {name} twice, in different spellings. Keep one.")
        values[name] = _anchored(name, value, file.parent)
    if values.get("trust_remote_code"):
        raise InputError(f"{file}: only the flag --trust-remote-code can allow a model's code.")
    return {"name": re.sub(r"[^\w.+-]+", "-", file.stem).strip("-.+") or "default"} | values


def _anchored(name: str, value: Any, folder: Path) -> Any:
    """A path in a file starts at that file, wherever the command is run."""
    if isinstance(value, list):
        return [_anchored(name, item, folder) for item in value]
    if isinstance(value, dict) and name == "texts":
        return {key: _anchored(name, item, folder) for key, item in value.items()}
    if isinstance(value, dict) and name not in ("template_args", "request_fields"):
        return {key: _anchored(key, item, folder) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    if name in _PATHS and not value.startswith("agentdojo:"):
        return str(folder / Path(value).expanduser())
    if name.endswith(("model", "targets", "rewriter")) and value and (folder / value).is_dir():
        return str(folder / value)
    code = name in _CODE or value.startswith("python:")
    if code and (match := _PYTHON_FILE.fullmatch(value)):
        return f"{match[1] or ''}{folder / Path(match[2]).expanduser()}{match[3]}"
    return value
