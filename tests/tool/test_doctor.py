"""`pinwatch doctor`. tests/guest has it with a device."""
import json
import os
import subprocess
import unittest

from installed import BUILD, run, tool, unwrapped


class Doctor(unittest.TestCase):
    def test_each_choice_of_sources_is_its_rung(self):
        if not json.loads(run("doctor", "--json").stdout)["checks"]["userfaultfd"]["ok"]:
            self.skipTest("the kernel refuses userfaultfd")
        for sources in ("both", "hooks", "kernel", "none"):
            found = json.loads(run("doctor", "--json", env={"PINWATCH_SOURCES": sources}).stdout)
            self.assertEqual(found["rung"], sources)
            self.assertEqual("PINWATCH_SOURCES" in str(found["checks"]), sources != "both")

    def test_gpu_caching_changes_nothing_in_it(self):
        self.assertEqual(run("doctor", "--json", env={"PINWATCH_GPU": "cuda"}).stdout, run("doctor", "--json").stdout)

    def test_a_missing_module_is_a_fault_only_if_it_is_asked_for(self):
        if os.path.exists("/dev/pinwatch"):
            self.skipTest("the module is loaded")
        module = json.loads(run("doctor", "--json").stdout)["checks"]["module"]
        self.assertEqual((module["ok"], module["found"]), (True, "not loaded"))
        for command in (["doctor"], ["run", "--", "echo", "started"]):
            failed = subprocess.run([tool, *command], capture_output=True, text=True, env={"PINWATCH_SOURCES": "module"})
            self.assertEqual((failed.returncode, failed.stdout), (125, ""))
            self.assertIn("/dev/pinwatch", failed.stderr)

    def test_it_names_what_a_container_refuses(self):
        def doctor(*flags):
            return subprocess.run([BUILD / "tests/without", tool, "doctor", *flags], capture_output=True, text=True, check=True).stdout
        found = json.loads(doctor("--json"))
        self.assertEqual(found["rung"], "hooks")
        for name in ("userfaultfd", "membarrier", "io_uring"):
            self.assertFalse(found["checks"][name]["ok"])
            self.assertIn(found["checks"][name]["advice"], unwrapped(doctor()))
        self.assertIn("seccomp", found["checks"]["userfaultfd"]["advice"])

    def test_it_says_that_code_cannot_be_written_and_what_is_left(self):
        found = json.loads(subprocess.run([BUILD / "tests/without", "--writing-code", tool, "doctor", "--json"], capture_output=True, check=True).stdout)
        self.assertEqual(found["rung"], "kernel" if found["checks"]["userfaultfd"]["ok"] else "none")
        self.assertEqual(found["checks"]["hooks"]["found"], "glibc's code cannot be written")

    def test_it_says_which_trial_an_old_kernel_fails_and_what_follows(self):
        old = (BUILD / "tests/without", "--linux-4.18", tool, "doctor", "--json")
        found = json.loads(subprocess.run(old, capture_output=True, text=True, check=True).stdout)
        self.assertEqual(found["rung"], "hooks")
        self.assertIn(found["checks"]["userfaultfd"]["found"], ["has no write protection"] + ["refused"] * bool(os.geteuid()))
        self.assertIn("each fork invalidates", found["checks"]["fork"]["advice"])
        self.assertEqual(found["checks"]["mappings"]["found"], "read as text")


if __name__ == "__main__":
    unittest.main()
