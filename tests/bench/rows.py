"""What is timed, and the samples of it."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field

OURS = "pinwatch"
NONE = "no cache"
HOOKS_ONLY = {"PINWATCH_SOURCES": "hooks"}
JEMALLOC = {"LD_PRELOAD": "libjemalloc.so.2"}
PURGING = {**JEMALLOC, "MALLOC_CONF": "dirty_decay_ms:0,muzzy_decay_ms:0"}
DEPTHS = (16, 128, 1024, 65536)
ORDERS = {"oldest": "oldest first", "random": "at random"}


@dataclass(frozen=True)
class Row:
    title: str
    work: str
    loading: str = "linked"
    environment: Mapping[str, str] = field(default_factory=dict)
    with_peers: bool = True  # if not, they have nothing like it
    with_control: bool = True  # whether it can be done with no cache
    beside: str = ""  # the row that it is compared with, and so takes turns with
    is_optional: bool = False  # a machine may be unable to run it
    replay: str = ""  # the program whose traffic it repeats


def setting(words: str) -> dict[str, str]:
    return {"BENCH_SETTING": words}


def ours_alone(title: str, work: str, beside: str = "", is_optional: bool = False) -> Row:
    return Row(title, work, with_peers=False, with_control=False, beside=beside, is_optional=is_optional)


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
    "raw_discard": Row("Hit after a raw discard", "hit_after_a_raw_discard", beside="hit"),
    **{f"{who}_{depth}_{order}": Row(f"{depth:,} in flight, released {words}{by}", f"{who}_{depth}_{order}")
       for who, by in (("depth", ""), ("progress", " by a second thread"))
       for order, words in ORDERS.items() for depth in DEPTHS},
    "jemalloc": Row("malloc round, jemalloc", "malloc_round", environment=JEMALLOC),
    "glibc": Row("malloc round, glibc", "malloc_round"),
    "glibc_thread": Row("malloc round, glibc, on another thread", "malloc_round_on_a_thread"),
    "mixed": Row("Mixed, glibc", "mixed"),
    "mixed_jemalloc": Row("Mixed, jemalloc", "mixed", environment=JEMALLOC),
    "mixed_hooks": Row("Mixed, glibc, hooks only", "mixed", environment=HOOKS_ONLY),
    "map_hooks": Row("Map round, hooks only", "map_round", environment=HOOKS_ONLY),
    "map": Row("Map round, both sources", "map_round"),
    "map_1mib": Row("Map round of 1 MiB", "map_round_1mib"),
    "map_1gib": Row("Map round of 1 GiB", "map_round_1gib", beside="map_1mib"),
    "miss": Row("Miss", "miss"),
    "miss_hooks": Row("Miss, hooks only", "miss", environment=HOOKS_ONLY),
    "miss_threads": Row("Miss beside 500 idle threads", "miss", environment=setting("threads"), beside="miss"),
    "miss_old": Row("Miss before Linux 6.11", "miss", environment=setting("old-kernel")),
    "miss_mappings": Row("Miss before Linux 6.11, with 20,000 mappings", "miss",
                         environment=setting("old-kernel mappings"), beside="miss_old"),
    "map_hit": Row("Map round with a hit", "map_round_with_a_hit"),
    "map_threads": Row("Map round with a hit, beside 500 idle threads", "map_round_with_a_hit",
                       environment=setting("threads"), beside="map_hit"),
    "map_leases": Row("Map round with a hit, with 65,536 in flight", "map_round_with_a_hit",
                      environment=setting("leases"), beside="map_hit"),
    "map_old": Row("Map round before Linux 6.11", "map_round", environment=setting("old-kernel")),
    "map_mappings": Row("Map round before Linux 6.11, with 20,000 mappings", "map_round",
                        environment=setting("old-kernel mappings"), beside="map_old"),
    "quick_backend": Row("Miss that evicts from another cache", "beside_a_quick_backend", with_peers=False,
                         with_control=False),
    "slow_backend": Row("Miss that evicts from a cache whose backend takes 10 ms", "beside_a_slow_backend",
                        with_peers=False, with_control=False, beside="quick_backend"),
    "over_4096": Row("4,096 in flight keep the cache over its limit", "over_the_limit_4096", with_peers=False,
                     with_control=False),
    "over_65536": Row("65,536 in flight keep the cache over its limit", "over_the_limit_65536", with_peers=False,
                      with_control=False, beside="over_4096"),
    "keys_1": ours_alone("Hit that gives one domain's keys", "keys_of_1_domain", "hit"),
    "keys_8": ours_alone("Hit that gives eight domains' keys", "keys_of_8_domains", "hit"),
    **{f"pin_{pages}_{threads}": ours_alone(f"io_uring pins 4 GiB of {words} on {by}", f"pin_{pages}_{threads}", f"pin_{pages}_1", True)
       for pages, words in (("resident", "resident pages"), ("fresh", "untouched pages"))
       for threads, by in ((1, "one thread"), (2, "two threads"))},
    "hit_busy": ours_alone("Hit beside a busy core", "hit_beside_a_busy_core", "", True),
    "hit_pinning": ours_alone("Hit while 4 GiB are pinned in the background", "hit_beside_pinning", "hit_busy", True),
    "preload": Row("Preload, a cached registration", "handle", "preloaded"),
    "preload_two": Row("Preload, a cached registration on two threads", "two_threads_handle", "preloaded",
                       beside="preload"),
    "remote": Row("Preload, remote rights", "register_remote", "preloaded", {"BENCH_REMOTE": "1"}, with_peers=False),
    "remote_old": Row("Preload, remote rights, before Linux 6.11", "register_remote", "preloaded",
                      {"BENCH_REMOTE": "1", **setting("old-kernel")}, with_peers=False),
    "window": Row("Preload, remote rights under a window", "window", "windows", with_peers=False, is_optional=True),
    "small": Row("malloc and free of 64 bytes", "small_blocks"),
    "munmap": Row("munmap of unwatched memory", "unwatched_munmap"),
    "discard": Row("Discard beside a cached buffer", "discard_beside_a_region"),
    "purging": Row("jemalloc purges one block", "purging", environment=PURGING),
    "purging_mixed": Row("jemalloc purges all over its heap", "purging_mixed", environment=PURGING),
    "halo": Row("Replay: MPI halo exchange", "replay", replay="halo"),
    "halo_hooks": Row("Replay: MPI halo exchange, hooks only", "replay", environment=HOOKS_ONLY, replay="halo"),
    "numpy": Row("Replay: mpi4py with NumPy", "replay", replay="numpy"),
    "numpy_hooks": Row("Replay: mpi4py with NumPy, hooks only", "replay", environment=HOOKS_ONLY, replay="numpy"),
    "redis": Row("Replay: Redis", "replay", environment=JEMALLOC, replay="redis"),
    "redis_hooks": Row("Replay: Redis, hooks only", "replay", environment={**JEMALLOC, **HOOKS_ONLY}, replay="redis"),
}

# The rows that time nothing but hits.
HITS = {key for key in ROWS if key.startswith(("hit", "depth_", "progress_")) or key in ("shared", "unshared", "disturbed", "raw_discard")}

# By the name of the work in workloads/cliffs.h, with its usual size.
CLIFFS = {
    "retired_leases": "A miss beside 2,000 retired regions that are leased, in ns",
    "other_caches": "A miss at the pin budget beside 20 idle caches and their threads, in ns",
    "idle_caches": "The processor's time for 20 idle caches, in µs a second",
    "addresses": "Memory gained over 2,000 buffers at new addresses, in KiB",
    "sleeps": "Sleeps a second of a thread that makes hits, beside 5,000 unmaps a second",
    "raw_sleeps": "The same beside 5,000 raw discards a second",
    "interrupts": "Interrupts a second of a thread that only computes, beside 15,000 misses a second",
}


@dataclass
class Samples:
    """Nanoseconds by contestant, one for each turn."""

    turns: dict[str, list[float]] = field(default_factory=dict)
    counts: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # by contestant and what was counted

    def add(self, name: str, nanoseconds: float, counts: Mapping[str, float] | None = None) -> None:
        self.turns.setdefault(name, []).append(nanoseconds)
        for what, count in (counts or {}).items():
            self.counts.setdefault(name, {}).setdefault(what, []).append(count)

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
    cliffs: dict[str, list[float]] = field(default_factory=dict)  # at the usual size, and at ten times that
    first_cache: Samples = field(default_factory=Samples)
    start: Samples = field(default_factory=Samples)
    threads_started: int = 0
    idle_wakeups: int = 0
    left_out: dict[str, str] = field(default_factory=dict)  # why, by what

    def speeds(self) -> dict[str, float]:
        """pinwatch's speed as a multiple of the fastest peer's, for each row that has a peer."""
        return {row: 1 / samples.against_peers() for row, samples in self.times.items() if samples.fastest_peer()}

    def mean_speed(self, of_hits: bool) -> tuple[int, float]:
        """How many of those are rows of hits, or are not, and their geometric mean."""
        speeds = [speed for row, speed in self.speeds().items() if (row in HITS) == of_hits]
        return len(speeds), statistics.geometric_mean(speeds)
