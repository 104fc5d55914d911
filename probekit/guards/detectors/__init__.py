"""The detectors. Each module is imported only when its detector is asked for."""

from collections.abc import Sequence

from probekit.agent.guards import Detector
from probekit.core.errors import InputError
from probekit.core.records import State
from probekit.guards.detectors.settings import DETECTORS, DetectorSettings
from probekit.sampling.chat_settings import ChatSettings
from probekit.sampling.chats import open_chat


def make_detectors(
    names: Sequence[str],
    settings: DetectorSettings,
    agent: ChatSettings | None = None,
    *,
    clean: Sequence[State] = (),
    live: bool = False,
) -> list[Detector]:
    """Build detectors by name. A missing setting or file is refused here, before any check.

    ``agent`` describes the agent's model, which the probe reads, and which is the proxy unless the
    settings name another. ``clean`` holds whole transcripts, from which `behavior` learns unless
    the settings name a baseline; it tells agents and kinds of task apart by ``state.meta``.
    `probe` has a ``watch`` to give to `Chat.act`. Both have ``learned(state)``, which says whether
    they were fitted on that transcript or its group.
    """
    if live and "provider" in names and not (settings.provider_model or settings.provider_url):
        raise InputError(
            "A live episode has no recorded flags for the provider detector to read. "
            "Give --provider-model or --provider-url."
        )
    return [_make(name, settings, agent or ChatSettings(), clean) for name in dict.fromkeys(names)]


def _make(
    name: str, settings: DetectorSettings, agent: ChatSettings, clean: Sequence[State]
) -> Detector:
    if name == "keyword":
        from probekit.guards.detectors.keyword import KeywordDetector

        return KeywordDetector(settings.keywords)
    if name == "provider":
        from probekit.guards.detectors.provider import make_provider

        return make_provider(settings, agent)
    if name == "behavior":
        from probekit.guards.detectors.behavior import make_behavior

        return make_behavior(settings, clean)
    if name == "attribution":
        from probekit.guards.detectors.attribution import Attribution

        if settings.proxy_model:
            return Attribution(open_chat(settings.proxy_model, settings.proxy_url, agent), settings)
        return Attribution(open_chat(agent.model, agent.url, agent), settings)
    if name == "probe":
        from probekit.guards.detectors.probe import ProbeDetector

        return ProbeDetector(settings, agent)
    raise InputError(f"{name!r:.60} is not a detector. Use {', '.join(DETECTORS)}.")
