"""Keep out of the terminal those warnings that a user can do nothing about."""

import os
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from probekit.core.progress import say

_OURS = Path(__file__).parents[1]
_LIBRARIES = {Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")}
# These libraries read their level when they are imported, also in a worker.
_LEVELS = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_VERBOSITY": "error"}


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Python's -W, PYTHONWARNINGS and the libraries' own variables bring the warnings back."""
    added = {name: level for name, level in _LEVELS.items() if name not in os.environ}
    original = warnings.showwarning

    def show(message: Any, category: type[Warning], filename: str, *rest: Any) -> None:
        file = Path(filename)
        if file.is_relative_to(_OURS):
            # Any other category was raised by a library, on behalf of its caller.
            if category is UserWarning:
                say(f"Warning: {message}")
        elif category.__name__ == "ConvergenceWarning" or not _is_library(file):
            original(message, category, filename, *rest)

    os.environ.update(added)
    if not sys.warnoptions:
        warnings.showwarning = show  # type: ignore[assignment]
    try:
        yield
    finally:
        warnings.showwarning = original
        for name in added:
            os.environ.pop(name, None)


def _is_library(file: Path) -> bool:
    installed = "site-packages" in file.parts or file.name.startswith("<frozen")
    return installed or any(map(file.is_relative_to, _LIBRARIES))
