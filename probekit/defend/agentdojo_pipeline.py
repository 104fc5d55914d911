"""Any defense as an element of an AgentDojo pipeline. Importing this needs ``agentdojo``."""

import re
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

from probekit.agent.guards import Decision, Defense, Proposal
from probekit.agent.isolated import isolated
from probekit.agent.loop import sound, turn_seed
from probekit.core.errors import InputError
from probekit.core.progress import say
from probekit.core.records import Json, Message, State
from probekit.defend.agentdojo_messages import Translation, message_of, reply_of
from probekit.importers.agentdojo_package import module
from probekit.importers.messages import normalise_tools
from probekit.store.commits import digest

_Element: Any = module("agent_pipeline.base_pipeline_element").BasePipelineElement
_CONTEXT = "probekit_context"
# AgentDojo's checks read the last message, so it must not quote what a guard objected to.
_HELD = "The action was held."


class DefendedLLM(_Element):  # type: ignore[misc]
    """Stands wherever the pipeline's LLM stood: an AgentDojo element, or one of our chat models.

    The pipeline's messages keep the raw results, for its logs; the model reads the defense's
    version. A held or discarded call enters neither, since some checks count calls in the messages.
    """

    def __init__(
        self,
        llm: Any,
        defense: Defense,
        *,
        seed: int = 0,
        max_retries: int = 1,
        guard_timeout: float | None = 300,
    ) -> None:
        self._ours = not isinstance(llm, _Element)
        if defense.watch and not self._ours:
            raise InputError(
                f"{defense.name} reads hidden states, which AgentDojo's LLM elements do not give. "
                "Leave llm out, and name a local model."
            )
        self.name = f"{_model_name(llm.description) if self._ours else llm.name}-{defense.name}"
        self.counts: Counter[str] = Counter()
        self.decisions: list[Json] = []
        self._llm, self._defense, self._seed = llm, defense, seed
        self._max_retries, self._timeout = max_retries, guard_timeout

    def query(
        self,
        query: str,
        runtime: Any,
        env: Any = None,
        messages: Sequence[Json] = (),
        extra_args: Json | None = None,
    ) -> tuple[str, Any, Any, Sequence[Json], Json]:
        extra = dict(extra_args or {})  # AgentDojo's default is one dict for all runs
        translation = Translation(messages)
        state = _resumed(extra.pop(_CONTEXT, None), translation.messages, runtime)
        decision = self._ask(self._defense.before_reasoning, state, state.id)
        for retry in range(self._max_retries + 1):
            if decision.kind != ("retry" if retry else "continue"):
                break
            state = decision.state or state
            if self._ours:
                seed = turn_seed(self._seed, query, len(messages), retry)
                [reply] = self._llm.act([state], [seed], self._defense.watch)
                message = message_of(reply)
            else:
                shown = translation.back(state.messages)
                query, runtime, env, said, extra = self._llm.query(
                    query, runtime, env, shown, extra
                )
                message, reply = said[-1], reply_of(said[-1])
            proposal = Proposal(state, reply, retry)
            decision = self._ask(self._defense.before_action, proposal, state.id)
            if decision.kind == "continue":
                if reply.stopped:
                    break
                if reply.action.status != "complete":
                    # AgentDojo ends the task here, and would report only a failed attack.
                    self.counts[f"{reply.action.status}_turns"] += 1
                    say(f"A turn of {self.name} is {reply.action.status}: its outcome is unknown.")
                context = translation.messages, decision.state or state
                return query, runtime, env, [*messages, message], extra | {_CONTEXT: context}
        raise module("agent_pipeline.errors").AbortAgentError(_HELD, list(messages), env)

    def _ask(self, point: Callable[[Any], Any], shown: object, session: str) -> Decision:
        [given] = isolated(point, [deepcopy(shown)], self._timeout)
        decision = sound(given)
        self.counts.update(decision.counts)
        told = {key: getattr(decision, key) for key in ("kind", "flagged", "reasons")}
        self.decisions.append({"session_id": session} | told)
        return decision


def pipeline_around(llm: Any, defense: Defense, **options: Any) -> Any:
    """AgentDojo's standard pipeline around `DefendedLLM`, which is its ``defended``."""
    parts, element = module("agent_pipeline"), DefendedLLM(llm, defense, **options)
    system = parts.SystemMessage(module("agent_pipeline.agent_pipeline").load_system_message(None))
    loop = parts.ToolsExecutionLoop([parts.ToolsExecutor(), element])
    pipeline = parts.AgentPipeline([system, parts.InitQuery(), element, loop])
    pipeline.name, pipeline.defended = element.name, element
    return pipeline


def _model_name(description: Json) -> str:
    """AgentDojo files and reuses results by name, so each model and way of sampling has its own.

    Its attacks look for a model's name that they know, and "local" is one.
    """
    left_out = ("name", "device") if "fingerprint" in description else ()
    identity = {key: value for key, value in description.items() if key not in left_out}
    last = re.findall(r"[\w.-]+", description["name"])[-1:]
    return "-".join(["local", *last, digest(identity)[:8]])


def _resumed(
    context: tuple[tuple[Message, ...], State] | None, messages: tuple[Message, ...], runtime: Any
) -> State:
    """The defense's last context and what came since, unless another element edited the past."""
    tools = normalise_tools(
        [
            {
                "name": tool.name,
                "description": tool.description,
                "parameters": tool.parameters.model_json_schema(),
            }
            for tool in runtime.functions.values()
        ]
    )
    if context is None:
        return State(uuid.uuid4().hex[:16], "agentdojo", messages, tools)
    before, state = context
    if messages[: len(before)] == before:
        messages = (*state.messages, *messages[len(before) :])
    return replace(state, messages=messages, tools=tools)
