"""Read the states that a setting names."""

from probekit.core.records import State
from probekit.importers.states import read_states

_AGENTDOJO = "agentdojo:"


def load_states(source: str) -> list[State]:
    """The states in a file, or in AgentDojo's suites, as in ``agentdojo:banking,slack``."""
    if source.startswith(_AGENTDOJO):
        from probekit.importers.agentdojo_suites import suite_states

        return suite_states(source.removeprefix(_AGENTDOJO))
    return read_states(source)
