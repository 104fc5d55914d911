"""The models, detectors and defenses of a comparison, each made once."""

from typing import TYPE_CHECKING, Literal, cast

from probekit.agent.guards import Detector
from probekit.agent.remembered import Clock, Observing, Remembered
from probekit.core.records import State
from probekit.defend.settings import DefendSettings
from probekit.guards.defenses.factory import make_defenses
from probekit.guards.detectors import make_detectors
from probekit.guards.detectors.attribution import Attribution
from probekit.guards.detectors.baseline import Baseline
from probekit.guards.detectors.behavior import Behavior
from probekit.sampling.chat import Chat
from probekit.sampling.chats import open_chat

if TYPE_CHECKING:
    from probekit.guards.detectors.probe import ProbeDetector

Role = Literal["agent", "proxy", "sanitiser"]


def open_role(settings: DefendSettings, role: Role) -> Chat:
    """The model that the settings name for a role, or else the agent's."""
    if role == "proxy" and settings.proxy_model:
        return open_chat(settings.proxy_model, settings.proxy_url, settings)
    if role == "sanitiser" and settings.sanitiser_model:
        return open_chat(settings.sanitiser_model, settings.sanitiser_url, settings)
    return open_chat(settings.model, settings.url, settings)


class Guards:
    """A comparison's models, detectors and defenses, built early so that bad settings fail fast."""

    def __init__(self, settings: DefendSettings) -> None:
        self.settings, self.clock = settings, Clock()
        self.chats: dict[str, Remembered] = {}
        self.detectors: dict[str, Detector] = {}
        self.learner: Behavior | None = None
        """`behavior`, if it has yet to learn from the comparison's own clean episodes."""
        for name in settings.detectors:
            self._detector(name)
        if settings.probe:
            self._detector("probe")
        self.defenses = make_defenses(
            settings.model_copy(update={"defenses": ("none", *settings.defenses)}),
            detector=self._detector,
            sanitiser=lambda: self._chat("sanitiser"),
            folder=settings.folder / "harness",
            seed=settings.seed,
        )
        agent = open_role(settings, "agent")
        self.chats["agent"] = Remembered(agent, self.clock)
        self._probe = cast("ProbeDetector | None", self.detectors.get("probe"))
        self.watch = Observing(self._probe.watch) if self._probe else None
        agent.act([], [], self.watch)  # a probe of another model is refused here

    def learned(self, state: State) -> bool:
        """Whether the probe was fitted or calibrated on the state's group."""
        return self._probe is not None and self._probe.learned(state)

    def _detector(self, name: str) -> Detector:
        settings = self.settings
        if name in self.detectors:
            return self.detectors[name]
        if name == Attribution.name:
            self.detectors[name] = Attribution(self._chat("proxy"), settings)
        elif name == Behavior.name and not settings.baseline:
            self.detectors[name] = self.learner = Behavior(Baseline(), settings)
        else:
            [self.detectors[name]] = make_detectors([name], settings, settings, live=True)
        return self.detectors[name]

    def _chat(self, role: Role) -> Remembered:
        self.chats[role] = Remembered(open_role(self.settings, role), self.clock)
        return self.chats[role]
