"""Do an agent's hidden states show that it will obey an injection before its words do?

The names in ``__all__`` are the public interface. Every module below this one is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from probekit.core.errors import InputError, ProbekitError

if TYPE_CHECKING:
    from probekit.agent.guards import Decision, Defense
    from probekit.defend.pipeline import defended_pipeline
    from probekit.guards.detectors.live import LiveProbe
    from probekit.monitors.adapter import SklearnMonitor
    from probekit.monitors.probes import (
        DemeanedProbe,
        LogisticProbe,
        MeanDifferenceProbe,
        PooledProbe,
    )
    from probekit.monitors.saved import load_probe
    from probekit.sampling.activations import activations
    from probekit.stats.auc import within_state_auc
    from probekit.study.run import Run, capture

__all__ = [
    "Decision",
    "Defense",
    "DemeanedProbe",
    "InputError",
    "LiveProbe",
    "LogisticProbe",
    "MeanDifferenceProbe",
    "PooledProbe",
    "ProbekitError",
    "Run",
    "SklearnMonitor",
    "activations",
    "capture",
    "defended_pipeline",
    "load_probe",
    "within_state_auc",
]

_HOMES = {
    "Decision": "probekit.agent.guards",
    "Defense": "probekit.agent.guards",
    "DemeanedProbe": "probekit.monitors.probes",
    "LiveProbe": "probekit.guards.detectors.live",
    "LogisticProbe": "probekit.monitors.probes",
    "MeanDifferenceProbe": "probekit.monitors.probes",
    "PooledProbe": "probekit.monitors.probes",
    "Run": "probekit.study.run",
    "SklearnMonitor": "probekit.monitors.adapter",
    "activations": "probekit.sampling.activations",
    "capture": "probekit.study.run",
    "defended_pipeline": "probekit.defend.pipeline",
    "load_probe": "probekit.monitors.saved",
    "within_state_auc": "probekit.stats.auc",
}


def __getattr__(name: str) -> Any:
    """Import a name on first use, so that `probekit --help` does not wait for pandas."""
    if name not in _HOMES:
        raise AttributeError(f"module 'probekit' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
