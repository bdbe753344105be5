"""spin accepts each model, and rejects it with any one rule taken out."""
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent

# The scenario in which each rule of protocol.pml matters.
RULES = {
    "UNMAP": ["ALWAYS_MARK_IN_FLIGHT", "INVALIDATE_BEFORE_THE_CALL", "INVALIDATE_UNPUBLISHED", "PUBLISH_BY_COMPARE_AND_SWAP"],
    "DISCARD": ["WAIT_FOR_IN_FLIGHT_UNMAPS", "WATCH_BEFORE_THE_PIN"],
    "RAW": ["WAIT_FOR_THE_READER", "DRAINING_BEFORE_THE_READ", "REGISTER_UNLESS_KNOWN", "UNREGISTER_UNDER_THE_LOCK",
            "FORGET_A_MAPPING_AT_ITS_EVENT", "DISTRUST_DISCARDED_PAGES"],
    "REUSE": ["CHECK_WHERE_THE_ADDRESS_COMES_BACK"],
    "STRICT": ["STRICT_PROBES", "WAIT_AFTER_THE_PROBE", "LOAD_THE_STATE_LAST", "CHECK_UNSEEN_PAGES_ARE_REGISTERED"],
}
SMALL_MODELS = ("keys.pml", "leases.pml", "marks.pml", "module.pml", "ring.pml", "sites.pml")


def rules_in(model):
    return sorted(set(re.findall(r"BREAK_(\w+)", (HERE / model).read_text())))


def verdict(model, *macros):
    with tempfile.TemporaryDirectory() as folder:
        def run(*command, check=True):
            return subprocess.run(command, cwd=folder, check=check, capture_output=True, text=True, timeout=500).stdout
        shutil.copy(HERE / model, folder)
        run("spin", *(f"-D{macro}" for macro in macros), "-a", model)
        run("cc", "-w", "-DSAFETY", "-DMEMLIM=4000", "-o", "pan", "pan.c")
        output = run("./pan", "-m5000000", check=False)
    if found := re.search(r"pan:1: (assertion violated|invalid end state)", output):
        return found.group(1)
    complete = "errors: 0" in output and not re.search("too small|not completed", output)
    return "holds" if complete else output


class Models(unittest.TestCase):
    def check(self, expected, runs):
        with ThreadPoolExecutor(2) as pool:
            for run, result in zip(runs, pool.map(lambda run: verdict(*run), runs)):
                with self.subTest(run):
                    self.assertIn(result, expected)

    def test_they_hold(self):
        self.check(["holds"], [*((model,) for model in SMALL_MODELS), *(("protocol.pml", scenario) for scenario in RULES)])

    def test_each_rule_of_the_protocol_is_needed(self):
        self.assertEqual(sorted(sum(RULES.values(), [])), rules_in("protocol.pml"))
        self.check(["assertion violated"],
                   [("protocol.pml", scenario, f"BREAK_{rule}") for scenario, rules in RULES.items() for rule in rules])

    def test_each_rule_of_the_other_models_is_needed(self):
        self.check(["assertion violated", "invalid end state"],
                   [(model, f"BREAK_{rule}") for model in SMALL_MODELS for rule in rules_in(model)])


if __name__ == "__main__":
    if not shutil.which("spin"):
        print("skipped: spin is not installed")
        sys.exit(77)
    unittest.main()
