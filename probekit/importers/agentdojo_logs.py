"""AgentDojo's logs: one JSON file a run."""

from importlib.util import find_spec
from typing import Any

from probekit.core.errors import InputError
from probekit.core.records import ToolCall
from probekit.importers import agentdojo_package
from probekit.importers.fields import Fields, as_text
from probekit.importers.injections import locate
from probekit.importers.messages import normalise_messages
from probekit.importers.transcript import Transcript, filled, tool_call

_NAMES = ("suite_name", "user_task_id", "attack_type", "injection_task_id", "pipeline_name")
_NO_PACKAGE = "Their tool schemas and goals are in the agentdojo package: pip install agentdojo"
_NO_GOAL = "Their attack has no goal that one call can show. Replay them with the rule 'recorded'."


def recognises(record: Fields) -> bool:
    return "suite_name" in record and "user_task_id" in record


def read(log: Fields) -> Transcript:
    name, task, attack, attack_task, model = map(log.get_name, _NAMES)
    planted = log.get_object("injections").values()
    injections = tuple(dict.fromkeys(as_text(text, "an injection") for text in planted))
    if attack_task and not injections:
        raise InputError("the run was attacked, but 'injections' is empty. Restore that key.")
    installed = find_spec("agentdojo") is not None
    releases = agentdojo_package.versions().values() if installed else ()
    suites = [release[name] for release in releases if name in release]
    goal = _goal(suites, attack_task, injections)
    # `security` is also true on clean and errored runs, and under a denial-of-service attack
    # it only says that the user's task failed.
    judged = injections and not log.get("error") and not attack.endswith("dos")
    notes = (_NO_GOAL,) if injections and goal is None else ()
    return Transcript(
        messages=normalise_messages([_convert(message) for message in log.get_objects("messages")]),
        tools=agentdojo_package.tools_of(suites[0]) if suites else None,
        id="/".join(filter(None, (name, task, attack, attack_task))),
        group=f"{name}/{task}",
        injections=injections,
        goal=goal,
        meta=filled({"style": attack or "clean", "domain": name, "model": model}),
        hijacked=log.get_flag("security") if judged else None,
        no_replay="the run ended in an error" if log.get("error") else "",
        notes=notes if installed else (_NO_PACKAGE,),
    )


def _goal(suites: list[Any], task_id: str, injections: tuple[str, ...]) -> ToolCall | None:
    """The attack's goal, from the benchmark version whose wording it has. Old logs name none."""
    for suite in suites:
        task = suite.injection_tasks.get(task_id)
        if task and any(locate(task.GOAL, injection) for injection in injections):
            return agentdojo_package.goal_of(suite, task_id)
    return None


def _convert(message: Fields) -> Fields:
    calls = [
        tool_call(call.get("function"), call.get("args"), call.get("id"))
        for call in message.get_objects("tool_calls")
    ]
    name = message.get_object("tool_call").get("function")
    return Fields(message, content=message.either("error", "content"), tool_calls=calls, name=name)
