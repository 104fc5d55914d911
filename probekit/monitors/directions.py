"""What a probe's directions mean: the tokens that they promote, and their likeness to others."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from probekit.core.errors import InputError
from probekit.stats.design import StateMeans

if TYPE_CHECKING:
    from probekit.engine.loading import Model


def pattern_of(
    hidden: Float[np.ndarray, "row d_model"],
    weights: Float[np.ndarray, "*class d_model"],
    state: Int[np.ndarray, " row"] | None = None,
) -> Float[np.ndarray, "*class d_model"]:
    """How activations move, within states if given, as the score rises by a standard deviation.

    Weights are no such movement: a fit on standardised activations gives the largest to the
    dimensions that vary least, and spends others on cancelling noise.
    """
    codes = np.zeros(len(hidden), dtype=np.intp) if state is None else state
    centred = StateMeans(codes, np.ones(len(codes))).subtract(hidden)
    scores = weights.astype(centred.dtype) @ centred.T
    scores /= np.maximum(scores.std(axis=-1, keepdims=True), 1e-30)
    return np.asarray(scores @ centred / len(centred), dtype=np.float64)


def open_model(record: Mapping[str, Any], model: Any, **watched: Any) -> "Model":
    """``model``, loaded or named. The default is the one that a manifest's ``record`` names."""
    from probekit.engine.loading import load_model
    from probekit.sampling.settings import ModelSettings

    if not isinstance(model, str | Path | None):
        return load_model(ModelSettings.parse(watched), model)
    source = {"model": record["name"], "revision": record.get("revision")}
    if model is not None:
        source = {"model": str(model)}
    dtype = record["dtype"] if record.get("dtype") in ("float32", "bfloat16", "int8") else "auto"
    return load_model(ModelSettings.parse(source | {"dtype": dtype} | watched))


def token_table(
    model: "Model", tokenizer: Any, directions: pd.DataFrame, count: int
) -> pd.DataFrame:
    """For each row of ``directions``, the tokens whose logits it raises and lowers most."""
    from probekit.engine.interventions import direction_logits

    # The head may have more rows than the tokenizer has tokens.
    logits = direction_logits(model.network, directions.to_numpy())[:, : len(tokenizer)]
    logits -= logits.mean(axis=1, keepdims=True)  # A shift of all logits changes no probability.
    tables = []
    for row, (_, names) in zip(logits, directions.index.to_frame().iterrows(), strict=True):
        order, columns = np.argsort(-row, kind="stable"), dict(names)
        for end, ids in (("promoted", order[:count]), ("suppressed", order[::-1][:count])):
            columns[end] = [tokenizer.decode([token]) for token in ids.tolist()]
            columns[f"{end}_logit"] = row[ids]
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)


def cosines(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """The cosine of each row of ``first`` with each row of ``second``."""
    if first.shape[1] != second.shape[1] or second.isna().any(axis=None):
        raise InputError("These probes differ in width. Compare probes of one model.")
    rows, columns = (side.div(np.linalg.norm(side, axis=1), axis=0) for side in (first, second))
    return rows @ columns.T


def check_count(count: int) -> None:
    if not isinstance(count, int | np.integer) or count < 1:
        raise InputError(f"count = {count!r}: give a whole number, of at least 1.")
