"""An experiment: capture and analysis settings, from a TOML file, flags or arguments."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from probekit.core.settings import read_settings
from probekit.study.settings.analysis import AnalysisSettings
from probekit.study.settings.capture import CaptureSettings


class Experiment(AnalysisSettings, CaptureSettings):
    """Everything that `probekit run` takes."""


def load_experiment(file: str | Path | None, overrides: Mapping[str, Any]) -> Experiment:
    """The file's settings, with ``overrides`` on top."""
    values = {} if file is None else read_settings(Path(file))
    return Experiment.parse(values | dict(overrides), str(file) if file else "Settings")


def part(kind: type[Any], settings: Experiment) -> Any:
    """The settings of one of the classes that an experiment is made of."""
    return kind(**{name: getattr(settings, name) for name in kind.model_fields})
