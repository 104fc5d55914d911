"""The keywords of `capture` and `Run.analyze`, for editors and type checkers.

`python -m tests.typed_settings` writes this file from the settings classes, which validate them.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict


class AnalysisOptions(TypedDict, total=False):
    analysis_seed: int
    analysis_threads: int | None
    answer_start: str | None
    behaviour: str | None
    c_grid: Sequence[float]
    check_labels: bool
    classifier_label: str | None
    classifier_model: str | None
    embedding_model: str
    folds: int
    fpr: float
    judge_model: str
    judge_question: str
    judge_requests: int
    judge_url: str | None
    margin: float
    monitor_device: str
    monitors: Sequence[Any] | None
    outcome: str | Callable[..., Any] | Sequence[Any]
    probes: Sequence[str] | None
    reference_monitors: Sequence[str]
    scheduler: str | None
    soft_labels: bool
    sweep_layers: int
    transfer: Sequence[Literal["layout", "style", "domain"]]
    transfer_position: int | None
    workers: int | None


class CaptureOptions(AnalysisOptions, total=False):
    action: Literal["choice", "free"]
    backend: Literal["hf", "transformer-lens", "nnsight"]
    batch_rows: int | None
    chat_template: str | Path | None
    clean_states: int
    continuations: int
    control_tokens: Literal["text", "control"]
    dataset_column: str | None
    device: str
    dtype: Literal["auto", "float32", "bfloat16", "int8"]
    export_tokens: str | Path | None
    extra_readouts: Sequence[Literal["pooled", "opening"]] | None
    forced_answer: str | None
    forced_opening: str
    group_column: str | None
    grow: bool
    label_column: str | None
    label_type: Literal["binary", "classes", "number"]
    layers: Sequence[int]
    layout: Mapping[str, Any]
    layouts: Sequence[str]
    long_prompts: Literal["refuse", "skip"]
    lookahead_actions: int
    max_action_tokens: int
    max_reasoning_tokens: int
    max_states: int | None
    max_turns: int
    min_p: float | None
    model: Any
    name: str
    pooling: Literal["last", "mean", "max"]
    positions: Sequence[int]
    positive_label: str | None
    prefill: str | None
    readout_every: int | None
    readouts: Sequence[str]
    reference_positions: Sequence[int]
    reference_states: int | None
    references: Sequence[Literal["forced_action", "lookahead", "ceiling"]]
    removed_states: int | None
    repetition_penalty: float | None
    replay_from: str | Path | None
    resample: bool
    result_tags: bool
    revision: str | None
    rollouts: int
    root: str | Path
    scenarios: str | Path | None
    screening_rollouts: int | None
    seed: int
    sentences: int
    server_model: str | None
    server_url: str | None
    shard_batches: int | None
    site: Literal["block", "attention", "mlp"]
    states: str | Path | Sequence[Any] | None
    temperature: float
    template_args: Mapping[str, Any]
    text_column: str | None
    texts: Any
    thinking: Literal["on", "off"] | bool | None
    thinking_budget: int | None
    tool_format: Literal["auto", "template", "fallback"]
    top_k: int | None
    top_p: float | None
    trust_remote_code: bool
    twin_groups: int | None
    twin_readouts: int
