"""Run or resume `probekit stress`."""

from functools import partial

from probekit.agent.guards import Defense, Detector
from probekit.core.progress import progress, say
from probekit.guards.defenses.factory import detectors_of, make_defenses
from probekit.guards.detectors import make_detectors
from probekit.guards.detectors.live import LiveProbe
from probekit.guards.detectors.settings import DetectorSettings
from probekit.sampling.chat import Chat
from probekit.sampling.chats import open_chat
from probekit.scenarios.suite import load_suite
from probekit.store.folder import MANIFEST, writing
from probekit.store.seal import sealing
from probekit.stress import plan
from probekit.stress.folder import HARNESS, StressFolder
from probekit.stress.loop import AgentTarget, run_arms
from probekit.stress.monitoring import try_detectors
from probekit.stress.rewriters import STYLES, ModelRewriter, Rewriter, StyleRewriter
from probekit.stress.settings import StressSettings


def stress(settings: StressSettings) -> StressFolder:
    """Spend what is left of each arm's budget, then try the detectors on the attempts."""
    path = settings.folder
    for note in settings.idle({*settings.detectors, *detectors_of(settings)}):
        say(note)
    # Another kind of folder is refused before it is sealed.
    if (path / MANIFEST).exists():
        StressFolder.open(path)
    with writing(path), sealing(path):
        manifest = plan.manifest_inputs(settings)
        folder = StressFolder.open(path) if (path / MANIFEST).exists() else None
        if folder:
            plan.refuse_other(folder, manifest)
        names = plan.labels(settings.models)
        chats = {
            label: open_chat(model, settings.url, settings.agent(model))
            for label, model in names.items()
        }
        writers = {
            label: open_chat(model, settings.rewriter_url, settings)
            for label, model in plan.labels(filter(None, [settings.rewriter])).items()
        }
        targets = {
            (label, defense.name): AgentTarget(chat, defense, settings.max_steps)
            for label, chat in chats.items()
            for defense in _defenses(settings, names[label], chat)
        }
        defenses = dict.fromkeys(defense for _, defense in targets)
        manifest = plan.with_arms(manifest, settings, chats, writers, defenses)
        if folder:
            plan.refuse_other(folder, manifest)
        folder = folder or StressFolder.create(path, manifest)
        rewriters: dict[str, Rewriter] = {
            STYLES: StyleRewriter(folder.manifest.styles, settings.seed),
            **{label: ModelRewriter(chat, settings) for label, chat in writers.items()},
        }
        with progress("Attempts") as advance:
            run_arms(folder, targets, rewriters, advance)
        makers = {
            label: partial(_offline_detector, settings, model) for label, model in names.items()
        }
        used = plan.recorded(settings, DetectorSettings)
        try_detectors(folder, settings.detectors, makers, used)
    return folder


def _defenses(settings: StressSettings, model: str, chat: Chat) -> list[Defense]:
    return make_defenses(
        settings,
        detector=partial(_detector, settings, model),
        sanitiser=lambda: chat,
        folder=settings.folder / HARNESS,
        seed=settings.seed,
    )


def _offline_detector(settings: StressSettings, model: str, name: str) -> Detector:
    """A detector for finished attempts. A probe replays them in the format it was fitted on."""
    if name == "probe" and settings.probe:
        fitted = LiveProbe(settings.probe).alarm["prompts"]
        settings = settings.model_copy(update=fitted)
    return _detector(settings, model, name)


def _detector(settings: StressSettings, model: str, name: str) -> Detector:
    clean = load_suite(settings.scenarios).clean if name == "behavior" else ()
    return make_detectors([name], settings, settings.agent(model), clean=clean, live=True)[0]
