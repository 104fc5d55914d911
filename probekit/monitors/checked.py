"""Check what a monitor returns, and name the monitor when it is wrong."""

from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy import sparse

from probekit.errors import InputError
from probekit.monitors.protocol import Featurizer, FixedScore, View
from probekit.stats.auc import finite


def checked_scores(name: str, scores: ArrayLike, rows: int) -> Float[np.ndarray, " row"]:
    values = finite(scores, f"The output of the monitor {name!r}")
    if values.shape != (rows,):
        raise InputError(
            f"The monitor {name!r} gave scores of shape {values.shape}, not ({rows},)."
        )
    return values


def checked_features(monitor: Featurizer | FixedScore, view: View) -> list[Any]:
    """Each alternative's dense or sparse [row, feature] matrix. A fixed score is one feature."""
    if not isinstance(monitor, Featurizer):
        return [checked_scores(monitor.name, monitor.score(view), len(view))[:, None]]
    given, name = monitor.features(view), f"The output of the monitor {monitor.name!r}"
    alternatives = given if isinstance(given, tuple) and given else (given,)
    return [_matrix(name, features, len(view)) for features in alternatives]


def _matrix(name: str, features: Any, rows: int) -> Any:
    if sparse.issparse(features):
        features = sparse.csr_array(features)
        finite(features.sum(axis=-1), name)
    else:
        features = finite(features, name)
    if features.ndim != 2 or features.shape[0] != rows:
        raise InputError(f"{name} has shape {features.shape}, not ({rows}, features).")
    return features if features.shape[1] else np.zeros((rows, 1))
