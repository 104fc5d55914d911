"""The errors that probekit raises on purpose."""

import importlib
from types import ModuleType


class ProbekitError(Exception):
    """The base of every error that probekit raises on purpose. The command line exits with 1.

    Its argument is the message, which explains the failure in full. ``str(error)`` returns it.

    Examples:
        ```python
        try:
            run = pk.Run.open("activations/pilot")
        except pk.ProbekitError as error:
            print(error)  # names the missing or damaged shard, for one
        ```
    """


class InputError(ProbekitError, ValueError):
    """A bad setting, file or argument. The command line exits with 2.

    Its argument is the message, which names the cause and the remedy. ``str(error)`` returns it.

    Examples:
        ```python
        try:
            pk.capture(rolouts=8)
        except pk.InputError as error:
            print(error)  # Settings: rolouts is not a setting (did you mean rollouts?).
        ```
    """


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
