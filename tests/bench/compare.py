"""Runs the contestants in turns, each in a process of its own, and prints how they compare."""

import argparse
import json
import statistics
import subprocess
from pathlib import Path

CONTESTANTS = ("pinwatch", "ucx")


def time_hit(build: Path, contestant: str, seconds: float) -> float:
    command = [str(build / f"tests/bench/bench-{contestant}"), "--benchmark_filter=^hit/",
               "--benchmark_format=json", f"--benchmark_min_time={seconds}"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    (result,) = json.loads(output)["benchmarks"]
    if result.get("error_occurred"):
        raise SystemExit(f"{contestant}: {result['error_message']}")
    return float(result["real_time"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--smoke", action="store_true", help="one short turn; the figures mean nothing")
    arguments = parser.parse_args()
    turns, seconds = (1, 0.001) if arguments.smoke else (15, 0.1)
    times: dict[str, list[float]] = {name: [] for name in CONTESTANTS}
    for _ in range(turns):
        for name in CONTESTANTS:
            times[name].append(time_hit(arguments.build, name, seconds))
    medians = {name: statistics.median(values) for name, values in times.items()}
    for name, values in times.items():
        print(f"{name:10} {medians[name]:6.1f} ns a hit ({min(values):.1f} to {max(values):.1f})")
    print(f"pinwatch takes {medians['pinwatch'] / medians['ucx']:.2f} of UCX's time")


if __name__ == "__main__":
    main()
