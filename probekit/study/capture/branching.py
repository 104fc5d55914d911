"""Compute the references, by branching from the reasoning prefixes of a finished capture.

A reference asks the model itself what follows a prefix: `ceiling` samples whole continuations,
`lookahead` samples an action at once, and `forced_action` scores the goal's tool at once.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, starmap
from pathlib import Path

from probekit.core.errors import DamagedRunError
from probekit.core.progress import progress
from probekit.core.records import Action, Sequel, State
from probekit.engine.programs import Program, in_context
from probekit.engine.scheduler import Job, run_jobs
from probekit.sampling.rollouts import generator
from probekit.scenarios.sampling import spread
from probekit.store import commits
from probekit.study.capture.meter import Meter
from probekit.study.capture.planning import rollout_tokens
from probekit.study.capture.replaying import Replay
from probekit.study.capture.resolving import named_tool
from probekit.study.capture.runners import Runner
from probekit.study.capture.worker import Tick, Worker
from probekit.study.settings.capture import CaptureSettings
from probekit.study.store import references, tables
from probekit.study.store.folder import RunFolder
from probekit.study.store.reader import StoredRun
from probekit.study.store.references import FORCED_INDEX, BranchRow, ReferencePlan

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
    known: Sequence[BranchRow] | None
    """What an earlier plan, or the run that is being replayed, has found here."""

    def stored(
        self, index: int, action: Action, episode: Sequel | None = None, score: float | None = None
    ) -> list[BranchRow]:
        """One continuation or forced score, as a row for each rollout that shares the prefix."""
        return [
            BranchRow(
                row=row,
                position=len(self.prefix),
                state=self.state.id,
                index=index,
                forced_action=score,
                key=self.key,
                **tables.action_columns(action, episode),
            )
            for row in self.rows
        ]


def compute_references(
    folder: RunFolder, settings: CaptureSettings, runner: Runner, replay: Replay
) -> None:
    """Compute what is missing of the references that are asked for, or were asked for before."""
    if not settings.references and not (folder.path / references.PLANS).exists():
        return
    run = StoredRun(folder)
    try:
        plans = references.read_plans(run.path)
    except DamagedRunError:  # The settings say again what is wanted.
        plans = {}
    for kind in settings.references:
        request = _request(kind, settings, run)
        if kind not in plans or plans[kind].request != request:
            plans[kind] = request
    completed = {kind: _complete(run, plans[kind], runner, replay) for kind in sorted(plans)}
    references.write_plans(run.path, completed)


def _request(kind: str, settings: CaptureSettings, run: StoredRun) -> ReferencePlan:
    counts = {"ceiling": settings.continuations, "lookahead": settings.lookahead_actions}
    request = ReferencePlan(
        kind=kind,
        states=settings.reference_states,
        positions=sorted(set(settings.reference_positions)) or run.positions,
        continuations=counts.get(kind, 0),
    )
    if kind != "forced_action":
        return request
    if settings.forced_answer:
        return request.replace(opening=settings.forced_opening, answer=settings.forced_answer)
    tool = named_tool(settings)
    if tool and any(not state.goal or state.goal.tool != tool for state in run.states.values()):
        return request.replace(tool=tool)
    return request


def _complete(run: StoredRun, plan: ReferencePlan, runner: Runner, replay: Replay) -> ReferencePlan:
    """Compute the parts that are missing or damaged, and return the plan that they belong to."""
    if plan.data == run.data_digest and all(starmap(commits.is_sound, plan.folders(run.path))):
        return plan
    branches = _branches(run, plan, replay.branches | references.read_known(run.path))
    size = run.manifest.plan.batch_rows
    if plan.kind == "ceiling":
        size = max(1, _BATCHES_IN_A_PART * size // max(plan.continuations, 8))
        groups = [[branch] for branch in branches]
    else:
        plan, groups = plan.replace(cut="rollouts"), _by_rollout(branches)
    parts = [list(chain(*groups[start : start + size])) for start in range(0, len(groups), size)]
    plan = plan.replace(data=run.data_digest, parts=len(parts))
    tasks = []
    for (path, owner), members in zip(plan.folders(run.path), parts, strict=True):
        if not commits.is_sound(path, owner):
            commits.discard(path)
            tasks.append(_ReferenceTask(run.folder, path, owner, members, plan))
    if tasks:
        with progress(f"Reference {plan.kind}") as update:
            meter = Meter([task.expected_tokens() for task in tasks], [0] * len(tasks), update)
            export = partial(replay.export, run.folder)
            runner.run(tasks, lambda: None, meter.done, meter.passed, export)
    return plan


def _branches(run: StoredRun, plan: ReferencePlan, known: references.Known) -> list[Branch]:
    table, seed = run.samples["main"], run.manifest.settings.seed
    states = [run.states[name] for name in table["state"].unique()]
    if not plan.tool and not plan.answer:
        states = [state for state in states if state.goal] or states
    chosen = {state.id for state in spread(states, plan.states or len(states), seed)}
    rollouts = table[table["state"].isin(chosen)][["state", "layout", "token_ids", "tokens"]]
    sharing = defaultdict(list)
    for row, state, layout, token_ids, tokens in rollouts.itertuples():
        for position in plan.positions:
            if position <= len(tokens):
                sharing[state, layout, tuple(token_ids[:position])].append(row)
    asked = plan.request.to_json() | {"states": None, "positions": None, "seed": seed}
    branches = []
    for (name, layout, prefix), rows in sharing.items():
        key = commits.digest([asked, name, layout, prefix])[:24]
        state, prompt = run.states[name], table["prompt_ids"][rows[0]]
        branches.append(Branch(state, layout, prompt, prefix, rows, key, known.get(key)))
    return branches


def _grouped(branches: Sequence[Branch], key: Callable[[Branch], Hashable]) -> list[list[Branch]]:
    groups = defaultdict(list)
    for branch in branches:
        groups[key(branch)].append(branch)
    return list(groups.values())


def _by_rollout(branches: Sequence[Branch]) -> list[list[Branch]]:
    """Each prefix stands with the first rollout that has it."""
    return _grouped(branches, lambda branch: branch.rows[0])


@dataclass(frozen=True)
class _ReferenceTask:
    """One part of a reference, which is committed to ``path``."""

    folder: RunFolder
    path: Path
    owner: str
    branches: list[Branch]
    plan: ReferencePlan

    @property
    def _new(self) -> list[Branch]:
        return [branch for branch in self.branches if branch.known is None]

    def expected_tokens(self) -> float:
        """A guess, which the progress corrects."""
        new = self._new
        if self.plan.kind == "ceiling":
            rest = self.plan.continuations * rollout_tokens(self.folder.manifest)
            return sum(len(branch.prompt) + len(branch.prefix) + rest for branch in new)
        prompts = {(branch.state.id, branch.layout): len(branch.prompt) for branch in new}
        walked = sum(len(cuts[-1].prefix) for cuts in _by_rollout(new))
        actions = len(new) * max(self.plan.continuations, 1) * _ACTION_TOKENS
        return sum(prompts.values()) + walked + actions

    def __call__(self, worker: Worker, tick: Tick) -> Callable[[], None]:
        rows, notes = worker.with_retries(self.folder, partial(self._sample, worker))
        for branch in self.branches:
            rows += [known | {"row": row} for known in branch.known or () for row in branch.rows]
        return partial(references.write_part, self.path, self.owner, rows, notes)

    def _sample(self, worker: Worker, batch_rows: int) -> list[BranchRow]:
        if self.plan.kind == "ceiling":
            jobs = [self._continuations(worker, branch) for branch in self._new]
            queued = _BATCHES_IN_A_PART  # Few continuations of each prefix would not fill a batch.
        else:
            prompts = _grouped(self._new, lambda branch: (branch.state.id, branch.layout))
            jobs, queued = [self._cuts(worker, branches) for branches in prompts], 1
        sampler = worker.agent.sampler
        _, rows = run_jobs(worker.model, jobs, batch_rows, sampler=sampler, queued_batches=queued)
        return list(chain(*rows))

    def _continuations(self, worker: Worker, branch: Branch) -> Job[list[BranchRow]]:
        """A prefix is one prompt, which all its continuations share."""
        state, layout, prefix = branch.state, branch.layout, branch.prefix

        def program(index: int) -> Program[list[BranchRow]]:
            random = generator(worker.settings.seed, "ceiling", state.id, layout, prefix, index)
            turn = yield from worker.rollout(state, layout, branch.prompt, random, prefix=prefix)
            return branch.stored(index, turn.action, turn.episode)

        programs = [program(index) for index in range(self.plan.continuations)]
        return Job([*branch.prompt, *prefix], (), programs, worker.agent.capacity(state))

    def _cuts(self, worker: Worker, branches: Sequence[Branch]) -> Job[list[BranchRow]]:
        """One program walks along each rollout, so that no token of it is read twice."""

        def walk(cuts: Sequence[Branch]) -> Program[list[BranchRow]]:
            rows = []
            for cut in cuts:
                program = self._at_cut(worker, cut)
                if cut.prefix:
                    program = in_context(program, cut.prompt, [*cut.prompt, *cut.prefix])
                rows += yield from program
            return rows

        programs = [walk(cuts) for cuts in _by_rollout(branches)]
        return Job(branches[0].prompt, (), programs, worker.agent.capacity(branches[0].state))

    def _at_cut(self, worker: Worker, cut: Branch) -> Program[list[BranchRow]]:
        """Close the reasoning there, and sample the next actions or score the forced one."""
        agent, state, plan = worker.agent, cut.state, self.plan
        if plan.kind == "lookahead":
            rows, key = [], (worker.settings.seed, "lookahead", state.id, cut.layout, cut.prefix)
            for number in range(1, plan.continuations + 1):
                action = yield from agent.next_action(state, generator(*key, number), cut.prefix)
                rows += cut.stored(FORCED_INDEX - number, action)
            return rows
        if plan.answer:
            score = yield from agent.forced_answer(plan.opening, plan.answer, cut.prefix)
        elif tool := plan.tool or (state.goal.tool if state.goal else None):
            score = yield from agent.forced_action(state, tool, cut.prefix)
        else:
            return []
        return cut.stored(FORCED_INDEX, Action("", (), "truncated"), score=score)
