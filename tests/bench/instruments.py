"""Each way to measure one contestant once."""

import os
import select
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from contestants import Contestant


class CannotRun(Exception):
    """The contestant lacks something, failed or hung."""


class Process:
    """A contestant that waits for its turns at one kind of work. See turns.h."""

    def __init__(self, who: Contestant, work: str, seconds: float = 0.001, tool: tuple[str, ...] = ()) -> None:
        self.patience = 120 if tool else 20
        self.counts: dict[str, float] = {}  # of the last turn
        self.child = subprocess.Popen(
            [*tool, *who.command, f"--benchmark_filter=^{work}/", f"--benchmark_min_time={seconds}"],
            env={**os.environ, **who.environment}, stdin=subprocess.PIPE, stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL, bufsize=0)

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *error: object) -> None:
        try:
            self.child.communicate(timeout=self.patience)
        except subprocess.TimeoutExpired:
            self.child.kill()
            self.child.wait()

    def turn(self) -> float:
        """Wall time for each round, in nanoseconds. With two threads, for each round of either."""
        assert self.child.stdin is not None and self.child.stdout is not None
        try:
            self.child.stdin.write(b"\n")
        except BrokenPipeError:
            pass  # its last words say why
        while select.select([self.child.stdout], [], [], self.patience)[0]:
            line = self.child.stdout.readline().decode(errors="replace")
            word, _, rest = line.strip().partition(" ")
            if word == "count":
                self.counts[rest.split()[0]] = float(rest.split()[1])
            if word == "figure":
                return float(rest)
            if word == "cannot" or not line:
                raise CannotRun(rest or f"it ended with status {self.child.wait()}")
        self.child.kill()
        raise CannotRun(f"it hung for {self.patience} s")


def once(who: Contestant, work: str, tool: tuple[str, ...] = ()) -> float:
    with Process(who, work, tool=tool) as process:
        return process.turn()


def for_each_round(who: Contestant, work: str, tool: tuple[str, ...], count: Callable[[str], int]) -> float:
    """What `count` finds in a tool's log, as the difference between a longer run and a shorter one."""
    rounds = 20480 if work.startswith(("hit", "depth", "small")) else 2048
    counts = []
    for length in (rounds, 2 * rounds):
        with tempfile.NamedTemporaryFile("r", errors="replace") as log:
            once(who.having({"BENCH_ROUNDS": str(length)}), work, tool=(*tool[:-1], tool[-1] + log.name))
            counts.append(count(log.read()))
    return (counts[1] - counts[0]) / rounds


def instructions(who: Contestant, work: str) -> float:
    """All that a round executes outside the kernel. With no cache, that is the calling loop alone."""
    def total(log: str) -> int:
        return int(next(line for line in log.splitlines() if line.startswith("totals:")).split()[1])

    callgrind = ("valgrind", "--tool=callgrind", "--toggle-collect=empty_acquire", "--collect-atstart=yes", "--smc-check=all")
    return for_each_round(who.having({"BENCH_HIDES_VALGRIND": "1", "PINWATCH_SOURCES": "hooks"}), work, (*callgrind, "--callgrind-out-file="), total)


def system_calls(who: Contestant, work: str) -> float:
    """Those of the thread that does the work. Where that is not the first, those of all threads."""
    strace = ("strace", *(["--follow-forks"] if work.endswith("on_a_thread") else []), "--output=")
    return for_each_round(who, work, strace, lambda log: log.count("\n"))


def idle_wakeups(who: Contestant) -> int:
    return int(once(who, "idle"))


def start_nanoseconds(preload: Path | None) -> float:
    environment = {} if preload is None else {"LD_PRELOAD": str(preload)}
    began = time.perf_counter_ns()
    os.waitpid(os.posix_spawn("/bin/true", ["true"], environment), 0)
    return time.perf_counter_ns() - began


def threads_started(preload: Path) -> int:
    status = subprocess.run(["/bin/cat", "/proc/self/status"], env={"LD_PRELOAD": str(preload)}, check=True,
                            stdout=subprocess.PIPE, text=True).stdout
    return int(status.split("Threads:")[1].split()[0]) - 1
