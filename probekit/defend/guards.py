"""The models, detectors and defenses of a comparison, each made once."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from probekit.agent.clock import Clock
from probekit.agent.guards import Detector
from probekit.agent.remembered import Observing, Remembered
from probekit.core.records import Json, State
from probekit.defend.settings import DefendSettings
from probekit.guards.defenses.factory import make_defenses
from probekit.guards.detectors import make_detectors
from probekit.guards.detectors.attribution import Attribution
from probekit.guards.detectors.baseline import Baseline
from probekit.guards.detectors.behavior import Behavior
from probekit.sampling.chats import open_chat
from probekit.store.commits import digest, digest_of_files


class Guards:
    """A comparison's models, detectors and defenses, built early so that bad settings fail fast."""

    def __init__(self, settings: DefendSettings) -> None:
        self._settings, self.clock = settings, Clock()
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
            sanitiser=lambda: self._chat("sanitiser", settings.sanitiser_model),
            folder=settings.folder / "harness",
            seed=settings.seed,
        )
        agent = open_chat(settings.model, settings.url, settings)
        self.chats["agent"] = Remembered(agent, self.clock)
        probe = cast(Any, self.detectors.get("probe"))
        self.learned: Callable[[State], bool] = probe.learned if probe else lambda _: False
        self.watch = None if probe is None else Observing(probe.watch)
        agent.act([], [], self.watch)  # a probe of another model is refused here

    @property
    def description(self) -> Json:
        """What decides the results, beside the settings and the states."""
        settings = self._settings
        files = {name: getattr(settings, name) for name in ("probe", "baseline", "keywords")}
        code = [name.rpartition(":")[0] for name in (*settings.defenses, settings.layout)]
        return {
            "models": {role: chat.description for role, chat in sorted(self.chats.items())},
            "on_cpu": not settings.provider_url
            and all(chat.description.get("device") == "cpu" for chat in self.chats.values()),
            "defenses": [defense.name for defense in self.defenses],
            "detectors": list(self.detectors),
            "files": {name: _checksum(path) for name, path in files.items() if path}
            | {"code": digest([_checksum(Path(name)) for name in code if name])},
        }

    def _detector(self, name: str) -> Detector:
        settings = self._settings
        if name in self.detectors:
            return self.detectors[name]
        if name == Attribution.name:
            self.detectors[name] = Attribution(self._chat("proxy", settings.proxy_model), settings)
        elif name == Behavior.name and not settings.baseline:
            self.detectors[name] = self.learner = Behavior(Baseline(), settings)
        else:
            [self.detectors[name]] = make_detectors([name], settings, settings, live=True)
        return self.detectors[name]

    def _chat(self, role: str, model: str | None) -> Remembered:
        settings = self._settings
        url = getattr(settings, f"{role}_url") if model else settings.url
        self.chats[role] = Remembered(open_chat(model or settings.model, url, settings), self.clock)
        return self.chats[role]


def _checksum(path: Path) -> str:
    """A module's name is no path, and counts as a folder with no files."""
    return (digest_of_files(path) if path.exists() else digest([]))[:16]
