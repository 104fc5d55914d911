"""Any defense as an element of an AgentDojo pipeline. Importing this needs ``agentdojo``."""

import re
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from probekit.agent.guards import Decision, Defense, Proposal
from probekit.agent.loop import consult, turn_seed
from probekit.core.errors import InputError
from probekit.core.progress import say
from probekit.core.records import Action, Json, Message, State
from probekit.importers.agentdojo_package import as_call, module
from probekit.importers.messages import calls_in, normalise_messages, normalise_tools
from probekit.importers.parts import split_reasoning
from probekit.importers.transcript import tool_call
from probekit.sampling.chat import Reply
from probekit.store.commits import digest

if TYPE_CHECKING:
    from agentdojo.types import ChatMessage, TextContentBlock

T = TypeVar("T")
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
        messages: Sequence["ChatMessage"] = (),
        extra_args: Json | None = None,
    ) -> tuple[str, Any, Any, Sequence["ChatMessage"], Json]:
        extra = dict(extra_args or {})  # AgentDojo's default is one dict for all runs
        translation = _Translation(messages)
        state = _resumed(extra.pop(_CONTEXT, None), translation.messages, runtime)
        decision = self._ask(self._defense.before_reasoning, state, state.id)
        for retry in range(self._max_retries + 1):
            # The first attempt needs leave to reason, and each later one a request to retry.
            if decision.kind != ("retry" if retry else "continue"):
                break
            state = decision.state or state
            if self._ours:
                seed = turn_seed(self._seed, query, len(messages), retry)
                [reply] = self._llm.act([state], [seed], self._defense.watch)
                message = _message_of(reply)
            else:
                shown = translation.back(state.messages)
                query, runtime, env, said, extra = self._llm.query(
                    query, runtime, env, shown, extra
                )
                message, reply = said[-1], _reply_of(said[-1])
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

    def _ask(
        self, guard: Callable[[Sequence[T]], Sequence[Decision]], shown: T, session: str
    ) -> Decision:
        [decision] = consult(guard, [shown], self._timeout)
        self.counts.update(decision.counts)
        logged = {"kind": decision.kind, "flagged": decision.flagged, "reasons": decision.reasons}
        self.decisions.append({"session_id": session} | logged)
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


class _Translation:
    """AgentDojo's messages in `State`'s shape, and a defense's edits of them back in AgentDojo's.

    A message that no defense edited goes back as it came, with its ids and signed thinking.
    """

    def __init__(self, raw: Sequence["ChatMessage"]) -> None:
        self.messages = normalise_messages([_plain(message) for message in raw])
        pairs = list(zip(self.messages, raw, strict=True))
        self._unedited = {digest(ours): theirs for ours, theirs in pairs}
        self._failed = {ours["tool_call_id"] for ours, theirs in pairs if theirs.get("error")}
        ids = (call["id"] for call in calls_in(self.messages))
        calls = (call for message in raw for call in message.get("tool_calls") or ())
        self._calls = dict(zip(ids, calls, strict=True))

    def back(self, messages: Sequence[Message]) -> list["ChatMessage"]:
        return [
            self._unedited.get(digest(message)) or self._edited(message) for message in messages
        ]

    def _edited(self, message: Message) -> "ChatMessage":
        """Thinking is left out: its signature would not fit an edited turn."""
        text = str(message["content"])
        edited: "ChatMessage" = {"role": message["role"], "content": _blocks(text)}
        if message["role"] == "tool":
            call = self._calls[message["tool_call_id"]]
            error = text if message["tool_call_id"] in self._failed else None
            return edited | {"tool_call": call, "tool_call_id": call.id, "error": error}
        if message["role"] == "assistant":
            calls = [self._calls[call["id"]] for call in calls_in([message])]
            return edited | {
                "content": _blocks(text) if text else None,
                "tool_calls": calls or None,
            }
        return edited


def _reply_of(message: "ChatMessage") -> Reply:
    """Text beside a call is reasoning. Text with no call is the answer."""
    parts = _plain(message)
    text, thought = parts["content"] or "", parts.get("reasoning_content", "")
    calls = tuple(map(as_call, message.get("tool_calls") or ()))
    if calls:
        return Reply("\n".join(filter(None, (thought, text))), Action("", calls))
    return Reply(thought, Action(text))


def _message_of(reply: Reply) -> "ChatMessage":
    """A turn that was cut off or malformed calls nothing and says nothing."""
    action, make = reply.action, module("functions_runtime").FunctionCall
    if action.status != "complete":
        return {"role": "assistant", "content": _blocks(""), "tool_calls": None}
    calls = [make(function=call.tool, args=dict(call.arguments)) for call in action.calls]
    beside = reply.reasoning if reply.content is None else reply.content
    text = beside if calls else action.text
    return {"role": "assistant", "content": _blocks(text), "tool_calls": calls or None}


def _plain(message: "ChatMessage") -> Json:
    calls: Sequence[Any] = message.get("tool_calls") or ()
    return split_reasoning(message.get("error") or message["content"]) | {
        "role": message["role"],
        "tool_calls": [tool_call(c.function, dict(as_call(c).arguments), c.id) for c in calls],
        "tool_call_id": message.get("tool_call_id"),
    }


def _blocks(text: str) -> list["TextContentBlock"]:
    return [{"type": "text", "content": text}]
