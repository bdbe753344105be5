"""Buffers that UCX and libfabric hold. tests/guest has the same under MPI."""
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import marks

BUILD = Path(os.environ["PINWATCH_BUILD"])
HERE = Path(__file__).parent
TOOL = BUILD / "bin/pinwatch"


class Middleware(unittest.TestCase):
    def test_ucx_in_the_global_scope_and_outside_it(self):
        for scope in ("RTLD_GLOBAL", "RTLD_LOCAL"):
            with self.subTest(scope):
                marks.check(TOOL, HERE / "ucx_bugs.cpp", sys.executable, "-c", f"import ctypes, sys; ctypes.CDLL(sys.argv[1], ctypes.{scope}).run()",
                            BUILD / "lib/libucx-bugs.so", env={**os.environ, "UCX_TLS": "self,tcp", "UCX_NET_DEVICES": "lo"})

    def test_a_program_without_ucx_does_not_find_our_functions(self):
        result, _ = marks.run(TOOL, sys.executable, "-c", "import ctypes; print(hasattr(ctypes.CDLL(None), 'ibv_reg_mr_ex'), hasattr(ctypes.CDLL(None), 'ucp_put_nbx'))")
        self.assertEqual(result.stdout, "False False\n")

    def test_libfabric(self):
        result, findings = marks.check(TOOL, HERE / "fabric_bugs.cpp", BUILD / "tests/fabric-bugs")
        self.assertEqual([title.split(",")[0] for level, _, title in findings if level != "error"],
                         ["the transfers of a libfabric endpoint were not followed"])
        self.assertRegex(" ".join(result.stderr.split()), r"(\d+) transfers followed \(\1 libfabric\), 1 queue not followed")

    def test_fio_with_fixed_buffers_gets_no_warning(self):
        for flags in ([], ["--sanitize"]):
            for more in ([], ["--thread", "--numjobs=2"], ["--mem=mmap", "--registerfiles"]):
                with tempfile.TemporaryDirectory() as folder, self.subTest(flags + more):
                    ran = subprocess.run([TOOL, "run", *flags, "--error-exitcode", "9", "--", "fio", "--name=job", "--ioengine=io_uring", "--fixedbufs", "--iodepth=4",
                                          "--rw=randwrite", "--verify=crc32c", "--size=1M", *more], cwd=folder, capture_output=True, text=True, check=True)
                    self.assertRegex(ran.stderr, "summary: [48] registrations")
                    self.assertNotRegex(ran.stderr, "warning|error")


if __name__ == "__main__":
    unittest.main()
