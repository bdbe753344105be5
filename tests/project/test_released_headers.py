"""Programs that were built against the headers of a release run with today's library."""
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

TOP = Path(__file__).resolve().parents[2]
LIB = Path(os.environ["PINWATCH_BUILD"]) / "lib"
RELEASES = ["f012f54", "6c77844"]


class ReleasedHeaders(unittest.TestCase):
    def test_the_programs_of_each_release(self):
        for commit in RELEASES:
            old = Path(self.enterContext(tempfile.TemporaryDirectory()))
            archive = subprocess.check_output(["git", "-C", TOP, "archive", commit, "include", "examples", "tests/field/user.c"])
            subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)

            def output(compiler, *sources, arguments=()):
                subprocess.run([*compiler.split(), "-O1", "-I.", "-Iinclude", *sources, "-o", "program", f"-L{LIB}", f"-Wl,-rpath,{LIB}",
                                "-lpinwatch", "-luring", "-libverbs"], cwd=old, check=True)
                return subprocess.check_output([old / "program", *arguments], text=True, timeout=120)

            self.assertIn("never stale", output("cc", "tests/field/user.c"))
            self.assertIn("12 messages, 3 registrations, 0 wrong",
                          output("c++ -std=c++20", "examples/own_cache.cpp", "examples/loopback/io_uring.cpp", "examples/loopback/verbs.cpp"))


if __name__ == "__main__":
    if any(subprocess.run(["git", "-C", TOP, "cat-file", "-e", commit]).returncode for commit in RELEASES):
        print("skipped: this checkout lacks the history with the released headers")
        sys.exit(77)
    unittest.main()
