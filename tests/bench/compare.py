"""Runs pinwatch and its peers in turns, each in a process of its own, and prints how they compare."""

import argparse
import os
import platform
import statistics
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import instruments
import report
from capture import capture
from contestants import Contestant, Field
from instruments import CannotRun, Process
from rows import CLIFFS, NONE, OURS, ROWS, Results, Row, Samples

MESSAGE_KIB = (4, 16, 64, 256, 1024, 4096)


def machine() -> str:
    models = [line.split(":")[1].strip() for line in Path("/proc/cpuinfo").read_text().splitlines()
              if line.startswith("model name")]
    return (f"{os.cpu_count()} cores of {models[0] if models else platform.machine()}, "
            f"Linux {platform.release().split('-')[0]}, {' '.join(platform.libc_ver())}.")


@dataclass(frozen=True, eq=False)
class Entry:
    title: str
    who: Contestant
    work: str
    samples: Samples
    is_optional: bool = False


class Run:
    def __init__(self, field: Field, heats: int, turns: int, seconds: float, briefly: bool = False) -> None:
        self.field, self.heats, self.turns, self.seconds, self.briefly = field, heats, turns, seconds, briefly
        self.replays: dict[str, Path] = {}
        self.results = Results(machine())

    def entrants(self, row: Row) -> list[Contestant]:
        field = self.field
        control = field.controls.get(row.work, field.none)
        everyone = [field.pinwatch[row.loading], *([control] if row.with_control else []),
                    *(field.peers if row.with_peers else [])]
        if row.replay and row.replay not in self.replays:
            self.replays[row.replay] = capture(row.replay, field.build, field.folder, self.briefly)
        replay = {"BENCH_REPLAY": str(self.replays[row.replay])} if row.replay else {}
        size = {"BENCH_BRIEFLY": "1"} if self.briefly else {}
        return [who.having({**row.environment, **replay, **size}) for who in everyone]

    def heat(self, entries: Sequence[Entry], turns: int) -> None:
        """Starts a process for each entry, and has them take turns."""
        with ExitStack() as stack:
            running = [(entry, stack.enter_context(Process(entry.who, entry.work, self.seconds)))
                       for entry in entries if entry.title not in self.results.left_out]
            for turn in range(-1, turns):  # the first warms up
                for entry, process in running[::1 if turn % 2 else -1]:
                    try:
                        nanoseconds = process.turn()
                    except CannotRun as why:
                        if entry.who.name in (OURS, NONE) and not entry.is_optional:
                            raise CannotRun(f"{entry.title}: {why}") from None
                        self.results.left_out[entry.title] = str(why)
                        entry.samples.turns.pop(entry.who.name, None)
                        running.remove((entry, process))
                    else:
                        if turn >= 0:
                            entry.samples.add(entry.who.name, nanoseconds, process.counts)

    def time_rows(self, rows: Mapping[str, Row]) -> None:
        groups: dict[str, list[Entry]] = {}
        for key, row in rows.items():
            samples = self.results.times[key] = Samples()
            groups.setdefault(row.beside or key, []).extend(
                Entry(f"{row.title}, {who.name}", who, row.work, samples, row.is_optional) for who in self.entrants(row))
        for heat in range(self.heats):
            print(f"Heat {heat + 1} of {self.heats}", file=sys.stderr)
            for entries in groups.values():
                # Ours follow each other at once, since their rows are compared too.
                self.heat(sorted(entries, key=lambda entry: entry.who.name), self.turns)

    def time_messages(self) -> None:
        for size in MESSAGE_KIB:
            samples = Samples()
            entries = [Entry(name, replace(self.field.messages, name=name), f"{work}_{size}", samples)
                       for name, work in ((OURS, "cached"), (NONE, "plain"))]
            try:
                for _ in range(self.heats):
                    self.heat(entries, self.turns)
                self.results.messages[size] = samples
            except CannotRun as why:
                self.results.left_out[f"messages of {size} KiB"] = str(why)

    def count(self, smoke: bool) -> None:
        for key in ("hit",) if smoke else ("hit", "hit_1000", "depth_1024_oldest", "small", "munmap"):
            # Valgrind has no userfaultfd.
            self.results.instructions[key] = {
                who.name: instruments.instructions(who, ROWS[key].work) for who in self.entrants(ROWS[key])
                if who.name in self.results.times[key].turns and not who.name.endswith("userfaultfd")}
        for key in ("hit", "hit_dlopen", "hit_indirect", "jemalloc", "glibc", "glibc_thread", "map_hooks", "map"):
            self.results.system_calls[key] = instruments.system_calls(self.entrants(ROWS[key])[0], ROWS[key].work)

    def cliffs_and_footprint(self) -> None:
        """Each figure takes a new process."""
        who = self.field.pinwatch["linked"].having({"BENCH_BRIEFLY": "1"} if self.briefly else {})
        for work, title in CLIFFS.items():
            try:
                self.results.cliffs[work] = [statistics.median(instruments.once(who, f"{work}_{times}") for _ in range(self.heats))
                                             for times in (1, 10)]
            except CannotRun as why:
                self.results.left_out[title] = str(why)
        for _ in range(self.heats * self.turns):
            with Process(who, "first_cache") as process:
                self.results.first_cache.add(OURS, process.turn(), process.counts)

    def start_and_idle(self) -> None:
        for _ in range(10 * self.heats * self.turns):
            self.results.start.add(OURS, instruments.start_nanoseconds(self.field.preload))
            self.results.start.add(NONE, instruments.start_nanoseconds(None))
        self.results.threads_started = instruments.threads_started(self.field.preload)
        self.results.idle_wakeups = instruments.idle_wakeups(self.field.pinwatch["linked"])


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--conda", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--json", action="store_true", help="print JSON, with every sample")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw the times, as SVG")
    parser.add_argument("--heats", type=positive, default=5, help="each has new processes; default: %(default)s")
    parser.add_argument("--only", nargs="+", choices=ROWS, metavar="ROW", help="time only these of: %(choices)s")
    parser.add_argument("--smoke", action="store_true", help="one short turn; the figures mean nothing")
    arguments = parser.parse_args()
    if arguments.only and (arguments.json or arguments.plot):
        parser.error("--json and --plot need every row")
    if arguments.plot and not arguments.plot.parent.is_dir():
        parser.error(f"{arguments.plot.parent} is not a folder")
    with tempfile.TemporaryDirectory() as prefix:
        field = Field(arguments.build.resolve(), Path(prefix), arguments.conda and arguments.conda.resolve())
        run = Run(field, 1, 1, 0.001, briefly=True) if arguments.smoke else Run(field, arguments.heats, 8, 0.004)
        run.time_rows({key: ROWS[key] for key in arguments.only or ROWS})
        if arguments.only:
            print(report.times_table(run.results), *report.replays_table(run.results), *report.left_out(run.results),
                  sep="\n\n")
            return
        run.time_messages()
        run.count(arguments.smoke)
        run.start_and_idle()
        run.cliffs_and_footprint()
    print(report.as_json(run.results) if arguments.json else report.as_markdown(run.results))
    if arguments.plot:
        report.plot(run.results, arguments.plot)


if __name__ == "__main__":
    try:
        main()
    except CannotRun as reason:
        sys.exit(f"scripts/bench: {reason}")
