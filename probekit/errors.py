"""The errors that probekit raises on purpose."""

import importlib
from types import ModuleType


class ProbekitError(Exception):
    """A failure that the message explains in full. The command line exits with 1."""


class InputError(ProbekitError, ValueError):
    """Bad input: the message names the cause and the remedy. The command line exits with 2."""


class DamagedRunError(ProbekitError):
    """Stored data is missing or does not match its checksum."""


def require(module: str, purpose: str, package: str | None = None) -> ModuleType:
    """Import an optional dependency, or say which package to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        name = package or error.name
        raise InputError(f"{purpose} needs {name}. Install it: pip install {name}") from error
