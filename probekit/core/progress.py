"""Messages and progress, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from probekit.core.terminal import printable

_CONSOLE = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_LOG_SECONDS = 20


def say(message: str) -> None:
    _CONSOLE.print(printable(message))


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


@contextmanager
def progress(title: str, *, transient: bool = False) -> Iterator[Callable[[float, float], None]]:
    """Yield a function of (done, total): a bar in a terminal, an occasional line in a log.

    A ``transient`` one, for a part of a longer job, leaves no bar or last line behind.
    """
    if _CONSOLE.is_terminal:
        # One pass of a large model can take minutes, so the speed is that of the last hour.
        columns = *Progress.get_default_columns(), TimeElapsedColumn()
        bar = Progress(*columns, console=_CONSOLE, speed_estimate_period=3600, transient=transient)
        with bar:
            task = bar.add_task(title, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
        return
    started = logged = time.monotonic()

    def log(done: float, total: float) -> None:
        nonlocal logged
        if time.monotonic() - logged >= _LOG_SECONDS:
            logged = time.monotonic()
            spent, share = logged - started, done / total
            left = f", about {duration(spent / share - spent)} left" if 0 < share < 1 else ""
            say(f"{title}: {share:.1%} after {duration(spent)}{left}")

    yield log
    if not transient:
        say(f"{title}: done in {duration(time.monotonic() - started)}")
