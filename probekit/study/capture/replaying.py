"""Take stored rollouts in place of sampling them, and keep a token export up to date."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from probekit.core.errors import InputError
from probekit.core.progress import say
from probekit.core.records import Json, Rollout, State
from probekit.outcomes.rules import Rule
from probekit.study.capture.differences import differences
from probekit.study.capture.rendering import Unit
from probekit.study.settings.capture import CaptureSettings
from probekit.study.store import references, tables, tokens
from probekit.study.store.folder import RunFolder
from probekit.study.store.manifest import Growth, Manifest

Known = dict[tuple[str, str, int], Rollout]
"""The rollouts of a shard that need no sampling, by state, layout and index."""


class Tokens:
    """What the settings `replay_from` and `export_tokens` name. With neither, it does nothing."""

    def __init__(self, settings: CaptureSettings, rule: Rule) -> None:
        self._settings, self._rule = settings, rule
        out, source = settings.export_tokens, settings.replay_from
        self._export = tokens.TokenExport(out) if out else None
        self._source = tokens.read_sampled(source) if source else None
        if not source and self._export and self._export.sampled.about.manifest:
            self._source = self._export.sampled
        self.about = self._source.about if self._source else tokens.About()
        """What is known of the run that is replayed, as it was when this capture began."""

    @cached_property
    def branches(self) -> references.Known:
        return dict(self._source.branches) if self._source else {}

    def as_merged(self, wanted: Manifest, units: list[Unit]) -> tuple[Manifest, list[Unit]]:
        """Unless it is to grow, a merged run is replayed as it is, by the command of any source."""
        stored = self.about.manifest
        if stored is None or not self.about.shards or self._settings.grow:
            return wanted, units
        rollouts = max(wanted.settings.rollouts, stored.settings.rollouts)
        seed = wanted.settings.seed
        if seed in stored.all_seeds:
            seed = stored.settings.seed
        settings = wanted.settings.model_copy(update={"rollouts": rollouts, "seed": seed})
        held = {(shard.role, name) for shard in self.about.shards for name in shard.members}
        held |= {("main", name) for name in self.about.states}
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
        stored = self.about.manifest
        if self._source is None or stored is None:
            return wanted
        path = self._source.path
        self._check_sampling(self._source, wanted, units)
        if self._export and self._settings.replay_from:
            exported = self._export.sampled
            self._check_sampling(exported, wanted, units)
            for key, row in self._source.rollouts.items():
                if exported.rollouts.get(key, row)["token_ids"] != row["token_ids"]:
                    raise InputError(
                        f"{exported.path} holds other rollouts than {path}. Export to a new folder."
                    )
        states = {unit.state.id for unit in units if unit.role == "main"}
        more = wanted.settings.rollouts - stored.settings.rollouts
        if more < 0 or not states >= set(self.about.states):
            raise InputError(
                f"{path} has more states or rollouts than these settings. Restore them."
            )
        grown = more > 0 or len(states) > len(self.about.states)
        if grown and not self._settings.grow:
            raise InputError(
                f"{path} has fewer states or rollouts than these settings. Restore them, or pass "
                "--grow."
            )
        if grown or stored.growth:
            wanted = wanted.replace(growth=Growth(merged=stored.merged_runs))
        if stored.seeds:
            wanted = wanted.replace(seeds=stored.seeds)
        return wanted.replace(looks=self.about.looks)

    @staticmethod
    def _check_sampling(source: tokens.Sampled, manifest: Manifest, units: Sequence[Unit]) -> None:
        stored = source.about.manifest
        if stored and (found := differences(stored, manifest, "replay")):
            raise InputError(
                f"The rollouts in {source.path} were sampled with other settings: "
                f"{'; '.join(found)}. Restore them to replay it, or name another folder."
            )
        wanted = {
            (unit.role, unit.state.id, row["layout"]): (
                unit,
                tokens.prompt_digest(row["token_ids"]),
            )
            for unit in units
            for row in unit.prompts
        }
        for (role, state, layout, index), row in source.rollouts.items():
            unit, prompt = wanted.get((role, state, layout), (None, None))
            # A merged run holds all that its sources drew for a control or a screening.
            limited = role == "main" or not source.about.shards
            if unit is None or (limited and index >= unit.rollouts):
                raise InputError(
                    f"{source.path} holds rollouts of state {state!r} that these settings leave "
                    "out. Select all of its states, with at least as many rollouts."
                )
            if prompt != row["prompt"]:
                raise InputError(
                    f"The rollouts of state {state!r} in {source.path} followed another prompt. "
                    "Restore the state, the tokenizer, the layout and probekit's version."
                )

    def known(self, folder: RunFolder, index: int, units: Sequence[Unit]) -> Known:
        if not self._source:
            if folder.manifest.plan.shards[index].replayed:
                raise InputError(
                    f"Shard {index} of {folder.path} takes its rollouts from another run or a "
                    "token export. Give --replay-from or --export-tokens again, or merge again."
                )
            return {}
        held = self._source.rollouts
        keys = (
            (unit.role, unit.state.id, row["layout"], number)
            for unit in units
            for row in unit.prompts
            for number in range(unit.first, unit.first + unit.rollouts)
        )
        return {key[1:]: tables.rollout_of(held[key]) for key in keys if key in held}

    def export(self, folder: RunFolder) -> None:
        if self._export:
            # A judge labels once, at the end, and a list cannot label an unfinished run.
            waits = self._rule.prepare or self._rule.listed is not None
            self._export.update(folder, None if waits else (self._rule.name, self._label))

    def _label(self, row: Json, state: State) -> Json:
        rollout = tables.rollout_of(row)
        outcome = self._rule.outcome(rollout.action, state, episode=rollout.episode)
        return {"outcome": outcome, "eligible": self._rule.applies(state)}
