"""Find the user's own Python objects: layouts, outcome rules and monitors."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from probekit.core.errors import InputError


def load_object(reference: str) -> Any:
    """Return the object named by ``file.py:name`` or ``package.module:name``.

    This runs the user's code, so pass only references that came from a flag, an argument or an
    experiment file, never one that was read from a run folder or a transcript.
    """
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise InputError(f"{reference!r} names no Python object. Write file.py:name.")
    try:
        module = _run(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    except Exception as error:
        raise InputError(f"Cannot load {source}: {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        raise InputError(f"{source} defines no {name!r}. Check the name after the colon.")
    return getattr(module, name)


def file_of(reference: str) -> Path | None:
    """The file behind a reference that has been loaded, if it has one."""
    source = reference.rpartition(":")[0]
    name = source if source.endswith(".py") else getattr(sys.modules[source], "__file__", None)
    return Path(name).resolve() if name and Path(name).is_file() else None


def _run(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_probekit_plugin_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise ImportError("not a Python file")
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # dataclasses look their module up while it runs
    spec.loader.exec_module(module)
    return module
