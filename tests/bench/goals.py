"""The speed goals, judged by one run. Missing one is reported, and fails nothing."""

import statistics
from dataclasses import dataclass

from rows import CLIFFS, NONE, OURS, ROWS, Results


@dataclass(frozen=True)
class Verdict:
    work: str
    goal: str
    measured: str
    met: bool


def judge(results: Results) -> list[Verdict]:
    times, calls = results.times, results.system_calls

    def faster(work: str, row: str, factor: float) -> Verdict:
        measured = 1 / times[row].against_peers()
        return Verdict(work, f"{factor}× the fastest peer", f"{measured:.2f}×", measured >= factor)

    def at_most(work: str, goal: str, form: str, measured: float, limit: float) -> Verdict:
        return Verdict(work, goal, form.format(measured), measured <= limit)

    def slowdown(row: str, other: str, name: str = OURS) -> float:
        return times[row].against(times[other], name)

    def rows_faster(factor: float, *rows: str) -> list[Verdict]:
        return [faster(ROWS[row].title, row, factor) for row in rows]

    def within(row: str, other: str, factor: float) -> Verdict:
        return at_most(ROWS[row].title, f'{factor}× the time of "{ROWS[other].title}"', "{:.2f}×", slowdown(row, other), factor)

    def can_compare(*rows: str) -> bool:
        return all(OURS in times[row].turns for row in rows)

    def speeds_up(row: str, other: str, factor: float) -> Verdict:
        measured = slowdown(other, row)
        return Verdict(ROWS[row].title, f"{factor}× the rate of one thread", f"{measured:.2f}×", measured >= factor)

    small, counts = times["small"], results.instructions["hit"]
    others = results.mean_speed(False)[1]
    first = {what: statistics.median(values) for what, values in results.first_cache.counts[OURS].items()}
    late_calls = max(calls["hit_dlopen"], calls["hit_indirect"])
    return [
        faster("Hit", "hit", 5),
        at_most("Hit", "50 instructions beside the caller's loop", "{:.0f}", round(counts[OURS] - counts[NONE]), 50),
        faster("Hit, opened by dlopen", "hit_dlopen", 5),
        faster("Hit, a dependency of a dependency", "hit_indirect", 5),
        at_most("Both of those", "no system call", "{:.2f}", round(abs(late_calls), 2), 0),
        faster("Hit over 1,000 regions", "hit_1000", 3),
        faster("Hit over 100,000 regions", "hit_100000", 3),
        at_most("Hit on 1 GiB", "as on one page, within 10 %", "{:.2f}×", slowdown("hit_1gib", "hit"), 1.1),
        faster("Two threads on one region", "shared", 10),
        at_most("Two threads on one region", "as if they shared nothing, within 10 %", "{:.2f}×",
                slowdown("shared", "unshared"), 1.1),
        at_most("Hit beside unmaps", "slowed at most 1.2× as much as the control", "{:.2f}×",
                slowdown("disturbed", "hit") / slowdown("disturbed", "hit", NONE), 1.2),
        within("raw_discard", "hit", 1.1),
        *rows_faster(3, *(row for row in ROWS if row.startswith(("depth_", "progress_")))),
        *rows_faster(1, "jemalloc", "glibc", "glibc_thread", "mixed_jemalloc", "preload"),
        *rows_faster(1.2, "mixed", "mixed_hooks"),
        *rows_faster(0.7, "miss", "miss_hooks"),
        *rows_faster(1.05, *(row for row in ROWS if ROWS[row].replay)),
        Verdict("The rows that are not hits", "0.95× the fastest peer, as a geometric mean", f"{others:.2f}×", others >= 0.95),
        *(at_most(ROWS[row].title, "no system call", "{:.2f}", round(abs(calls[row]), 2), 0) for row in ("glibc", "glibc_thread")),
        *rows_faster(0.8, "map"),
        *rows_faster(0.95, "map_hooks"),
        within("miss_mappings", "miss_old", 2),
        within("map_mappings", "map_old", 2),
        within("miss_threads", "miss", 1.5),
        within("map_threads", "map_hit", 1.5),
        within("map_leases", "map_hit", 1.5),
        within("over_65536", "over_4096", 2),
        within("slow_backend", "quick_backend", 1.5),
        within("keys_8", "keys_1", 1.5),
        *(speeds_up(f"{row}_2", f"{row}_1", 1.6) for row in ("pin_resident", "pin_fresh") if can_compare(f"{row}_1", f"{row}_2")),
        *([within("hit_pinning", "hit_busy", 1.1)] if can_compare("hit_pinning", "hit_busy") else []),
        speeds_up("preload_two", "preload", 1.8),
        *(at_most(ROWS[row].title, "3 µs of our own", "{:.2f} µs", times[row].own_cost() / 1000, 3)
          for row in ("remote", "remote_old", "window") if can_compare(row)),
        at_most("Map round of 1 GiB", "4× the own cost of 1 MiB", "{:.1f}×",
                times["map_1gib"].own_cost() / times["map_1mib"].own_cost(), 4),
        Verdict("Small blocks", "3 ns or 15 % more", f"{small.own_cost():+.1f} ns, {small.ratio(OURS, NONE) - 1:+.0%}",
                small.own_cost() <= 3 or small.ratio(OURS, NONE) <= 1.15),
        at_most("Unwatched munmap", "2 % more", "{:+.1%}", times["munmap"].ratio(OURS, NONE) - 1, 0.02),
        at_most("Start under the preload", "1 ms more", "{:+.2f} ms", results.start.own_cost() / 1e6, 1),
        at_most("Start under the preload", "no thread", "{}", results.threads_started, 0),
        at_most("Opening the first cache", "2 ms", "{:.2f} ms", first["opening"] / 1e6, 2),
        at_most("The first cache and its first miss", "2 ms", "{:.2f} ms", results.first_cache.median() / 1e6, 2),
        at_most("The first cache and its first miss", "3 MiB of address space", "{:.2f} MiB", first["bytes"] / 2**20, 3),
        *(at_most(CLIFFS[work], goal, "{:.0f}", results.cliffs[work][0], limit)
          for work, goal, limit in (("sleeps", "none", 0.5), ("raw_sleeps", "none", 0.5), ("interrupts", "100", 100)) if work in results.cliffs),
        at_most("Idle for 2 s", "no wake-up", "{}", results.idle_wakeups, 0),
    ]
