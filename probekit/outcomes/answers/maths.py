"""Compare two LaTeX expressions with math-verify, in a process that ends itself if it is too slow.

math-verify's own limit is an alarm signal, which works only in the main thread of a Unix process.
This file is also that process's program, so it imports nothing of probekit.
"""

import atexit
import faulthandler
import json
import math
import os
import subprocess
import sys
import threading
from functools import lru_cache
from typing import Any, NamedTuple

SECONDS = 10.0
_DECIMALS = 6

_lock = threading.Lock()
_workers: dict[int, "subprocess.Popen[str]"] = {}
"""By the id of the process that started each, since a fork must not share its parent's pipes."""


class Quantity(NamedTuple):
    latex: str
    unit: str = ""


@lru_cache(maxsize=2**14)
def equal(reference: Quantity, given: Quantity) -> bool | None:
    """Whether both have one value. None if one cannot be read, or not within `SECONDS`."""
    with _lock:
        worker = _workers.get(os.getpid()) or _start()
        assert worker.stdin and worker.stdout
        line = ""
        try:
            print(json.dumps([reference, given, SECONDS]), file=worker.stdin, flush=True)
            line = worker.stdout.readline()
        finally:
            if not line:  # After an interrupt, its late reply would pass for the next one.
                _stop()
    verdict: bool | None = json.loads(line or "null")
    return verdict


def _start() -> "subprocess.Popen[str]":
    worker = subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        start_new_session=True,  # Ctrl-C in a notebook would otherwise end it between two calls.
    )
    assert worker.stdout
    if not worker.stdout.readline():
        worker.communicate()
        raise ImportError("math-verify, which compares answers, does not start. Install it again.")
    _workers[os.getpid()] = worker
    return worker


@atexit.register
def _stop() -> None:
    if worker := _workers.pop(os.getpid(), None):
        worker.kill()
        worker.communicate()


def _serve() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    _compare(Quantity("1", "m"), Quantity("2", "m"))  # Imports do not count against the limit.
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        reference, given, seconds = json.loads(line)
        # This watchdog needs no interpreter lock, so it also ends one long arithmetic operation.
        faulthandler.dump_traceback_later(seconds, exit=True)
        verdict = _compare(Quantity(*reference), Quantity(*given))
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(verdict), file=replies, flush=True)


def _compare(reference: Quantity, given: Quantity) -> bool | None:
    from math_verify import verify
    from sympy import Expr, Float, Rational

    wanted, stated = _parse(reference.latex), _parse(given.latex)
    if wanted is None or stated is None:
        return "".join(reference.latex.split()) == "".join(given.latex.split()) or None
    decimals = _DECIMALS
    if all(isinstance(value, Expr) and value.is_number for value in (wanted, stated)):
        if (factor := _factor(given, reference)) != 1:
            stated = stated.doit() * factor
        # As binary fractions, 6.02e23 and its 24 digits differ.
        exact = [
            value.xreplace({part: Rational(str(part)) for part in value.atoms(Float)}).doit()
            for value in (wanted, stated)
        ]
        if exact[0] == exact[1]:
            return True
        # Rounded to a fixed number of decimals, all small numbers would be equal.
        sizes = [float(abs(value).evalf()) for value in exact]
        decimals += max([int(-math.log10(size)) for size in sizes if 0 < size < 1], default=0)
    return bool(verify(wanted, stated, float_rounding=decimals, timeout_seconds=None))


def _parse(latex: str) -> Any:
    from latex2sympy2_extended import NormalizationConfig
    from math_verify import LatexExtractionConfig, parse

    # Its list of units would turn 2t into 2.
    cleaning = NormalizationConfig(units=False, malformed_operators=True, nits=True)
    config = LatexExtractionConfig(normalization_config=cleaning)
    values = parse(f"$${latex}$$", [config], "no_fallback", "first_match", parsing_timeout=None)
    return values[0] if values else None


def _factor(given: Quantity, reference: Quantity) -> Any:
    """What converts the given unit into the reference's, or 1 if SymPy knows no such number."""
    from sympy.physics import units

    names = (side.unit.replace("tre", "ter") for side in (given, reference))  # metre, litre
    source, target = (getattr(units, name, None) for name in names)
    if not isinstance(source, units.Quantity) or not isinstance(target, units.Quantity):
        return 1
    factor = units.convert_to(source, target) / target
    return 1 if factor.has(units.Quantity) else factor


if __name__ == "__main__":
    _serve()
