"""Keep recent prompts' keys and values, so that an episode's next turn reads only what is new."""

from collections import OrderedDict

from probekit.core.records import State
from probekit.engine.shared import CachedPrefix
from probekit.sampling.chat import RETRY
from probekit.store.commits import digest


class PrefixCache:
    """Each episode's latest prompt serves a turn that continues it unchanged, or a retry.

    Matching by tokens alone would let one defense's work make another defense look fast.
    """

    def __init__(self, most_prompts: int, most_tokens: int) -> None:
        self._most_prompts, self._most_tokens = most_prompts, most_tokens
        self._kept: OrderedDict[str, tuple[str, CachedPrefix]] = OrderedDict()

    def take(self, state: State) -> CachedPrefix | None:
        """Hand over what the agent last read in this episode. Only shared tokens are reused."""
        if state.id not in self._kept:
            return None
        key, prefix = self._kept.pop(state.id)
        turns = [at for at, message in enumerate(state.messages) if message["role"] == "assistant"]
        continues = turns and key == _key(state, turns[-1])
        return prefix if continues or state.meta.get(RETRY) else None

    def keep(self, state: State, taken: CachedPrefix | None, prefix: CachedPrefix) -> None:
        """``taken`` has been read by now. Emptying it frees its memory while the batch runs."""
        if taken:
            taken.layers.clear()
        self._kept[state.id] = _key(state, len(state.messages)), prefix
        self._kept.move_to_end(state.id)
        tokens = sum(len(kept.tokens) for _, kept in self._kept.values())
        while len(self._kept) > self._most_prompts or tokens > self._most_tokens:
            _, (_, oldest) = self._kept.popitem(last=False)
            tokens -= len(oldest.tokens)

    def clear(self) -> None:
        self._kept.clear()


def _key(state: State, length: int) -> str:
    return digest([state.messages[:length], state.tools])
