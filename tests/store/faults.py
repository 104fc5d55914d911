"""See each write, rename and delete below the working directory, whichever library makes it."""

import os
import shutil
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

_WRITING = os.O_WRONLY | os.O_RDWR
_PLACES = {"os.remove": 0, "os.rmdir": 0, "os.truncate": 0, "os.rename": 1, "os.link": 1, "open": 0}
_watchers, _inside, _turn = [], threading.local(), threading.Lock()


def _hook(event, arguments):
    if not _watchers or event not in _PLACES or getattr(_inside, "hook", False):
        return
    path = arguments[_PLACES[event]]
    if isinstance(path, int) or (event == "open" and not arguments[2] & _WRITING):
        return
    path = Path(os.fsdecode(path)).absolute()
    if path.is_relative_to(Path.cwd()) and "cache" not in path.relative_to(Path.cwd()).parts:
        _inside.hook = True
        try:
            with _turn:
                _watchers[-1](event, path)
        finally:
            _inside.hook = False


sys.addaudithook(_hook)


@contextmanager
def watching(watcher):
    """Call ``watcher(event, path)`` ahead of each. If it raises, so does the operation."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.pop()


def callers():
    """The lines of probekit that led to the present operation, innermost first."""
    frame, lines = sys._getframe(), []
    while frame:
        if (module := frame.f_globals.get("__name__", "")).startswith("probekit."):
            lines.append((module, frame.f_lineno))
        frame = frame.f_back
    return tuple(lines)


def tree(top="."):
    """Each file's bytes and each link's target, by path. Caches are left out."""
    found = {}
    for folder, folders, files in os.walk(top):
        folders[:] = [name for name in folders if name != "cache"]
        for name in (*folders, *files):
            path = os.path.join(folder, name)  # noqa: PTH118 (pathlib would double the time)
            try:
                if os.path.islink(path):  # noqa: PTH114
                    found[path[len(top) + 1 :]] = os.readlink(path)  # noqa: PTH115
                elif name in files:
                    with open(path, "rb") as file:  # noqa: PTH123
                        found[path[len(top) + 1 :]] = file.read()
            except FileNotFoundError:  # Another thread has just renamed it.
                pass
    return found


def restore(files):
    """Make the working directory hold these files, and nothing else."""
    present = tree()
    for name in present:
        if present[name] != files.get(name):
            Path(name).unlink()
    for folder, _, _ in os.walk(".", topdown=False):
        if Path(folder).name == "cache":
            shutil.rmtree(folder)
        elif folder != "." and not any(Path(folder).iterdir()):
            Path(folder).rmdir()
    for name, data in files.items():
        if present.get(name) != data:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(data)
