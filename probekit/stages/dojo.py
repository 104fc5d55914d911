"""A defense in AgentDojo's pipeline, made from settings."""

from typing import Any

from probekit.agent.guards import Defense
from probekit.config.defend import DefendSettings
from probekit.defenses.detectors import make_detectors
from probekit.defenses.factory import make_defenses
from probekit.models.chat import Chat
from probekit.models.chats import open_chat


def defended_pipeline(defense: str | Defense, llm: Any = None, **settings: Any) -> Any:
    """AgentDojo's standard pipeline, with a defense around its model.

    ``defense`` is a name that `probekit defend` takes, or your own. ``llm`` is one of AgentDojo's
    LLM elements; without it the agent is the ``model`` of ``settings``, which are that command's.
    """
    from probekit.defenses.agentdojo_pipeline import pipeline_around

    named = {"defenses": [defense]} if isinstance(defense, str) else {}
    chosen = DefendSettings.parse({"action": "free"} | settings | named, "Settings")

    def sanitiser() -> Chat:
        if chosen.sanitiser_model:
            return open_chat(chosen.sanitiser_model, chosen.sanitiser_url, chosen)
        return open_chat(chosen.model, chosen.url, chosen)

    if isinstance(defense, str):
        [defense] = make_defenses(
            chosen,
            detector=lambda name: make_detectors([name], chosen, chosen)[0],
            sanitiser=sanitiser,
            seed=chosen.seed,
        )
    return pipeline_around(
        llm or open_chat(chosen.model, chosen.url, chosen),
        defense,
        seed=chosen.seed,
        max_retries=chosen.max_retries,
        guard_timeout=chosen.guard_timeout,
    )
