"""Times `pinwatch report` on the traces of a whole job, and prints its speed and peak memory, which
includes that of this script.

    whole_job.py TOOL FOLDER [RANKS [GIGABYTES]]

It writes the traces to FOLDER, and removes them. Each rank registers, unmaps and deregisters
buffers through a middleware, at 200 call sites with stacks of 4 to 23 frames. Every key is
revoked, and each rank has one error. Reading the files alone is timed too, for comparison.
"""
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jobs


def one_rank(size):
    """The trace of rank 0."""
    lines, written, step = [jobs.in_flight(0)], 0, 0
    while written < size:
        step += 1
        same = {"start": 0x7f0000000000 + (step % 5000 << 16), "key": step << 8, "time": step * 1000}
        made = jobs.stack(f"send_{step % 200}", 100 + step % 200, middleware=2 + step % 20)
        lines += [jobs.event("registration", 0, pins=True, inner=False, duration_ns=40000, memlock=0, stack=made, **same),
                  jobs.event("invalidation", 0, cause="unmapped", source="hook", stack=jobs.stack("release", 400 + step % 200, middleware=2),
                             registered_at=made, revoked=True, **same),
                  jobs.event("deregistration", 0, pins=True, stack=[], **same)]
        written += sum(map(len, lines[-3:]))
    return "".join(lines)


def main(tool, folder, ranks="1000", gigabytes="10"):
    with tempfile.TemporaryDirectory(dir=folder) as own:
        trace = one_rank(float(gigabytes) * 1e9 / int(ranks))
        paths = [Path(own) / f"rank-{rank}" for rank in range(int(ranks))]
        for rank, path in enumerate(paths):
            path.write_text(trace.replace('"rank":0,"pid":1000,', f'"rank":{rank},"pid":{1000 + rank},'))
        os.sync()
        size = sum(path.stat().st_size for path in paths)
        for name, command in (("cat", ["cat"]), ("pinwatch report", [tool, "report"])):
            began = time.monotonic()
            process = subprocess.Popen([*command, *paths], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0, status
            print(f"{name}: {size / 1e9:.1f} GB of {ranks} ranks at {size / 1e6 / (time.monotonic() - began):.0f} MB/s, in {usage.ru_maxrss / 1024:.0f} MiB")


if __name__ == "__main__":
    main(*sys.argv[1:])
