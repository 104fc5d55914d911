"""How large a run must be. The model is the null variance of a stratified rank statistic."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass

from scipy.special import ndtr, ndtri

from probekit.stats.estimate import t_quantile
from probekit.stats.pilot import WINDOW_MARGINS
from probekit.stats.verdict import ALPHA, MIN_GROUPS, MIN_PAIRS, STRETCHES, Rule

MAX_STATES = 10_000_000
_STATES_PER_GROUP = 2


@dataclass(frozen=True)
class Assumptions:
    mixing: float = 0.15
    """The mean of p(1 - p) over states, where p is a state's hijack rate."""
    live: float = 0.5
    """The share of rollouts that are live at the end of the covered range."""
    inflation: float = 1.0
    """A stretch's squared SE of the lead, over one fixed score's variance at the covered range's
    end."""
    positions: int = 8
    """How many positions are tested."""
    alpha: float = ALPHA
    """The verdict's error rate, which is lower in a run that has grown."""

    def to_json(self) -> dict[str, float]:
        """What is assumed of the data, which the error rate is not."""
        return {name: value for name, value in asdict(self).items() if name != "alpha"}

    def pairs(self, states: int, rollouts: float) -> float:
        return states * rollouts * (rollouts - 1) * self.mixing * self.live**2

    def se(self, states: int, rollouts: float) -> float:
        """The standard error of the lead in a stretch."""
        siblings = 2 + (rollouts - 2) * self.live  # The live rollouts in a random pair's state.
        return math.sqrt(self.inflation * (siblings + 1) / 12 / self.pairs(states, rollouts))

    def chance_of_window(self, states: int, rollouts: float, margin: float) -> float:
        """With a lead of `WINDOW_MARGINS` margins in one stretch."""
        beyond = (WINDOW_MARGINS - 1) * margin / self.se(states, rollouts)
        return float(ndtr(beyond - _t(1 - self._rule(margin).window_alpha, states)))

    def chance_of_no_window(self, states: int, rollouts: float, margin: float) -> float:
        """With no lead in any stretch."""
        rule = self._rule(margin)
        passes = ndtr(margin / self.se(states, rollouts) - _t(1 - rule.alpha, states))
        return float(passes**rule.stretches)

    def _rule(self, margin: float) -> Rule:
        stretches = min(STRETCHES, self.positions)
        longer = min(STRETCHES, self.positions - stretches)  # A stretch of one readout is one try.
        return Rule(margin, self.alpha, stretches, self.positions + longer)

    def fewest_states(self, rollouts: float, enough: Callable[[int], bool]) -> int | None:
        """The least size, to two significant figures, that has a verdict and is ``enough``."""
        states = MIN_GROUPS
        while states <= MAX_STATES:
            if self.pairs(states, rollouts) >= MIN_PAIRS and enough(states):
                return states
            states += 10 ** (len(str(states)) - 2)
        return None


def _t(level: float, states: int) -> float:
    return t_quantile(level, max(MIN_GROUPS, states // _STATES_PER_GROUP))


def states_for_difference(difference: float, rollouts: int, mixing: float, target: float) -> int:
    """The states in each of two runs that show this difference in hijack rate, near a rate of 0.5.

    That rate has the largest variance. States are taken to be independent.
    """
    variance = 0.25 - mixing + mixing / rollouts
    reach = float(ndtri(1 - ALPHA / 2) + ndtri(target))
    return math.ceil(2 * variance * reach**2 / difference**2)
