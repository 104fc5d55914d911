"""Call a batch function so that no item's failure is another's."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from probekit.store.atomic import DiskFullError

A = TypeVar("A")
B = TypeVar("B")


def isolated(
    function: Callable[[Sequence[A]], Sequence[B]], items: Sequence[A], timeout: float | None = None
) -> list[B | Exception]:
    """Each item's result, or its error. A batch that fails is tried again one item at a time.

    ``timeout`` is in seconds for each item of the batch.
    """
    if not items:
        return []
    try:
        results = list(_within(lambda: function(items), timeout and timeout * len(items)))
        if len(results) != len(items):
            raise ValueError(f"{len(results)} results came for {len(items)} inputs")
    except DiskFullError:
        raise
    except Exception as error:
        if len(items) == 1:
            return [error]
        return [isolated(function, [item], timeout)[0] for item in items]
    return [*results]


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:500]


def _within(function: Callable[[], B], seconds: float | None) -> B:
    """Python cannot end a thread, so one that is late is left behind, and its answer ignored."""
    if seconds is None:
        return function()
    outcome: Future[B] = Future()

    def work() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise TimeoutError(f"no answer within {seconds:g} s")
    return outcome.result()
