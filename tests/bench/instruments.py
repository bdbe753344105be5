"""Each way to measure one contestant once."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from contestants import Contestant

CANNOT_RUN = 77


class CannotRun(Exception):
    """The machine lacks something that this contestant needs."""


def run(who: Contestant, work: str, seconds: float = 0.001, tool: tuple[str, ...] = ()) -> dict[str, Any]:
    command = [*tool, *who.command, f"--benchmark_filter=^{work}/", "--benchmark_format=json",
               f"--benchmark_min_time={seconds}"]
    done = subprocess.run(command, env={**os.environ, **who.environment}, capture_output=True, text=True,
                          timeout=600, check=False)
    if done.returncode == CANNOT_RUN:
        raise CannotRun(done.stderr.strip())
    if done.returncode != 0:
        raise SystemExit(f"{who.name}, {work}: exit status {done.returncode}\n{done.stderr}")
    # A peer may print warnings around the figures.
    results, _ = json.JSONDecoder().raw_decode(done.stdout, done.stdout.index('{\n  "context"'))
    result: dict[str, Any] = results["benchmarks"][0]
    if result.get("error_occurred"):
        raise CannotRun(result["error_message"])
    return result


def nanoseconds(who: Contestant, work: str, seconds: float) -> float:
    """Wall time for each round. With two threads, for each round of either."""
    return float(run(who, work, seconds)["real_time"])


def for_each_round(who: Contestant, work: str, tool: tuple[str, ...], count: Callable[[str], int]) -> float:
    """What `count` finds in a tool's log, as the difference between a longer run and a shorter one."""
    rounds = 20480 if work.startswith(("hit", "small")) else 2048
    counts = []
    for length in (rounds, 2 * rounds):
        with tempfile.NamedTemporaryFile("r", errors="replace") as log:
            run(who.having({"BENCH_ROUNDS": str(length)}), work, tool=(*tool[:-1], tool[-1] + log.name))
            counts.append(count(log.read()))
    return (counts[1] - counts[0]) / rounds


def instructions(who: Contestant, work: str) -> float:
    """All that a round executes outside the kernel, the calling loop included."""
    def total(log: str) -> int:
        return int(next(line for line in log.splitlines() if line.startswith("totals:")).split()[1])

    return for_each_round(who, work, ("valgrind", "--tool=callgrind", "--callgrind-out-file="), total)


def system_calls(who: Contestant, work: str) -> float:
    """Those of the calling thread."""
    return for_each_round(who, work, ("strace", "--output="), lambda log: log.count("\n"))


def idle_wakeups(who: Contestant) -> int:
    return int(run(who, "idle")["wakeups"])


def start_nanoseconds(preload: Path | None) -> float:
    environment = {} if preload is None else {"LD_PRELOAD": str(preload)}
    began = time.perf_counter_ns()
    os.waitpid(os.posix_spawn("/bin/true", ["true"], environment), 0)
    return time.perf_counter_ns() - began


def threads_started(preload: Path) -> int:
    status = subprocess.run(["/bin/cat", "/proc/self/status"], env={"LD_PRELOAD": str(preload)}, check=True,
                            stdout=subprocess.PIPE, text=True).stdout
    return int(status.split("Threads:")[1].split()[0]) - 1
