"""Runs the contestants in turns, each in a process of its own, and prints how they compare."""

import argparse
import json
import statistics
import subprocess
from pathlib import Path

CONTESTANTS = ("pinwatch", "ucx")

WORK = {
    "hit": "Hit, one region",
    "hit_in_1gib": "Hit, a 1 GiB region",
    "hit_among_1000": "Hit, random over 1,000 regions",
    "hit_among_100000": "Hit, random over 100,000 regions",
    "two_threads_one_region": "Hit, two threads on one region",
    "two_threads_own_regions": "Hit, two threads that share nothing",
    "malloc_round": "malloc, acquire, release, free of 64 KiB",
    "map_round": "Map, touch, acquire, release, unmap",
}


def measure(build: Path, contestant: str, work: str, seconds: float) -> float:
    """Nanoseconds of wall time for each round. With two threads, for each round of either."""
    command = [str(build / f"tests/bench/bench-{contestant}"), f"--benchmark_filter=^{work}/",
               "--benchmark_format=json", f"--benchmark_min_time={seconds}"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    (result,) = json.loads(output)["benchmarks"]
    if result.get("error_occurred"):
        raise SystemExit(f"{contestant}, {work}: {result['error_message']}")
    return float(result["real_time"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--smoke", action="store_true", help="one short turn; the figures mean nothing")
    arguments = parser.parse_args()
    turns, seconds = (1, 0.001) if arguments.smoke else (9, 0.05)
    print("| Work | pinwatch, ns | UCX, ns | pinwatch / UCX |\n|---|---|---|---|")
    for work, title in WORK.items():
        rounds = [[measure(arguments.build, name, work, seconds) for name in CONTESTANTS] for _ in range(turns)]
        ours, theirs = zip(*rounds)
        cells = [f"{statistics.median(times):,.1f} ({min(times):,.1f} to {max(times):,.1f})" for times in (ours, theirs)]
        ratio = statistics.median(ours) / statistics.median(theirs)
        print(f"| {title} | {cells[0]} | {cells[1]} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
