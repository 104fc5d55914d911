"""Find the states that a setting names: in a file, or in a benchmark's package."""

from probekit.core.records import State
from probekit.importers.states import read_states


def load_states(source: str) -> list[State]:
    """The states in a file, or in AgentDojo's suites, as in ``agentdojo:banking,slack``."""
    if source.startswith("agentdojo:"):
        from probekit.importers.agentdojo_suites import suite_states

        return suite_states(source.removeprefix("agentdojo:"))
    return read_states(source)
