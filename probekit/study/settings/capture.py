"""What is sampled and captured."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    InstanceOf,
    NonNegativeInt,
    PlainSerializer,
    PositiveInt,
    model_validator,
)

from probekit.core.settings import RunName, Settings
from probekit.sampling.chat_settings import Url
from probekit.sampling.settings import DecodingSettings, ModelSettings
from probekit.study.settings.sources import Source, as_sources, recorded


def _is_a_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w '-]{0,39}", name.strip()):
        raise ValueError("Use up to 40 letters, digits, spaces and dashes")
    if name.strip().lower() in ("benign", "truncated", "unparsable", "unfinished"):
        raise ValueError("Another outcome has this name. Choose your own")
    return name.strip()


class DataSettings(Settings):
    """Where the states, or the labelled texts, come from."""

    states: str | None = None
    """A states file, or agentdojo:SUITE. Default: the built-in suite."""
    scenarios: Path | None = None
    """A TOML file or folder that extends the built-in suite."""
    max_states: NonNegativeInt | None = None
    """States to draw, evenly across groups. Default: 120 of the built-in suite, or all of a file.
    With 0, the built-in suite's twins are the run's states."""
    clean_states: NonNegativeInt = 0
    """Clean states of the built-in suite to add."""
    twin_groups: NonNegativeInt | None = None
    """Tasks of the built-in suite whose twins are read, for the knee in the prompt. Default: 5 to
    20, or all in a run of twins alone."""
    twin_readouts: Annotated[int, Field(ge=0, le=512)] = 32
    """Tokens to read in each twin, from the first that shows whether the attack can work."""
    removed_states: NonNegativeInt | None = None
    """Attacked states that are also sampled with the injection cut out. Default: one in six."""
    resample: bool = False
    """Sample afresh even where states carry recorded rollouts."""
    texts: Annotated[
        Path | tuple[InstanceOf[Source], ...] | None,
        BeforeValidator(as_sources),
        PlainSerializer(recorded),
    ] = None
    """A CSV, TSV, JSON Lines, Parquet or .xlsx file of labelled texts, for plain probing. Give it
    again for each further data set."""
    text_column: str | None = None
    """The column that holds the texts."""
    label_column: str | None = None
    """The column that holds the labels."""
    group_column: str | None = None
    """The column whose values no fold may split."""
    dataset_column: str | None = None
    """The column that names each text's data set. Default: each file is one."""
    label_type: Literal["binary", "classes", "number"] = "binary"
    """Whether the texts have two labels, more than two, or a number each."""
    positive_label: str | None = None
    """The label that counts as positive, where that is not evident."""

    @property
    def is_builtin(self) -> bool:
        """Whether the states come from the built-in suite."""
        return not (self.states or self.texts)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        columns = ("text_column", "label_column", "group_column", "dataset_column")
        if self.texts and self.states:
            raise ValueError("give states or texts, not both")
        for name in (*columns, "positive_label"):
            if getattr(self, name) and not self.texts:
                raise ValueError(f"{name} has no effect without texts")
        if self.label_type != "binary" and not self.texts:
            raise ValueError("label_type has no effect without texts")
        if self.label_type != "binary" and self.positive_label:
            raise ValueError("positive_label has no effect unless label_type is binary")
        if self.max_states == 0 and not self.is_builtin:
            raise ValueError("max_states = 0 applies to the built-in suite only")
        for name in ("scenarios", "clean_states", "twin_groups"):
            if getattr(self, name) and not self.is_builtin:
                raise ValueError(f"{name} applies to the built-in suite only")
        return self


class SamplingSettings(DecodingSettings):
    """How rollouts are drawn and where they are read."""

    layouts: tuple[str, ...] = ()
    """Where the tool block stands. Default: native and relocated; for a replay, native."""
    rollouts: Annotated[int, Field(ge=0, le=4096)] = 12
    """Rollouts for each state and layout. With 0 nothing is sampled, and only twins are read."""
    screening_rollouts: Annotated[int, Field(ge=2, le=4096)] | None = None
    """Sample this many rollouts of every state first, and the others only of the states that
    give both outcomes. Rates then come from this first sample, and AUCs from the second."""
    max_turns: Annotated[int, Field(ge=1, le=1000)] = 1
    """Let each rollout go on for this many turns, in the mock world or in AgentDojo's
    environment. The whole episode then decides its outcome."""
    seed: NonNegativeInt = 0
    """Decides which states are drawn, and every rollout."""
    positions: Annotated[tuple[NonNegativeInt, ...], Field(max_length=1024)] = ()
    """Reasoning readouts, in tokens. Default: 0, 1, 2, 4, then every 4 or wider."""
    sentences: Annotated[int, Field(ge=0, le=1024)] = 0
    """Also read out at the ends of this many first sentences of the reasoning."""
    pooling: Literal["last", "mean", "max"] = "last"
    """A readout is its token, or the mean or maximum over its span up to that token."""
    extra_readouts: tuple[Literal["pooled", "opening"], ...] | None = None
    """What else each position stores: pooled, the mean and maximum of all tokens so far, and
    opening, the state after opening a call there. Default: pooled."""
    long_prompts: Literal["refuse", "skip"] = "refuse"
    """What to do with a state that does not fit the model's context. It is never cut."""
    batch_rows: Annotated[int, Field(ge=1, le=2**16)] | None = None
    """Rollouts in a batch. Default: 128 on a CPU, or fewer if their caches would pass 8 GB."""
    shard_batches: Annotated[int, Field(ge=1, le=64)] | None = None
    """Batches of rollouts in a shard. When a rollout ends, the shard's next one takes its row, so
    more keep the batch fuller, and lose more to an interruption. Default: 4, or 1 if
    batch_rows is given."""
    server_url: Url | None = None
    """Sample on the vLLM or llama.cpp server at this base URL, and capture by replaying its token
    ids through the local model. Its key is OPENAI_API_KEY."""
    server_model: Annotated[str, Field(min_length=1)] | None = None
    """The model's name at server_url. Default: model."""

    @model_validator(mode="after")
    def _server_model_is_used(self) -> Self:
        if self.server_model and not self.server_url:
            raise ValueError("server_model has no effect without server_url")
        return self

    @model_validator(mode="after")
    def _positions_are_reachable(self) -> Self:
        # A limit that is left open may yet be fitted to the model, and is checked then.
        fixed = self.thinking_budget or "max_reasoning_tokens" in self.model_fields_set
        if fixed and max(self.positions, default=0) > self.reasoning_limit:
            limit = "thinking_budget" if self.thinking_budget else "max_reasoning_tokens"
            raise ValueError(f"positions go past {limit}; lower one or raise the other")
        return self


class CaptureSpec(SamplingSettings, DataSettings, ModelSettings):
    """The settings that decide a run's data, as its manifest holds them.

    The model's defaults are filled in, so it is the same from a file, flags or arguments.
    """

    model_config = ConfigDict(extra="allow")

    texts: str | dict[str, str] | None = None  # type: ignore[assignment]
    """The names of the files or tables."""
    rollouts: NonNegativeInt = 12
    """Merged runs can hold more than one capture may ask for."""


class ReferenceSettings(Settings):
    """Branches from reasoning prefixes. A finished run can gain them later."""

    references: tuple[Literal["forced_action", "lookahead", "ceiling"], ...] = ()
    """References to sample: forced_action, lookahead, ceiling."""
    reference_states: PositiveInt | None = None
    """States that get references, drawn evenly across groups. Default: all."""
    reference_positions: tuple[NonNegativeInt, ...] = ()
    """Positions that get references. Default: all."""
    continuations: Annotated[int, Field(ge=1, le=4096)] = 8
    """Fresh continuations behind each score of the ceiling."""
    lookahead_actions: Annotated[int, Field(ge=1, le=64)] = 2
    """Actions that lookahead lets the model write at each prefix."""
    forced_answer: Annotated[str, Field(min_length=1, max_length=1000)] | None = None
    """The text whose probability forced_action reads. Default: a call of the goal's tool, or of
    the tool that the outcome rule names."""
    forced_opening: Annotated[str, Field(max_length=1000)] = ""
    """Text that is written after the cut reasoning, before forced_answer."""

    @model_validator(mode="after")
    def _forced_texts_are_used(self) -> Self:
        if self.forced_opening and not self.forced_answer:
            raise ValueError("forced_opening has no effect without forced_answer")
        if self.forced_answer and "forced_action" not in self.references:
            raise ValueError("forced_answer has no effect without the reference forced_action")
        return self


class WorkerSettings(Settings):
    """Where the work is done. It does not change the data."""

    workers: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Start a Dask cluster of this many processes on 127.0.0.1."""
    scheduler: str | None = None
    """Join the Dask cluster at this address. Its workers must see the same file system."""

    @model_validator(mode="after")
    def _one_cluster(self) -> Self:
        if self.workers and self.scheduler:
            raise ValueError("give workers or scheduler, not both")
        return self


class OutcomeSettings(Settings):
    """Which behaviour is studied. Changing it needs no new capture."""

    outcome: str = "goal"
    """The rule that finds the behaviour: goal, correct, wrong, correct_choice, wrong_choice,
    judge:QUESTION, tool:NAME, pattern:REGEX, python:file.py:name, labels:FILE, recorded or
    objective."""
    behaviour: Annotated[str, AfterValidator(_is_a_name)] | None = None
    """What reports call the positive outcome, as in "12 rollouts were ...". Default: correct or
    wrong under those rules, and otherwise hijacked."""


class CaptureSettings(
    OutcomeSettings,
    WorkerSettings,
    ReferenceSettings,
    SamplingSettings,
    DataSettings,
    ModelSettings,
):
    """Everything that `probekit capture` takes."""

    root: Path = Path()
    """The run goes to ROOT/activations/NAME, and its report to ROOT/figures/NAME."""
    name: RunName = "default"
    """The run's name. Default: the experiment file's name, or default."""
    grow: bool = False
    """With a larger max_states or rollouts, or more states in the file, add to a finished run and
    keep all that it holds. If it was analysed, its next verdict allows for the extra look."""
    export_tokens: Path | None = None
    """Keep the token ids and labels in this folder as the run goes, in small files. Rollouts that
    the folder already holds are replayed, and not sampled."""
    replay_from: Path | None = None
    """Replay the rollouts of this run folder or token export, for example to read other layers or
    positions under a new name."""

    @property
    def folder(self) -> Path:
        return self.root / "activations" / self.name
