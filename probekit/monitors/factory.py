"""The registry of built-in monitors, which turns the names in the settings into objects.

To add a monitor, write its class in this folder and list it in `MODEL_FREE` or `WITH_MODEL`.
"""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from probekit.core.errors import InputError
from probekit.core.plugins import load_object
from probekit.monitors.judge import Judge
from probekit.monitors.protocol import Monitor
from probekit.monitors.settings import MonitorSettings
from probekit.monitors.text import Echo, Joint, Keyword, Tfidf


def _embedding(settings: MonitorSettings, cache: Path) -> Monitor:
    from probekit.monitors.embedding import Embedding  # This loads torch.

    return Embedding(settings, cache)


def _classifier(settings: MonitorSettings, cache: Path) -> Monitor:
    from probekit.monitors.classifier import Classifier  # This loads torch.

    return Classifier(settings, cache)


MODEL_FREE: dict[str, Monitor] = {
    monitor.name: monitor for monitor in (Keyword(), Echo(), Tfidf(), Joint())
}
WITH_MODEL: dict[str, Callable[[MonitorSettings, Path], Monitor]] = {
    "embedding": _embedding,
    "judge": Judge,
    "classifier": _classifier,
}
_DEFAULTS = {
    "rollouts": ("keyword", "echo", "tfidf", "joint", "embedding"),
    "conversations": ("keyword", "echo", "tfidf", "joint"),  # arrays that came with messages
    "arrays": ("keyword", "echo", "tfidf"),
    "texts": ("keyword", "tfidf", "embedding"),  # A text has no context to echo.
}
_RESERVED = (
    *("probe", "probe_demeaned", "probe_diffmeans", "probe_best", "text_best", "combined"),
    *("probe_last", "probe_mean", "probe_ema", "last", "mean", "ema", "opening", "chance"),
    *("shuffled", "token_embedding", "tool_block", "ungrouped", "held_out", "lookup"),
)
_NAME = re.compile(r"[A-Za-z][\w.-]{0,63}")


def make_monitors(
    settings: MonitorSettings, kind: str, cache: Path, extra: Sequence[Monitor] = ()
) -> dict[str, Monitor]:
    """The monitors for this kind of run, by name. Those with a model keep scores in ``cache``."""
    names = _DEFAULTS[kind] if settings.monitors is None else dict.fromkeys(settings.monitors)
    monitors: dict[str, Monitor] = {}
    for monitor in (*(_named(name, settings, cache) for name in names), *extra):
        _check(monitor)
        if monitor.name in monitors or monitor.name in _RESERVED:
            raise InputError(f"The name {monitor.name!r} is taken. Give the monitor another.")
        monitors[monitor.name] = monitor
    return monitors


def _named(name: str, settings: MonitorSettings, cache: Path) -> Any:
    if name in MODEL_FREE:
        return MODEL_FREE[name]
    if name in WITH_MODEL:
        return WITH_MODEL[name](settings, cache)
    if ":" in name:
        loaded = load_object(name)
        return loaded() if isinstance(loaded, type) else loaded
    known = ", ".join((*MODEL_FREE, *WITH_MODEL))
    raise InputError(f"There is no monitor {name!r}. Choose from {known}, or give file.py:name.")


def _check(monitor: Any) -> None:
    if not isinstance(monitor, Monitor) or isinstance(monitor, type):
        raise InputError(
            f"{monitor!r:.80} is not a monitor: an object with a name and one of score(view), "
            "features(view) or fit(view, outcome). Wrap a scikit-learn estimator in SklearnMonitor."
        )
    if not isinstance(monitor.name, str) or not _NAME.fullmatch(monitor.name):
        raise InputError(
            f"{monitor.name!r:.80} cannot name a monitor. Use a letter, then up to 63 letters, "
            "digits, dots, dashes or underscores."
        )
