"""Wall and processor time, to which remembered work can be charged."""

import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Cost:
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    """Of this process alone: an endpoint's work is not in it."""

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.seconds + other.seconds, self.cpu_seconds + other.cpu_seconds)

    def __sub__(self, other: "Cost") -> "Cost":
        return Cost(self.seconds - other.seconds, self.cpu_seconds - other.cpu_seconds)

    def __truediv__(self, shares: float) -> "Cost":
        return Cost(self.seconds / shares, self.cpu_seconds / shares)


class Clock:
    def __init__(self) -> None:
        self._charged = Cost()

    def now(self) -> Cost:
        return Cost(time.perf_counter(), time.process_time()) + self._charged

    def charge(self, cost: Cost) -> None:
        self._charged += cost
