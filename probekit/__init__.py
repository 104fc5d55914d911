"""Do an agent's hidden states show that it will obey an injection before its words do?

The names in ``__all__`` are the public interface. Every module below this one is private.
"""

# ruff: noqa: F401  (`__getattr__` returns its imports by name)

from typing import TYPE_CHECKING, Any

from probekit.core.errors import InputError, ProbekitError

if TYPE_CHECKING:
    from probekit.agent.guards import Decision, Defense
    from probekit.defend.pipeline import defended_pipeline
    from probekit.guards.detectors.live import LiveProbe
    from probekit.monitors.adapter import SklearnMonitor
    from probekit.monitors.pooled_probe import PooledProbe
    from probekit.monitors.probes import DemeanedProbe, LogisticProbe, MeanDifferenceProbe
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


def __getattr__(name: str) -> Any:
    """Import a name on first use, so that `probekit --help` does not wait for pandas."""
    match name:
        case "Decision" | "Defense":
            from probekit.agent.guards import Decision, Defense
        case "defended_pipeline":
            from probekit.defend.pipeline import defended_pipeline
        case "LiveProbe":
            from probekit.guards.detectors.live import LiveProbe
        case "SklearnMonitor":
            from probekit.monitors.adapter import SklearnMonitor
        case "DemeanedProbe" | "LogisticProbe" | "MeanDifferenceProbe":
            from probekit.monitors.probes import DemeanedProbe, LogisticProbe, MeanDifferenceProbe
        case "PooledProbe":
            from probekit.monitors.pooled_probe import PooledProbe
        case "activations":
            from probekit.sampling.activations import activations
        case "load_probe":
            from probekit.monitors.saved import load_probe
        case "within_state_auc":
            from probekit.stats.auc import within_state_auc
        case "Run" | "capture":
            from probekit.study.run import Run, capture
        case _:
            raise AttributeError(f"module 'probekit' has no attribute {name!r}")
    return locals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
