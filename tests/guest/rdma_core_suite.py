"""Runs rdma-core's own tests with and without the preload, and compares the result of each.

    rdma_core_suite.py PRELOAD [MODULE...]

It needs a device, so it runs in the guest. Debian's python3-pyverbs ships the tests, partly gzipped.
"""
import gzip
import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SHIPPED = Path("/usr/share/doc/rdma-core/tests")


def unpack(folder):
    folder.mkdir()
    for path in SHIPPED.iterdir():
        read = gzip.open if path.suffix == ".gz" else open
        with read(path, "rb") as source:
            (folder / path.name.removesuffix(".gz")).write_bytes(source.read())


def run_in_this_process(folder, output, modules):
    import random
    sys.path[:0] = [str(folder.parent), str(folder)]
    sys.argv[1:] = ["--dev", "rxe0", "--gid", "1"]
    from args_parser import parser
    parser.parse_args()
    outcomes = {}

    class Result(unittest.TestResult):
        def startTest(self, test):
            random.seed(test.id())  # the tests draw their sizes and flags
            outcomes[test.id()] = "passed"

        def addSkip(self, test, reason):
            outcomes[test.id()] = f"skipped: {reason}"

        def addError(self, test, error):
            outcomes[test.id()] = f"failed: {error[0].__name__}"

        addFailure = addError

        def stopTest(self, test):
            output.write_text(json.dumps(outcomes))

    unittest.defaultTestLoader.loadTestsFromNames(modules).run(Result())


def outcomes_with(preload, folder, modules):
    output = folder.parent / "outcomes.json"
    output.write_text("{}")
    status = subprocess.run([sys.executable, __file__, "--inside", folder, output, *modules],
                            env={**os.environ, "LD_PRELOAD": preload}).returncode
    return {**json.loads(output.read_text()), "exit status": str(status)}


def varies_by_itself(name, preload, folder):
    """Some tests race the device, as test_resize_cq does. Such a one must have the same results either way."""
    seen = {"": set(), preload: set()}
    for _ in range(20):
        for library, outcomes in seen.items():
            outcomes.add(outcomes_with(library, folder, [name]).get(name))
        if seen[""] == seen[preload]:
            print(f"{name} varies by itself. Run again, it gave {sorted(seen[''])} with and without the preload.")
            return True
    return False


def main(preload, *modules):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "tests"
        unpack(folder)
        modules = [f"tests.{name}" for name in modules or sorted(path.stem for path in folder.glob("test_*.py"))]
        alone, preloaded = (outcomes_with(library, folder, modules) for library in ("", preload))
        different = [name for name in sorted({*alone, *preloaded}) if alone.get(name) != preloaded.get(name)]
        if len(different) <= 3 and "exit status" not in different:
            different = [name for name in different if not varies_by_itself(name, preload, folder)]
    for name in different:
        print(f"{name}: alone {alone.get(name)}; with the preload {preloaded.get(name)}")
    kinds = [outcome.split(":")[0] for outcome in alone.values()]
    print(f"Alone, {kinds.count('passed')} tests passed, {kinds.count('failed')} failed and "
          f"{kinds.count('skipped')} were skipped. With the preload, {len(different)} results differ.")
    return 1 if different or "passed" not in kinds or alone["exit status"] != "0" else 0


if __name__ == "__main__":
    if sys.argv[1] == "--inside":
        run_in_this_process(Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4:])
    else:
        sys.exit(main(*sys.argv[1:]))
