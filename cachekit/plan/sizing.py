"""How many tokens a layer makes room for."""

from dataclasses import dataclass

from cachekit.errors import CacheError


def window_and_slack(window: int) -> int:
    """The tokens that a sliding layer keeps. The slack lets a short step be taken back."""
    return window + min(max(window // 8, 8), 64)


def round_up(count: int, smallest_step: int, steps_per_doubling: int) -> int:
    step = max(smallest_step, (1 << max(count.bit_length() - 1, 0)) // steps_per_doubling)
    return -(-count // step) * step


@dataclass(frozen=True)
class Sizing:
    reserved: bool = False
    limit: int | None = None  # never hold more tokens than this
    floor: int = 0  # when reserving, take at least this many slots
    headroom: int = 0  # when reserving, expect this many tokens after the prompt
    offloaded: bool = False  # keys and values rest in host memory
    rolls: bool = False  # a row that would pass `limit` drops older tokens, but not its first `keep_first`
    keep_first: int = 0

    @property
    def name(self) -> str:
        """As a `cache_implementation`."""
        return (("dynamic", "static"), ("offloaded", "offloaded_static"))[self.offloaded][self.reserved]

    def slots(self, tokens: int, fresh: bool = False) -> int:
        """Slots for `tokens`. `fresh` marks the first allocation, where `tokens` is the prompt."""
        if not self.reserved:
            return tokens
        if self.limit is not None:
            return max(tokens, self.limit)
        return round_up(max(tokens + self.headroom * fresh, self.floor), 256, 2)

    def dropped(self, tokens: int) -> int:
        """How many of a row's `tokens` have rolled out, after its first. It is the same however they were fed."""
        if not self.rolls or self.limit is None or tokens <= self.limit:
            return 0
        older_half = -(-(self.limit - self.keep_first) // 2)
        return -(-(tokens - self.limit) // older_half) * older_half

    def held(self, tokens: int) -> int:
        """The most that a row holds on its way to `tokens`."""
        return min(tokens, self.limit or tokens) if self.rolls else tokens

    def check(self, tokens: int, can_roll: bool = True) -> None:
        if self.limit is None or tokens <= self.limit or (self.rolls and can_roll):
            return
        if self.rolls:
            raise CacheError(
                f"The cache rolls at {self.limit} tokens and this call needs {tokens}. Rolling reads the kept tokens "
                "again, and this call does not show them to cachekit. Use a state or patched generate."
            )
        raise CacheError(
            f"The cache may hold {self.limit} tokens and this call needs {tokens}. "
            "Raise max_cache_len, or leave it unset to let the cache grow."
        )
