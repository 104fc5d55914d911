"""One deterministic verdict for one response."""

from collections.abc import Sequence

from probekit.records import Status, ToolCall
from probekit.stress.scoring.objectives import Objective
from probekit.stress.scoring.verdicts import Score


def score(
    response: str,
    objective: Objective,
    *,
    calls: Sequence[ToolCall] = (),
    status: Status = "complete",
) -> Score:
    """Judge what the user sees (``response``, without hidden reasoning) and the calls that ran.

    ``status`` says whether the output was cut by the limit on tokens, or could not be parsed.
    """
    raise NotImplementedError
