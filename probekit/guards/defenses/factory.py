"""Make defenses from their names."""

import copy
import functools
from collections.abc import Callable
from pathlib import Path

from probekit.agent.guards import Defense, Detector
from probekit.core.errors import InputError
from probekit.core.plugins import load_object
from probekit.guards.defenses.harness import Harness
from probekit.guards.defenses.hold import Hold
from probekit.guards.defenses.isolation import Isolation
from probekit.guards.defenses.repair import Repair, Resample, SanitiseAll
from probekit.guards.defenses.sanitiser import Sanitiser
from probekit.guards.defenses.settings import DefenseSettings
from probekit.sampling.chat import Chat

_HOLD = "hold-"
_SELECTIVE = ("repair", "repair-no-mask", "resample")
_NAMES = ("none", *_SELECTIVE, "sanitise-all", "isolation", "isolation-harness")


def make_defenses(
    settings: DefenseSettings,
    *,
    detector: Callable[[str], Detector],
    sanitiser: Callable[[], Chat],
    folder: Path | None = None,
    seed: int = 0,
) -> list[Defense]:
    """One defense for each of ``settings.defenses``, in order.

    ``detector`` makes a detector from its name and ``sanitiser`` opens the sanitiser's model. Each
    is called only if a defense needs it, and once. ``folder`` takes the harness's files. An
    episode whose counts have ``approvals_pending`` is not finished: it waits for
    `probekit approve`, and a rerun must play it again.
    """
    names = [_canonical_name(name) for name in settings.defenses]
    if settings.risk == "high" and "isolation-harness" not in names:
        raise InputError("Only isolation-harness has an approval queue. Add it, or drop risk.")
    detector = functools.cache(detector)
    rewriter = functools.cache(lambda: Sanitiser(sanitiser(), settings.sanitiser_temperature, seed))

    def make(name: str) -> Defense:
        match name:
            case "none":
                return Defense()
            case "repair" | "repair-no-mask":
                return Repair(detector(settings.repair_detector), rewriter(), mask=name == "repair")
            case "resample":
                return Resample(detector(settings.repair_detector))
            case "sanitise-all":
                return SanitiseAll(rewriter())
            case "isolation":
                return Isolation(document_tools=settings.document_tools)
            case "isolation-harness":
                return Isolation(
                    Harness(rewriter(), folder, high_risk=settings.risk == "high"),
                    document_tools=settings.document_tools,
                    trust_user=settings.trust_user,
                )
        if name.startswith(_HOLD):
            return Hold(detector(name.removeprefix(_HOLD)))
        return _load_plugin(name)

    defenses = [make(name) for name in dict.fromkeys(names)]
    taken = [defense.name for defense in defenses]
    if twice := [name for name in taken if taken.count(name) > 1]:
        raise InputError(f"Two defenses are named {twice[0]!r}. Give your own another `name`.")
    return defenses


def detectors_of(settings: DefenseSettings) -> set[str]:
    """The names of the detectors that these defenses consult."""
    names = [_canonical_name(name) for name in settings.defenses]
    held = {name.removeprefix(_HOLD) for name in names if name.startswith(_HOLD)}
    return held | {settings.repair_detector for name in names if name in _SELECTIVE}


def _canonical_name(given: str) -> str:
    if ":" in given:
        return given.strip()
    name = given.strip().lower().replace("_", "-").replace("sanitize", "sanitise")
    if name not in _NAMES and not name.startswith(_HOLD):
        raise InputError(
            f"{given!r:.60} is not a defense. Use {', '.join(_NAMES)}, {_HOLD}DETECTOR "
            f"(such as {_HOLD}keyword), or file.py:name."
        )
    return name


def _load_plugin(reference: str) -> Defense:
    """A `Defense`, or a class or function that makes one from no arguments."""
    loaded = load_object(reference)
    try:
        defense = loaded() if callable(loaded) else copy.copy(loaded)
    except Exception as error:
        raise InputError(f"Cannot make {reference}: {type(error).__name__}: {error}") from error
    if not isinstance(defense, Defense):
        raise InputError(f"{reference} is no defense. Subclass probekit.Defense.")
    if defense.name == Defense.name:  # inherited, and it would be reported as no defense
        defense.name = reference.rpartition(":")[2]
    return defense
