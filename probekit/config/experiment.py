"""An experiment: capture and analysis settings, from a TOML file, flags or arguments."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from probekit.config.analysis import AnalysisSettings
from probekit.config.capture import CaptureSettings
from probekit.errors import InputError
from probekit.files import read_toml

_PATHS = ("root", "states", "scenarios", "texts", "chat_template")
_PYTHON_FILE = re.compile(r"(python:)?(.+\.py)(:\w+)")


class Experiment(AnalysisSettings, CaptureSettings):
    """Everything that `probekit run` takes."""


def load_experiment(file: str | Path | None, overrides: Mapping[str, Any]) -> Experiment:
    """The file's settings, with ``overrides`` on top."""
    values = {} if file is None else read_settings(Path(file))
    return Experiment.parse(values | dict(overrides), str(file) if file else "Settings")


def part(kind: type[Any], settings: Experiment) -> Any:
    """The settings of one of the classes that an experiment is made of."""
    return kind(**{name: getattr(settings, name) for name in kind.model_fields})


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
    if isinstance(value, dict):
        return {key: _anchored(key, item, folder) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    if name in _PATHS and not value.startswith("agentdojo:"):
        return str(folder / Path(value).expanduser())
    if name.endswith("model") and value and (folder / value).is_dir():
        return str(folder / value)
    code = name in ("layouts", "function", "monitors") or value.startswith("python:")
    if code and (match := _PYTHON_FILE.fullmatch(value)):
        return f"{match[1] or ''}{folder / match[2]}{match[3]}"
    return value
