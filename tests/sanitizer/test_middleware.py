"""Buffers that UCX and libfabric hold. tests/guest has the same under MPI."""
import os
import sys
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
                            BUILD / "lib/libucx-bugs.so", env={**os.environ, "UCX_TLS": "self"})

    def test_a_program_without_ucx_does_not_find_our_functions(self):
        result, _ = marks.run(TOOL, sys.executable, "-c", "import ctypes; print(hasattr(ctypes.CDLL(None), 'ibv_reg_mr_ex'), hasattr(ctypes.CDLL(None), 'ucp_put_nbx'))")
        self.assertEqual(result.stdout, "False False\n")

    def test_libfabric(self):
        marks.check(TOOL, HERE / "fabric_bugs.cpp", BUILD / "tests/fabric-bugs")


if __name__ == "__main__":
    unittest.main()
