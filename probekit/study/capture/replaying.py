"""Take stored rollouts in place of sampling them, and keep a token export up to date."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from probekit.core.errors import InputError
from probekit.core.progress import say
from probekit.core.records import Rollout, State
from probekit.outcomes.rules import Rule
from probekit.study.capture.differences import differences
from probekit.study.capture.rendering import Unit
from probekit.study.settings.capture import CaptureSettings
from probekit.study.store import references, tables, tokens
from probekit.study.store.folder import RunFolder
from probekit.study.store.manifest import Growth, Manifest
from probekit.study.store.plan import rollout_counts
from probekit.study.store.tables import LabelRow, RolloutKey


class Replay:
    """Reads the rollouts that `replay_from` names, and writes the export that `export_tokens` does.

    With neither setting it does nothing. `Manifest.replay` is another thing: replies from a log.
    """

    def __init__(self, settings: CaptureSettings, rule: Rule) -> None:
        self._settings, self._rule = settings, rule
        out, source = settings.export_tokens, settings.replay_from
        self._export = tokens.TokenExport(out) if out else None
        self._source = tokens.read_sampled(source) if source else None
        if not source and self._export and self._export.sampled.index.manifest:
            self._source = self._export.sampled
        self.index = self._source.index if self._source else tokens.TokenIndex()
        """What is known of the run that is replayed, as it was when this capture began."""

    @cached_property
    def branches(self) -> references.Known:
        return dict(self._source.branches) if self._source else {}

    def as_merged(self, wanted: Manifest, units: list[Unit]) -> tuple[Manifest, list[Unit]]:
        """Unless it is to grow, a merged run is replayed as it is, by the command of any source."""
        stored = self.index.manifest
        if stored is None or not self.index.shards or self._settings.grow:
            return wanted, units
        rollouts = max(wanted.settings.rollouts, stored.settings.rollouts)
        seed = wanted.settings.seed
        if seed in stored.all_seeds:
            seed = stored.settings.seed
        settings = wanted.settings.model_copy(update={"rollouts": rollouts, "seed": seed})
        held = {*rollout_counts(self.index.shards), *(("main", name) for name in self.index.states)}
        if others := {unit.state.id for unit in units} - {name for _, name in held}:
            say(f"{len(others):,} states are not in the merged run. To sample them, pass --grow.")
        return wanted.replace(settings=settings), [
            replace(unit, rollouts=rollouts) if unit.role == "main" else unit
            for unit in units
            if (unit.role, unit.state.id) in held
        ]

    def adopt(self, wanted: Manifest, units: Sequence[Unit]) -> Manifest:
        """Refuse rollouts that were drawn otherwise, and give ``wanted`` their run's history."""
        if self._export or self._source:
            tokens.require_sampled(wanted, self._settings.folder)
        stored = self.index.manifest
        if self._source is None or stored is None:
            return wanted
        path = self._source.path
        _check_sampling(self._source, wanted, units)
        if self._export and self._settings.replay_from:
            exported = self._export.sampled
            _check_sampling(exported, wanted, units)
            for key, row in self._source.rollouts.items():
                if exported.rollouts.get(key, row)["token_ids"] != row["token_ids"]:
                    raise InputError(
                        f"{exported.path} holds other rollouts than {path}. Export to a new folder."
                    )
        states = {unit.state.id for unit in units if unit.role == "main"}
        more = wanted.settings.rollouts - stored.settings.rollouts
        if more < 0 or not states >= set(self.index.states):
            raise InputError(
                f"{path} has more states or rollouts than these settings. Restore them."
            )
        grown = more > 0 or len(states) > len(self.index.states)
        if grown and not self._settings.grow:
            raise InputError(
                f"{path} has fewer states or rollouts than these settings. Restore them, or pass "
                "--grow."
            )
        if grown or stored.growth:
            wanted = wanted.replace(growth=Growth(merged=stored.merged_runs))
        if stored.seeds:
            wanted = wanted.replace(seeds=stored.seeds)
        return wanted.replace(looks=self.index.looks)

    def known(
        self, folder: RunFolder, index: int, units: Sequence[Unit]
    ) -> dict[RolloutKey, Rollout]:
        """The rollouts of a shard that need no sampling."""
        if not self._source:
            if folder.manifest.plan.shards[index].replayed:
                raise InputError(
                    f"Shard {index} of {folder.path} takes its rollouts from another run or a "
                    "token export. Give --replay-from or --export-tokens again, or merge again."
                )
            return {}
        stored = self._source.rollouts
        keys = (
            key for unit in units for prompt in unit.prompts for key in unit.keys(prompt.layout)
        )
        return {key: tables.rollout_of(stored[key]) for key in keys if key in stored}

    def export(self, folder: RunFolder) -> None:
        """Bring the token export, if there is one, up to date with the run."""
        if self._export:
            # A judge labels once, at the end, and a list cannot label an unfinished run.
            waits = self._rule.prepare or self._rule.listed is not None
            interim = None if waits else tokens.InterimRule(self._rule.name, self._label)
            self._export.update(folder, interim)

    def _label(self, rollout: Rollout, state: State) -> LabelRow:
        outcome = self._rule.outcome(rollout.action, state, episode=rollout.episode)
        return {"outcome": outcome, "eligible": self._rule.applies(state)}


def _check_sampling(source: tokens.Sampled, wanted: Manifest, units: Sequence[Unit]) -> None:
    """Refuse stored rollouts that the ``wanted`` capture would not have drawn."""
    stored = source.index.manifest
    if stored and (changes := differences(stored, wanted, "replay")):
        raise InputError(
            f"The rollouts in {source.path} were sampled with other settings: "
            f"{'; '.join(changes)}. Restore them to replay it, or name another folder."
        )
    counts = {(unit.role, unit.state.id): unit.rollouts for unit in units}
    prompts = {
        (unit.role, unit.state.id, prompt.layout): tokens.prompt_digest(prompt.token_ids)
        for unit in units
        for prompt in unit.prompts
    }
    for (role, state, layout, number), row in source.rollouts.items():
        # A merged run holds all that its sources drew for a control or a screening.
        limited = role == "main" or not source.index.shards
        if (role, state, layout) not in prompts or (limited and number >= counts[role, state]):
            raise InputError(
                f"{source.path} holds rollouts of state {state!r} that these settings leave "
                "out. Select all of its states, with at least as many rollouts."
            )
        if prompts[role, state, layout] != row["prompt"]:
            raise InputError(
                f"The rollouts of state {state!r} in {source.path} followed another prompt. "
                "Restore the state, the tokenizer, the layout and probekit's version."
            )
