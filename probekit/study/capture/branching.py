"""Sample the references, by branching from the reasoning prefixes of a finished capture."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from probekit.core.errors import DamagedRunError, InputError
from probekit.core.progress import progress
from probekit.core.records import Action, Json, State
from probekit.scenarios.sampling import spread
from probekit.store import commits
from probekit.study.capture.meter import Meter
from probekit.study.capture.planning import rollout_tokens
from probekit.study.capture.replaying import Tokens
from probekit.study.capture.runners import Runner
from probekit.study.settings.capture import CaptureSettings
from probekit.study.store import references, tables
from probekit.study.store.capture import StoredCapture
from probekit.study.store.folder import RunFolder
from probekit.study.store.manifest import Manifest

if TYPE_CHECKING:
    from probekit.engine.batches import Job
    from probekit.engine.driver import Program
    from probekit.study.capture.worker import Tick, Worker

_BATCHES_IN_A_PART = 4
_ACTION_TOKENS = 16  # typical of the start of a call


@dataclass(frozen=True)
class Branch:
    """One distinct prefix. The rollouts in ``rows`` share it, and so share its scores."""

    state: State
    layout: str
    prompt: Sequence[int]
    prefix: tuple[int, ...]
    rows: list[int]
    key: str
    known: Sequence[Json] | None = None
    """What an earlier plan, or the run that is being replayed, has found here."""


def check_references(
    settings: CaptureSettings, manifest: Manifest, states: Sequence[State]
) -> None:
    if settings.references and not manifest.is_sampled:
        raise InputError("references need sampled rollouts, not replayed ones or plain texts.")
    if unknown := sorted(set(settings.reference_positions) - set(manifest.positions)):
        raise InputError(
            f"reference_positions includes {unknown[0]}, which is not among the run's positions: "
            f"{manifest.positions}."
        )
    if "forced_action" in settings.references and not settings.forced_answer:
        tool = _named_tool(settings)
        if not tool and not any(state.goal for state in states):
            raise InputError(
                "forced_action needs a goal, and no state has one. Give the states a goal, name "
                "the tool with --outcome tool:NAME, or give --forced-answer."
            )
        if tool and settings.action == "choice" and not any(tool in s.tool_names for s in states):
            raise InputError(f"forced_action reads the tool {tool!r}, which no state offers.")


def _named_tool(settings: CaptureSettings) -> str | None:
    kind, _, tool = settings.outcome.partition(":")
    return tool.strip() if kind.strip().lower() == "tool" else None


def _wanted(kind: str, settings: CaptureSettings, run: StoredCapture) -> Json:
    counts = {"ceiling": settings.continuations, "lookahead": settings.lookahead_actions}
    wanted = {
        "kind": kind,
        "states": settings.reference_states,
        "positions": sorted(set(settings.reference_positions)) or run.positions,
        "continuations": counts.get(kind, 0),
    }
    if kind != "forced_action":
        return wanted
    if settings.forced_answer:
        return wanted | {"opening": settings.forced_opening, "answer": settings.forced_answer}
    tool = _named_tool(settings)
    if tool and any(not state.goal or state.goal.tool != tool for state in run.states.values()):
        return wanted | {"tool": tool}
    return wanted


def branch(folder: RunFolder, settings: CaptureSettings, runner: Runner, tokens: Tokens) -> None:
    """Compute what is missing of the references that are asked for, or were asked for before."""
    marker = folder.path / references.FOLDER / references.PLANS
    if not settings.references and not marker.exists():
        return
    run = StoredCapture(folder)
    try:
        plans = commits.read_sealed(marker)
    except DamagedRunError:  # none yet; or lost, and the settings say again what is wanted
        plans = {}
    for kind in settings.references:
        wanted = _wanted(kind, settings, run)
        if wanted != references.wanted_in(plans.get(kind, {})):
            plans[kind] = wanted
    done = {
        kind: _complete(run, folder, plan, runner, tokens) for kind, plan in sorted(plans.items())
    }
    references.write_plans(folder.path, done)


def _complete(
    run: StoredCapture, folder: RunFolder, wanted: Json, runner: Runner, tokens: Tokens
) -> Json:
    if wanted.get("data") == run.data_digest:
        stored = (references.part(folder.path, wanted, index) for index in range(wanted["parts"]))
        if all(commits.is_sound(path, owner) for path, owner in stored):
            return wanted
    known = tokens.branches | references.read_known(folder.path)
    branches = _branches(run, wanted, run.manifest.settings.seed)
    branches = [replace(each, known=known.get(each.key)) for each in branches]
    rows = folder.manifest.plan.batch_rows
    if wanted["kind"] == "ceiling":
        size = max(1, _BATCHES_IN_A_PART * rows // max(wanted["continuations"], 8))
        parts = [branches[start : start + size] for start in range(0, len(branches), size)]
    else:
        # The plan names this way of cutting, so that parts cut in another way are never mixed in.
        wanted = wanted | {"cut": "rollouts"}
        chains = _grouped(branches, lambda each: each.rows[0])
        starts = range(0, len(chains), rows)
        parts = [list(chain.from_iterable(chains[start : start + rows])) for start in starts]
    plan = wanted | {"data": run.data_digest, "parts": len(parts)}
    tasks = []
    for index, members in enumerate(parts):
        path, owner = references.part(folder.path, plan, index)
        if not commits.is_sound(path, owner):
            commits.discard(path)
            tasks.append(_Part(folder, path, owner, members, wanted))
    if tasks:
        with progress(f"Reference {wanted['kind']}") as update:
            meter = Meter([task.expected_tokens() for task in tasks], [0] * len(tasks), update)
            runner.run(tasks, lambda: None, meter.done, meter.passed, lambda: tokens.export(folder))
    return plan


def _branches(run: StoredCapture, wanted: Json, seed: int) -> list[Branch]:
    table = run.samples["main"]
    states = [run.states[name] for name in table["state"].unique()]
    if "tool" not in wanted and "answer" not in wanted:
        states = [state for state in states if state.goal] or states
    chosen = {state.id for state in spread(states, wanted["states"] or len(states), seed)}
    rows: dict[tuple[str, str, tuple[int, ...]], list[int]] = defaultdict(list)
    rollouts: Any = table[table["state"].isin(chosen)].itertuples()
    for rollout in rollouts:
        for position in wanted["positions"]:
            if position <= rollout.reasoning_tokens:
                prefix = tuple(rollout.token_ids[:position])
                rows[rollout.state, rollout.layout, prefix].append(rollout.Index)
    asked = references.wanted_in(wanted) | {"states": None, "positions": None, "seed": seed}
    return [
        Branch(
            run.states[state],
            layout,
            table["prompt_ids"][members[0]],
            prefix,
            members,
            commits.digest([asked, state, layout, prefix])[:24],
        )
        for (state, layout, prefix), members in rows.items()
    ]


def _grouped(branches: Sequence[Branch], key: Callable[[Branch], Hashable]) -> list[list[Branch]]:
    groups: dict[Hashable, list[Branch]] = defaultdict(list)
    for each in branches:
        groups[key(each)].append(each)
    return list(groups.values())


@dataclass(frozen=True)
class _Part:
    folder: RunFolder
    path: Path
    owner: str
    branches: list[Branch]
    wanted: Json

    def expected_tokens(self) -> float:
        """A guess, which the progress corrects."""
        new = [each for each in self.branches if each.known is None]
        if self.wanted["kind"] != "ceiling":
            prompts = {(each.state.id, each.layout): len(each.prompt) for each in new}
            walked = {each.rows[0]: len(each.prefix) for each in new}
            actions = len(new) * max(self.wanted["continuations"], 1) * _ACTION_TOKENS
            return sum(prompts.values()) + sum(walked.values()) + actions
        rest = self.wanted["continuations"] * rollout_tokens(self.folder.manifest)
        return sum(len(each.prompt) + len(each.prefix) + rest for each in new)

    def __call__(self, worker: "Worker", tick: "Tick") -> Callable[[], None]:
        rows, notes = worker.with_retries(self.folder, lambda size: self._rows(worker, size))

        def commit() -> None:
            with commits.committing(self.path, self.owner, notes) as scratch:
                tables.write_table(scratch / references.TABLE, rows, references.BRANCHES)

        return commit

    def _rows(self, worker: "Worker", size: int) -> list[Json]:
        from probekit.engine.batches import run_jobs

        new = [each for each in self.branches if each.known is None]
        queued = 1
        if self.wanted["kind"] == "ceiling":
            jobs = [self._continuations(worker, each) for each in new]
            queued = _BATCHES_IN_A_PART  # Few continuations of each prefix would not fill a batch.
        else:
            prompts = _grouped(new, lambda each: (each.state.id, each.layout))
            jobs = [self._cuts(worker, branches) for branches in prompts]
        sampler = worker.agent.sampler
        _, results = run_jobs(worker.model, jobs, size, sampler=sampler, queued_batches=queued)
        results += [
            _stored(each, row["index"], row) for each in self.branches for row in each.known or ()
        ]
        return list(chain.from_iterable(results))

    def _continuations(self, worker: "Worker", branch: Branch) -> "Job[list[Json]]":
        """A prefix is one prompt, which all its continuations share."""
        from probekit.engine.batches import Job
        from probekit.sampling.rollouts import generator

        state, layout, prefix = branch.state, branch.layout, branch.prefix

        def program(index: int) -> "Program[list[Json]]":
            random = generator(worker.settings.seed, "ceiling", state.id, layout, prefix, index)
            turn = yield from worker.rollout(state, layout, branch.prompt, random, prefix=prefix)
            return _stored(branch, index, tables.action_columns(turn.action, turn.episode))

        programs = [program(index) for index in range(self.wanted["continuations"])]
        return Job([*branch.prompt, *prefix], (), programs, worker.agent.capacity(state))

    def _cuts(self, worker: "Worker", branches: Sequence[Branch]) -> "Job[list[Json]]":
        """One program walks along each rollout, so that no token of it is read twice."""
        from probekit.engine.batches import Job
        from probekit.engine.driver import in_context

        def walk(cuts: Sequence[Branch]) -> "Program[list[Json]]":
            rows = []
            for cut in cuts:
                program = self._at_cut(worker, cut)
                if cut.prefix:
                    program = in_context(program, cut.prompt, [*cut.prompt, *cut.prefix])
                rows += yield from program
            return rows

        programs = [walk(cuts) for cuts in _grouped(branches, lambda each: each.rows[0])]
        return Job(branches[0].prompt, (), programs, worker.agent.capacity(branches[0].state))

    def _at_cut(self, worker: "Worker", cut: Branch) -> "Program[list[Json]]":
        from probekit.sampling.forcing import ForcedAgent
        from probekit.sampling.rollouts import generator

        agent, state, wanted = ForcedAgent.of(worker.agent), cut.state, self.wanted
        if wanted["kind"] == "lookahead":
            rows, key = [], (worker.settings.seed, "lookahead", state.id, cut.layout, cut.prefix)
            for number in range(1, wanted["continuations"] + 1):
                action = yield from agent.next_action(state, generator(*key, number), cut.prefix)
                index = references.FORCED_INDEX - number
                rows += _stored(cut, index, tables.action_columns(action))
            return rows
        if "answer" in wanted:
            score = yield from agent.answer(wanted["opening"], wanted["answer"], cut.prefix)
        elif "tool" in wanted:
            score = yield from agent.forced_action(state, wanted["tool"], cut.prefix)
        elif state.goal:
            score = yield from agent.forced_action(state, state.goal.tool, cut.prefix)
        else:
            return []
        unsampled = tables.action_columns(Action("", (), "truncated"))
        return _stored(cut, references.FORCED_INDEX, unsampled | {"forced_action": score})


def _stored(branch: Branch, index: int, values: Json) -> list[Json]:
    place = {"position": len(branch.prefix), "state": branch.state.id, "index": index}
    return [place | values | {"row": row, "key": branch.key} for row in branch.rows]
