"""Times `pinwatch report` on jobs of 25,000 and of 100,000 ranks, and prints the time for each rank.

    many_ranks.py TOOL FOLDER

It writes a file for each rank to FOLDER, and removes them. All ranks use one key and one address.
Each registers at one of 900 call sites, has that key revoked, frees a buffer in flight and leaks a
registration. One in ten gets a remote access error, and one in a hundred a failed registration.
"""
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jobs


def trace_of(rank):
    made = jobs.stack(f"pin_{rank % 900}", 100 + rank % 900)
    return (jobs.event("registration", rank, pins=True, memlock=8 << 20, stack=made) + jobs.revocation(rank, 1000 + rank % 900, time=rank)
            + jobs.in_flight(rank) + jobs.remote_access_error(rank, time=rank) * (rank % 10 == 0)
            + jobs.event("failed_registration", rank, errno=12, fault="none", stack=made) * (rank % 100 == 1))


def main(tool, folder):
    for ranks in (25000, 100000):
        with tempfile.TemporaryDirectory(dir=folder) as own:
            for rank in range(ranks):
                (Path(own) / f"rank-{rank}.jsonl").write_text(trace_of(rank))
            began = time.monotonic()
            _, status, usage = os.wait4(subprocess.Popen([tool, "report", own], stdout=subprocess.DEVNULL).pid, 0)
            took = time.monotonic() - began
            assert status == 0, status
            print(f"{ranks} ranks: {took:.2f} s, {took / ranks * 1e6:.0f} us for each, in {usage.ru_maxrss / 1024:.0f} MiB")


if __name__ == "__main__":
    main(*sys.argv[1:])
