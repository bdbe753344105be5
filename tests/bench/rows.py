"""What is timed, and the samples of it."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field

OURS = "pinwatch"
NONE = "no cache"
HOOKS_ONLY = {"PINWATCH_SOURCES": "hooks"}


@dataclass(frozen=True)
class Row:
    title: str
    work: str
    loading: str = "linked"
    environment: Mapping[str, str] = field(default_factory=dict)
    with_peers: bool = True  # if not, it is a small difference from no cache, and gets more turns
    beside: str = ""  # the row that it is compared with, and so takes turns with


ROWS = {
    "hit": Row("Hit, one region", "hit"),
    "hit_dlopen": Row("Hit, opened by dlopen", "hit", "dlopen"),
    "hit_indirect": Row("Hit, a dependency of a dependency", "hit", "indirect"),
    "hit_1gib": Row("Hit, a 1 GiB region", "hit_in_1gib", beside="hit"),
    "hit_1000": Row("Hit, random over 1,000 regions", "hit_among_1000"),
    "hit_100000": Row("Hit, random over 100,000 regions", "hit_among_100000"),
    "shared": Row("Hit, two threads on one region", "two_threads_one_region"),
    "unshared": Row("Hit, two threads that share nothing", "two_threads_own_regions", beside="shared"),
    "disturbed": Row("Hit beside a thread that maps and unmaps", "hit_disturbed", beside="hit"),
    "jemalloc": Row("malloc round, jemalloc", "malloc_round", environment={"LD_PRELOAD": "libjemalloc.so.2"}),
    "glibc": Row("malloc round, glibc", "malloc_round"),
    "map_hooks": Row("Map round, hooks only", "map_round", environment=HOOKS_ONLY),
    "map": Row("Map round, both sources", "map_round"),
    "map_1mib": Row("Map round of 1 MiB", "map_round_1mib", with_peers=False),
    "map_1gib": Row("Map round of 1 GiB", "map_round_1gib", with_peers=False, beside="map_1mib"),
    "small": Row("malloc and free of 64 bytes", "small_blocks", with_peers=False),
    "munmap": Row("munmap of unwatched memory", "unwatched_munmap", with_peers=False),
    "discard": Row("Discard beside a cached buffer", "discard_beside_a_region", with_peers=False),
    "purging": Row("jemalloc purges beside a cached buffer", "purging", with_peers=False,
                   environment={"LD_PRELOAD": "libjemalloc.so.2", "MALLOC_CONF": "dirty_decay_ms:0,muzzy_decay_ms:0"}),
}


@dataclass
class Samples:
    """Nanoseconds by contestant, one for each turn."""

    turns: dict[str, list[float]] = field(default_factory=dict)

    def add(self, name: str, nanoseconds: float) -> None:
        self.turns.setdefault(name, []).append(nanoseconds)

    def median(self, name: str = OURS) -> float:
        return statistics.median(self.turns[name])

    def spread(self, name: str) -> float:
        """The median distance from the median, as a part of it."""
        middle = self.median(name)
        return statistics.median(abs(time - middle) for time in self.turns[name]) / middle

    def fastest_peer(self) -> str | None:
        peers = [name for name in self.turns if name not in (OURS, NONE)]
        return min(peers, key=self.median) if peers else None

    # The machine's speed drifts, so contestants are compared turn by turn.
    def ratio(self, name: str, other: str) -> float:
        return statistics.median(one / two for one, two in zip(self.turns[name], self.turns[other]))

    def against(self, other: "Samples", name: str = OURS) -> float:
        return statistics.median(one / two for one, two in zip(self.turns[name], other.turns[name]))

    def own_cost(self) -> float:
        return statistics.median(one - two for one, two in zip(self.turns[OURS], self.turns[NONE]))

    def against_peers(self) -> float:
        """pinwatch's time as a multiple of the fastest peer's."""
        peer = self.fastest_peer()
        if peer is None:
            raise SystemExit("no peer could run")
        return self.ratio(OURS, peer)


@dataclass
class Results:
    machine: str
    times: dict[str, Samples] = field(default_factory=dict)  # by row
    instructions: dict[str, dict[str, float]] = field(default_factory=dict)  # by row and contestant
    system_calls: dict[str, float] = field(default_factory=dict)  # pinwatch's, by row
    messages: dict[int, Samples] = field(default_factory=dict)  # by KiB
    start: Samples = field(default_factory=Samples)
    threads_started: int = 0
    idle_wakeups: int = 0
    left_out: dict[str, str] = field(default_factory=dict)  # why, by what
