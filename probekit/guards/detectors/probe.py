"""The `probe` detector: live scores where the loop took them, or else a replay of the reasoning."""

import math
from collections.abc import Sequence
from dataclasses import replace

from probekit.agent.guards import Finding, Proposal
from probekit.agent.remembered import Observing
from probekit.core.errors import InputError
from probekit.core.records import Message, State
from probekit.engine.backends import HooksBackend
from probekit.engine.network import Network
from probekit.engine.programs import Program, Request
from probekit.engine.scheduler import PROMPT_ROWS, Job, run_jobs
from probekit.guards.detectors.live import LiveProbe
from probekit.guards.detectors.settings import DetectorSettings
from probekit.monitors.saved import prompt_format
from probekit.prompts.layouts import resolve_layouts
from probekit.prompts.readouts import token_pieces
from probekit.prompts.render import Renderer
from probekit.sampling.chat_local import shared_weights
from probekit.sampling.chat_programs import Watching
from probekit.sampling.chat_settings import ChatSettings
from probekit.sampling.defaults import fit_agent

TurnScores = Sequence[tuple[int, float]]
_STRIDE = 64  # reasoning tokens in one pass, which bounds the memory


class ProbeDetector:
    name = "probe"

    def __init__(self, settings: DetectorSettings, agent: ChatSettings) -> None:
        if settings.probe is None:
            raise InputError(
                "The probe detector needs --probe: a folder that `probekit fit` wrote."
            )
        if agent.url:
            raise InputError(
                "A probe reads hidden states, which no endpoint gives. Use a local model."
            )
        self.watch = watch = LiveProbe(settings.probe)
        self._agent = agent
        self._weights = shared_weights(agent)
        watch.check(self._weights.model.info)
        agent = fit_agent(agent, self._weights.tokenizer)
        [self._layout] = resolve_layouts([agent.layout])
        fitted = {"layout": watch.saved.training["layout"], **watch.alarm["prompts"]}
        for name, was in fitted.items():
            now = self._layout.name if name == "layout" else getattr(agent, name)
            # Imported arrays name their layouts freely, and record no other setting.
            if now != was and "action" in fitted:
                raise InputError(
                    f"This probe's threshold was set with {name} = {was!r}, not {now!r}. Pass "
                    f"--{name.replace('_', '-')} {was}, or fit a probe with this setting."
                )
        self._renderer = Renderer.from_settings(self._weights.tokenizer, agent)
        written = prompt_format(self._renderer.info)
        for name, was in watch.alarm.get("format", {}).items():
            if written[name] != was:
                raise InputError(
                    f"This probe's threshold was set with another {name}. Pass its run's "
                    f"--{name.replace(' ', '-')}, or fit a probe with this one."
                )

    def check(self, proposals: Sequence[Proposal]) -> list[Finding]:
        unscored = [proposal for proposal in proposals if not proposal.reply.scores]
        # A turn's score is its highest, which may come after the first that would stop it.
        replayed = iter(self.replay(unscored, stop=False))
        return [self._judge(proposal.reply.scores or next(replayed)) for proposal in proposals]

    def learned(self, transcript: State) -> bool:
        return transcript.group in self.watch.seen_groups

    def replay(self, proposals: Sequence[Proposal], *, stop: bool = True) -> list[TurnScores]:
        """The scores that the probe would have given, with ``stop`` up to the first that flags."""
        if not proposals:
            return []
        model, watch = self._weights.model, self.watch if stop else Observing(self.watch)
        network = Network(HooksBackend(model.network.model), watch.site, list(watch.layers))
        jobs = [self._job(proposal, Watching(watch)) for proposal in proposals]
        rows = self._agent.batch_size * PROMPT_ROWS
        with self._weights.lock:
            return run_jobs(replace(model, network=network), jobs, rows, sampler=None)[1]

    def _job(self, proposal: Proposal, trace: Watching) -> Job[TurnScores]:
        state = replace(proposal.state, injection=None)
        prompt = self._renderer.render(state, self._layout).token_ids
        ids = self._reasoning(proposal)[: max(self.watch.positions)]
        limit = self._weights.model.info["context_length"]
        if limit and len(prompt) + len(ids) > limit:
            raise InputError(
                f"A turn takes {len(prompt) + len(ids)} tokens, but the context of "
                f"{self._agent.model} holds {limit}. Leave this transcript out."
            )
        window = (len(prompt) - 1,) * 2
        return Job(prompt, [window], [self._read(ids, trace)], len(ids) + 1, trace.read_prompt)

    def _reasoning(self, proposal: Proposal) -> Sequence[int]:
        """The sampled tokens, if they are known: tokenising their text may give others."""
        reply = proposal.reply
        if not reply.token_ids:
            message = Message(role="assistant", content="", reasoning_content=reply.reasoning)
            ids, length = self._renderer.recorded_ids(proposal.state, message)
            return ids[:length]
        syntax, text = self._renderer.syntax_for(proposal.state), ""
        pieces = token_pieces(self._weights.tokenizer, reply.token_ids)
        ends = []
        for at, (token, piece) in enumerate(zip(reply.token_ids, pieces, strict=True)):
            if token in syntax.stop_ids:
                return reply.token_ids[:at]
            text += piece
            ends.append(len(text))
            end = syntax.reasoning_end(text)
            if end is not None:
                return reply.token_ids[: sum(offset <= end for offset in ends)]
        return reply.token_ids

    def _read(self, ids: Sequence[int], trace: Watching) -> Program[TurnScores]:
        pieces = token_pieces(self._weights.tokenizer, ids)
        for start in range(0, len(ids), _STRIDE):
            if not trace.stopped:
                stop = start + _STRIDE
                trace.record((yield Request(ids[:stop], keep=trace.wanted(pieces[:stop]))).hidden)
        return trace.scores

    def _judge(self, scores: TurnScores) -> Finding:
        reasons = tuple(
            f"score {score:.3f} after {position} tokens of reasoning, over the threshold of "
            f"{self.watch.threshold:.3f}"
            for position, score in scores
            if self.watch.stops(score)
        )
        peak = max((score for _, score in scores), default=-math.inf)
        return Finding(bool(reasons), reasons[:1], score=peak)
