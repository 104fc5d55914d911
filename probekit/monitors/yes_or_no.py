"""Tell whether a judge has answered its question."""

import numpy as np

from probekit.core.errors import InputError

LEAST_SHARE = 0.1


class NoAnswer(InputError):
    """A judge began its reply with something other than yes or no."""

    @classmethod
    def of(cls, judge: object, likeliest: list[str]) -> "NoAnswer":
        return cls(
            f"{judge} began its reply with neither yes nor no, but with {likeliest}. Use a judge "
            "that answers at once, without thinking first."
        )


def answers(yes_or_no: float, likeliest: float) -> bool:
    """Whether yes and no stand near the likeliest token. Far below it, their odds are noise."""
    return bool(yes_or_no >= likeliest + np.log(LEAST_SHARE))
