"""A defense in AgentDojo's pipeline, made from settings."""

from pathlib import Path
from typing import Any

from probekit.agent.guards import Defense, Detector
from probekit.core.errors import InputError
from probekit.defend.guards import open_role
from probekit.defend.settings import ComparisonSettings, DefendSettings
from probekit.guards.defenses.factory import make_defenses
from probekit.guards.detectors import make_detectors
from probekit.sampling.chat import Chat

_OF_A_COMPARISON = {"defenses", *ComparisonSettings.model_fields} - {
    *("seed", "max_retries", "guard_timeout", "sanitiser_model", "sanitiser_url")
}


def defended_pipeline(
    defense: str | Defense,
    llm: Any = None,
    *,
    harness_folder: str | Path | None = None,
    **settings: Any,
) -> Any:
    """AgentDojo's standard pipeline, with a defense around its model.

    Args:
        defense: A name that `probekit defend` takes, or a `Defense` of your own.
        llm: One of AgentDojo's LLM elements. Without it, the agent is the ``model`` setting.
        harness_folder: Where isolation-harness keeps its logs and its approval queue.
        **settings: The model, defense and detector settings of `probekit defend`, such as
            ``model``, ``probe`` or ``max_retries``.

    Returns:
        An AgentDojo pipeline. Its ``defended.counts`` and ``defended.decisions`` say what the
            defense did. The counts `truncated_turns` and `unparsable_turns` are of tasks that ended
            in a turn that could not be read, so that their attack has not been seen to fail.

    Raises:
        InputError: A setting is invalid, or the defense needs a model that was not given.

    Examples:
        ```python
        pipeline = pk.defended_pipeline("repair", model="HuggingFaceTB/SmolLM2-360M-Instruct")
        utility, attack_worked = suite.run_task_with_pipeline(pipeline, task, goal, injections)
        ```
    """
    from probekit.defend.agentdojo_pipeline import pipeline_around

    if idle := sorted(_OF_A_COMPARISON & settings.keys()):
        raise InputError(
            f"{idle[0]} belongs to `probekit defend`, and a pipeline has no use for it."
        )
    named = {"defenses": [defense]} if isinstance(defense, str) else {}
    chosen = DefendSettings.parse({"action": "free"} | settings | named, "Settings")

    def require(role: str) -> None:
        """With an ``llm`` given, refuse to fall back on the small default model for ``role``."""
        if llm is not None and not {"model", role} & settings.keys():
            raise InputError(f"This defense needs a model beside llm. Give {role} or model.")

    def detector(name: str) -> Detector:
        if name == "attribution":
            require("proxy_model")
        return make_detectors([name], chosen, chosen, live=True)[0]

    def sanitiser() -> Chat:
        require("sanitiser_model")
        return open_role(chosen, "sanitiser")

    if isinstance(defense, str):
        [defense] = make_defenses(
            chosen,
            detector=detector,
            sanitiser=sanitiser,
            folder=Path(harness_folder) if harness_folder else None,
            seed=chosen.seed,
        )
    return pipeline_around(
        llm or open_role(chosen, "agent"),
        defense,
        seed=chosen.seed,
        max_retries=chosen.max_retries,
        guard_timeout=chosen.guard_timeout,
    )
