"""The output in docs/troubleshooting.md is what the tool prints, except for numbers and stacks."""
import os
import re
import unittest
from pathlib import Path

from installed import BUILD, run

PAGE = Path(__file__).resolve().parents[2] / "docs/troubleshooting.md"
# These are from Soft-RoCE, where tests/guest has them.
OF_THE_GUEST = ("NPopenmpi", "mpi_free_early.c", "remote access error")


def sentences(text):
    """What follows "pinwatch: ", "To do: " or the first word of a line of doctor, with its further lines."""
    parts = re.findall(r"(?m)^(?:pinwatch: |  To do: |poor )(.*(?:\n  +(?![ #]|To do:|.* at:).*)*)", text)
    return {re.sub(r"0x\w+|\d+(\.\d+)?( [um]?s\b)?", "N", " ".join(part.split())) for part in parts}


@unittest.skipUnless(os.geteuid() == 0, "two of the runs change their user")
class Troubleshooting(unittest.TestCase):
    def test_each_sentence_is_real(self):
        if "mode: both" not in run("doctor").stdout or os.path.exists("/sys/module/nvidia_peermem"):
            self.skipTest("the page is from a machine with userfaultfd and no peer-memory module")
        def traced(program, how, **variables):
            return run("run", "--quiet", "--", BUILD / "tests" / program, how, input="\n" * 20, env=variables).stderr
        printed = [run("doctor", env={"RDMAV_FORK_SAFE": "1"}).stdout, traced("slow", "plain", PINWATCH_SOURCES="none"),
                   *(traced("slow", how) for how in ("full", "freed", "raw")),
                   *(traced("failing", how, LD_LIBRARY_PATH=str(BUILD / "tests/fake-cuda")) for how in ("limit", "keys", "unmapped", "read_only", "gpu")),
                   run("run", "--sanitize", "--error-exitcode", "1", "--", "chroot", "--userspec=61234:61234", "/", "true").stderr]
        blocks = [block for kind, block in re.findall(r"(?s)```(\w*)\n(.*?)```", PAGE.read_text()) if not kind]
        shown = sentences("".join(block for block in blocks if not any(word in block for word in OF_THE_GUEST)))
        self.assertGreater(len(shown), 20)
        self.assertEqual(shown - sentences("".join(printed)), set())


if __name__ == "__main__":
    unittest.main()
