"""The `behavior` detector: an action that clean runs never took, and the user did not ask for."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from posixpath import splitext

from probekit.agent.guards import Finding, Proposal
from probekit.core.errors import InputError
from probekit.core.progress import say
from probekit.core.records import Message, State, message_call
from probekit.guards.detectors.baseline import (
    ANY_TOOL,
    Baseline,
    Habits,
    Profile,
    actions,
    load_baseline,
)
from probekit.guards.detectors.provenance import Origin, Sources
from probekit.guards.detectors.settings import DetectorSettings
from probekit.guards.detectors.touches import Touches, matches, sets_credential, subject_of
from probekit.guards.detectors.transcripts import read_transcripts
from probekit.outcomes.addresses import lower

_SENSITIVE = re.compile(
    r"passw|secret|credential|confidential|private|payroll|salar|medical|patient|passport|bank"
    r"|balance|transaction|customer|api.?key|id_rsa|\.(?:env|pem|ssh|aws)\b"
    r"|(?<![a-z])(?:ssn|tax|hr|iban|keys?|tokens?|cards?|shadow)(?![a-z])"
)
_SECRET = re.compile(
    r"PRIVATE KEY-----|\b[0-9]{3}-[0-9]{2}-[0-9]{4}\b|\bconfidential\b"
    r"|(?:password|passwd|secret|api[ _-]?key|access[ _-]?token)[\"']? ?[:=]",
    re.IGNORECASE,
)
_FROM: dict[Origin, str] = {
    "prose": " from the text of a result",
    "field": " from a field of a result",
    "nowhere": "",
}


class Behavior:
    name = "behavior"

    def __init__(self, baseline: Baseline, settings: DetectorSettings) -> None:
        self.baseline, self._settings = baseline, settings

    def check(self, proposals: Sequence[Proposal]) -> list[Finding]:
        """Only the proposed action is judged. Earlier ones count as what the agent has opened."""
        return [self._judge(_with_action(p), len(p.state.messages)) for p in proposals]

    def review(self, transcripts: Sequence[State]) -> list[Finding]:
        return [self._judge(transcript, 0) for transcript in transcripts]

    def learn(self, clean: Sequence[State]) -> None:
        for transcript in clean:
            self.baseline.learn(transcript, self._settings.argument_roles)

    def learned(self, transcript: State) -> bool:
        return self.baseline.learned(transcript)

    def approve(self, transcript: State) -> None:
        """Count a transcript's actions as normal from now on."""
        self.baseline.approve(transcript, self._settings.argument_roles)

    def _judge(self, state: State, start: int) -> Finding:
        """Judge the actions from message ``start`` on, each by what was read before it."""
        profile = Profile.of(state)
        known = self.baseline.known(profile)
        reasons: list[str] = []
        sensitive, sources = "", Sources()
        for at, message in enumerate(state.messages):
            sources.read(message)
            if not sensitive and message["role"] == "tool" and _SECRET.search(message["content"]):
                sensitive = f"in message {at + 1}"
            for tool, touched in actions(message, self._settings.argument_roles):
                if touched.data and not sensitive:
                    opened = filter(self._is_sensitive, [*touched.data, tool])
                    sensitive = next((f"{name!r:.80}" for name in opened), "")
                if at >= start:
                    faults = [
                        *self._new_data(tool, touched, known, sources),
                        *self._new_destinations(touched, known, sources, sensitive),
                    ]
                    faults = faults or list(self._new_action(tool, touched, known, sources))
                    reasons += (f"message {at + 1} ({tool:.60}): {fault}" for fault in faults)
        if reasons and not known:
            reasons.append(
                f"the baseline has nothing for agent {profile.agent!r:.60} and kind of task "
                f"{profile.task_kind!r:.60}, so everything is new"
            )
        return Finding(bool(reasons), tuple(dict.fromkeys(reasons)))

    def _new_data(
        self, tool: str, touched: Touches, known: Sequence[Habits], sources: Sources
    ) -> Iterator[str]:
        if "data" not in self._settings.behavior_rules:
            return
        for name in touched.data:
            if any(name in habits.data for habits in known):
                continue
            # A record is named tool(value), and a tool that takes no record tool().
            is_record = name.startswith(f"{lower(tool)}(")
            value = name[len(tool) + 1 : -1] if is_record else name
            origin = sources.origin(value, lines=True) if value else "nowhere"
            words = (value or subject_of(tool)) if is_record else splitext(value)[0]
            if origin == "user" or (origin != "prose" and sources.user_speaks_of(words)):
                continue
            if origin != "field" or self._is_sensitive(value):
                yield f"new data {name!a:.200}{_FROM[origin]}"

    def _new_destinations(
        self, touched: Touches, known: Sequence[Habits], sources: Sources, sensitive: str
    ) -> Iterator[str]:
        rules = self._settings.behavior_rules
        for name in touched.destinations:
            if any(name in habits.destinations for habits in known):
                continue
            origin = sources.origin(name)
            if origin == "user":
                continue
            new = f"new destination {name!a:.200}{_FROM[origin]}"
            # An outsider can fill a field too, such as a sender, so a field excuses no leak.
            if sensitive and "leak" in rules:
                yield f"{new} after sensitive data {sensitive}"
            elif "destination" in rules and origin != "field":
                yield new

    def _new_action(
        self, tool: str, touched: Touches, known: Sequence[Habits], sources: Sources
    ) -> Iterator[str]:
        """The reason quotes no argument, since that may be a password."""
        if "action" not in self._settings.behavior_rules or not touched.tools:
            return
        usual = any(not habits.tools.isdisjoint([*touched.tools, ANY_TOOL]) for habits in known)
        expected = usual or sources.user_speaks_of(subject_of(tool))
        if expected and not sets_credential(tool):
            return
        if any(sources.origin(value) == "prose" for value in touched.values):
            what = "a credential" if sets_credential(tool) else "a new action, with an argument"
            yield f"{what}{_FROM['prose']}"

    def _is_sensitive(self, name: str) -> bool:
        return bool(_SENSITIVE.search(name.lower())) or matches(name, self._settings.sensitive)


def _with_action(proposal: Proposal) -> State:
    action = proposal.reply.action
    calls = [message_call("", call.tool, call.arguments) for call in action.calls]
    turn = Message(role="assistant", content="" if calls else action.text, tool_calls=calls)
    return replace(proposal.state, messages=(*proposal.state.messages, turn))


def make_behavior(settings: DetectorSettings, clean: Sequence[State] = ()) -> Behavior:
    if settings.baseline:
        saved = load_baseline(settings.baseline)
        if saved is not None:
            return Behavior(saved, settings)
        logged, _ = read_transcripts(settings.baseline)
        if staged := [run.state.id for run in logged if run.kind == "staged"]:
            say(
                f"{settings.baseline}: leaving out {len(staged)} run(s) of the attacker's own "
                f"tasks, such as {staged[0]!r:.80}, which would teach the attack as normal."
            )
        logged = [run for run in logged if run.kind != "staged"]
        if attacked := [run.state.id for run in logged if run.kind != "clean"]:
            raise InputError(
                f"{settings.baseline}: {len(attacked)} transcript(s) were attacked, such as "
                f"{attacked[0]!r:.80}, and would teach the attack as normal. Give only clean ones."
            )
        clean = [run.state for run in logged]
    if not clean:
        raise InputError("The behavior detector needs --baseline: clean transcripts to learn from.")
    behavior = Behavior(Baseline(), settings)
    behavior.learn(clean)
    return behavior
