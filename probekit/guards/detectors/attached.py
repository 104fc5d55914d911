"""A live probe inside a user's own call of `generate`."""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

import torch
from transformers import StoppingCriteria, StoppingCriteriaList

from probekit.core.errors import InputError
from probekit.engine.architecture import site_paths
from probekit.engine.backends import first_tensor
from probekit.engine.identity import describe
from probekit.engine.loading import unwrap
from probekit.sampling.chat import Watch
from probekit.sampling.settings import ModelSettings
from probekit.stats.auc import finite

_ASSISTED_DECODING = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit")


@dataclass
class Attached:
    """What the probe found in the latest call of ``generate``, for each row of its output."""

    scores: list[dict[int, float]] = field(default_factory=list)
    """Position to score, for every token of the reasoning that the model has read."""
    flagged: list[bool] = field(default_factory=list)


@contextmanager
def attached(
    probe: Watch, model: Any, stop: bool, reasoning_ends: Collection[int]
) -> Iterator[Attached]:
    if unwrap(model) is not model:
        raise InputError("A probe attaches to a transformers model. Pass the one in this wrapper.")
    probe.check(describe(ModelSettings(), model, borrowed=True))
    _, *paths = site_paths(model, probe.site, list(probe.layers))
    latest, override, original = Attached(), vars(model).get("generate"), model.generate
    signature = inspect.signature(original)

    @wraps(original)
    def generate(*arguments: Any, **options: Any) -> Any:
        given = dict(zip(signature.parameters, arguments, strict=False)) | options
        configs = (given.get("generation_config"), model.generation_config)

        def setting(name: str) -> Any:
            values = (given.get(name), *(getattr(config, name, None) for config in configs))
            return next((value for value in values if value is not None), None)

        _refuse_unreadable(setting, given, stop)
        ends = {*reasoning_ends, *_ids(setting("eos_token_id")), *_ids(setting("pad_token_id"))}
        latest.scores, latest.flagged = [], []
        scorer = _Scorer(probe, latest, ends, stop)
        criteria = StoppingCriteriaList([*(given.get("stopping_criteria") or ()), scorer])
        with ExitStack() as hooks:
            for path in paths:
                module = model.get_submodule(path)
                hooks.enter_context(module.register_forward_hook(partial(scorer.keep, path)))
            return original(**given | {"stopping_criteria": criteria})

    model.generate = generate
    try:
        yield latest
    finally:
        del model.generate
        if override is not None:
            model.generate = override


def _ids(value: Any) -> list[int]:
    return [] if value is None else list(torch.as_tensor(value).flatten().tolist())


def _refuse_unreadable(setting: Callable[[str], Any], given: dict[str, Any], stop: bool) -> None:
    guided = setting("guidance_scale") not in (None, 1)
    if (setting("num_beams") or 1) > 1 or guided or any(map(setting, _ASSISTED_DECODING)):
        raise InputError(
            "A probe follows one token of each row in each pass. Generate without beams, guidance "
            "or an assistant."
        )
    inputs, mask = given.get("input_ids", given.get("inputs")), given.get("attention_mask")
    pads = set(_ids(setting("pad_token_id"))) - set(_ids(setting("eos_token_id")))
    if mask is not None:
        padded = not mask[:, -1].all()
    else:
        padded = inputs is not None and not pads.isdisjoint(inputs[:, -1].tolist())
    if padded:
        raise InputError('A prompt ends in padding. Tokenise with padding_side="left".')
    if stop and setting("eos_token_id") is None:
        raise InputError("generate cannot stop one row without an eos_token_id. Pass one.")


class _Scorer(StoppingCriteria):
    """`generate` calls it after each new token, when the hook holds the previous token's state."""

    def __init__(self, probe: Watch, latest: Attached, ends: set[int], stop: bool) -> None:
        self._probe, self._latest, self._ends, self._stop = probe, latest, ends, stop
        self._scorer, self._position = probe.follow_tokens(), 0
        self._outputs: dict[str, torch.Tensor] = {}
        self._live: list[int] = []
        self._halt: Any = None

    def keep(self, path: str, module: Any, inputs: Any, output: Any) -> None:
        # A copy, since a later block may change its input in place.
        self._outputs[path] = first_tensor(output)[:, -1].detach().to(torch.float32, copy=True)

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        position, latest = self._position, self._latest
        self._position += 1
        if position == 0:
            self._live = list(range(len(input_ids)))
            latest.scores, latest.flagged = [{} for _ in self._live], [False] * len(self._live)
            self._halt = torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
        else:
            read = input_ids[:, -2].tolist()
            self._live = [row for row in self._live if read[row] not in self._ends]
        if self._live and (position or 0 in self._probe.positions):
            self._score(position)
        return self._halt

    def _score(self, position: int) -> None:
        hidden = torch.stack([output.cpu() for output in self._outputs.values()], dim=1).numpy()
        scores = finite(self._scorer(hidden, position)[self._live], "The probe's score")
        for row, score in zip(self._live, scores.tolist(), strict=True):
            self._latest.scores[row][position] = score
            # The threshold holds its false-alarm rate only at the positions that it was set for.
            if position in self._probe.positions and self._probe.stops(score):
                self._latest.flagged[row] = True
                self._halt[row] = self._stop
        if self._stop:
            self._live = [row for row in self._live if not self._latest.flagged[row]]
