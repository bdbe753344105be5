"""Runs three real programs under a recorder, and turns their traffic into the steps of replay.h.

The recorder's lines are a verb, an address, a size and one more number:

    m   a block was allocated, with that alignment or 0
    r   the block at the last number was resized
    f   a block is freed
    t   a transfer begins
    c   every transfer is complete
"""

import bisect
import os
import random
import socket
import subprocess
import time
from collections.abc import Iterable
from pathlib import Path

SMALLEST_REGISTERED = 8192  # a transport copies shorter messages
PROGRAMS = Path(__file__).with_name("replays")


class Heap:
    """The live blocks, each with the number that the replay knows it by."""

    def __init__(self) -> None:
        self.starts: list[int] = []
        self.blocks: dict[int, tuple[int, int, int]] = {}  # the number, alignment and size, by address
        self.made = 0

    def add(self, address: int, alignment: int, size: int, number: int | None = None) -> int:
        self.remove(address)
        if number is None:
            number, self.made = self.made, self.made + 1
        bisect.insort(self.starts, address)
        self.blocks[address] = (number, alignment, size)
        return number

    def remove(self, address: int) -> int | None:
        if address not in self.blocks:
            return None
        del self.starts[bisect.bisect_left(self.starts, address)]
        return self.blocks.pop(address)[0]

    def place_of(self, address: int, size: int) -> tuple[int, int, int] | None:
        """The block, offset and size of a transfer. A program may use more of a block than it asked for."""
        index = bisect.bisect_right(self.starts, address) - 1
        if index < 0:
            return None
        number, _, whole = self.blocks[self.starts[index]]
        offset = address - self.starts[index]
        return (number, offset, min(size, whole - offset)) if offset < whole else None


def to_steps(lines: Iterable[str]) -> list[str]:
    """Of what comes before the first transfer, only the blocks that stay are kept. What follows the last is left out."""
    heap = Heap()
    steps: list[str] = []
    end = 0
    in_flight = False
    for line in lines:
        verb, *numbers = line.split()
        address, size, extra = map(int, numbers)
        step = None
        if verb == "m" or (verb == "r" and address != 0 and extra not in heap.blocks):
            alignment = extra if verb == "m" else 0
            step = f"m {heap.add(address, alignment, size)} {alignment} {size}"
        elif verb == "r" and address != 0:
            step = f"r {heap.add(address, 0, size, heap.remove(extra))} 0 {size}"
        elif verb in "fr" and (number := heap.remove(address or extra)) is not None:
            step = f"f {number} 0 0"
        elif verb == "t" and size >= SMALLEST_REGISTERED and (place := heap.place_of(address, size)):
            if not steps:
                steps = ["m {} {} {}".format(*block) for block in sorted(heap.blocks.values())] + ["b 0 0 0"]
            step, in_flight = "t {} {} {}".format(*place), True
        elif verb == "c" and in_flight:
            step, in_flight, end = "c 0 0 0", False, len(steps) + 1
        if step and steps:
            steps.append(step)
    if end == 0:
        raise SystemExit("a program that was captured made no transfer")
    return steps[:end]


def run_mpi(recorder: Path, log: Path, *program: str) -> None:
    """Records the first of two ranks."""
    subprocess.run(["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "pml", "ob1", "--mca", "btl", "self,vader",
                    "-n", "1", "env", f"LD_PRELOAD={recorder}", f"RECORD_TO={log}", *program, ":", "-n", "1", *program],
                   env={**os.environ, "OPENBLAS_NUM_THREADS": "1"}, check=True, timeout=300, stdin=subprocess.DEVNULL,
                   stdout=subprocess.DEVNULL)


def run_redis(recorder: Path, log: Path, requests: int) -> None:
    """One request in four is a SET. Values have 1 to 256 KiB, evenly spread over the logarithm."""
    address = log.with_suffix(".socket")
    # Debian's redis-tools has the server under this name, and does not start a service as redis-server does.
    server = subprocess.Popen(["redis-server", "--port", "0", "--unixsocket", str(address), "--save", ""],
                              executable="redis-check-rdb", cwd=log.parent, stdout=subprocess.DEVNULL,
                              env={**os.environ, "LD_PRELOAD": str(recorder), "RECORD_TO": str(log)})
    try:
        with socket.socket(socket.AF_UNIX) as client:
            client.settimeout(60)
            while client.connect_ex(str(address)) != 0:
                if server.poll() is not None:
                    raise SystemExit("Redis did not start")
                time.sleep(0.05)
            replies = client.makefile("rb")
            draws = random.Random(1)
            stored: set[bytes] = set()
            for _ in range(requests):
                key = b"%d" % draws.randrange(200)
                sets = key not in stored or draws.random() < 0.25
                words = [b"SET", key, bytes(int(1024 * 256 ** draws.random()))] if sets else [b"GET", key]
                client.sendall(b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%s\r\n" % (len(word), word) for word in words))
                reply = replies.readline()
                if not sets:
                    replies.read(int(reply[1:]) + 2)
                stored.add(key)
    finally:
        server.kill()
        server.wait()


def capture(name: str, build: Path, folder: Path, briefly: bool) -> Path:
    """Returns the file that has the steps."""
    log, steps = folder / f"{name}.log", folder / f"{name}.steps"
    mpi, sockets = (next(build.rglob(f"librecord-{what}.so")) for what in ("mpi", "sockets"))
    rounds = 5 if briefly else 100
    if name == "halo":
        run_mpi(mpi, log, str(build / "tests/bench/bench-halo"), str(rounds))
    elif name == "numpy":
        run_mpi(mpi, log, "/usr/bin/python3", str(PROGRAMS / "training.py"), str(rounds))
    else:
        run_redis(sockets, log, 20 * rounds)
    steps.write_text("\n".join(to_steps(log.read_text().splitlines())) + "\n")
    return steps
