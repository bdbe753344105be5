"""However it is loaded, and whatever the allocator, pinwatch registers no more than UCX on the same traffic.

GRID_UCX names the library with UCX's side. scripts/test-wide gives one for UCX 1.22.
"""
import itertools
import os
import subprocess
import unittest
from ctypes.util import find_library
from pathlib import Path

BUILD = Path(os.environ["PINWATCH_BUILD"])
LIB, TESTS = BUILD / "lib", BUILD / "tests"
DEBIANS_UCX = LIB / "libtraffic-ucx.so"
UCX = os.environ.get("GRID_UCX", DEBIANS_UCX)

# What is preloaded, a symbol of the allocator's, and the suffix of the programs.
ALLOCATORS = {
    "glibc": ("", "__libc_malloc", ""),
    "jemalloc": ("libjemalloc.so.2", "mallctl", ""),
    "mimalloc": (find_library("mimalloc") or "libmimalloc.so.2", "mi_malloc", ""),
    "tcmalloc": ("libtcmalloc_minimal.so.4", "tc_malloc", ""),
    "static jemalloc": ("", "mallctl", "-static"),
}
# The program, the library with the traffic, and what is preloaded.
LOADINGS = {
    "linked": ("host-linked", "libtraffic-pinwatch.so", ""),
    "preloaded": ("host", "libtraffic-verbs.so", f"{LIB}/libpinwatch-preload.so:{TESTS}/pinning-verbs/libibverbs.so.1"),
    "dlopen": ("host", "libtraffic-pinwatch.so", ""),
    "indirect": ("host-of-traffic", "libtraffic-pinwatch.so", ""),
}


def registrations(allocator, program, library, preload="", prefix=()):
    allocator_library, symbol, suffix = ALLOCATORS[allocator]
    printed = subprocess.run([*prefix, "/usr/bin/env", f"LD_PRELOAD={preload}:{allocator_library}", TESTS / (program + suffix), LIB / library, symbol],
                             check=True, stdout=subprocess.PIPE, text=True, timeout=60).stdout
    return {cell: int(count) for cell, count in map(str.split, printed.splitlines())}


class Grid(unittest.TestCase):
    def test_no_cell_has_more_registrations_than_ucx_and_none_too_few(self):
        for allocator in ALLOCATORS:
            # Beside tcmalloc, UCX 1.22 fails its own test of its hooks and makes no cache.
            theirs = registrations(allocator, "host", DEBIANS_UCX if allocator == "tcmalloc" else UCX)
            self.assertEqual(len(theirs), 8)
            self.assertLess(max(theirs.values()), 20, "UCX does not cache")
            for loading, prefix in itertools.product(LOADINGS, ((), (TESTS / "without", "--userfaultfd"))):
                with self.subTest(allocator=allocator, loading=loading, userfaultfd=not prefix):
                    ours = registrations(allocator, *LOADINGS[loading], prefix)
                    self.assertEqual({cell: (ours[cell], theirs[cell]) for cell in theirs if ours[cell] > theirs[cell]}, {})
                    self.assertEqual((ours["mapped,main"], ours["mapped,other"]), (10, 10))


if __name__ == "__main__":
    unittest.main()
