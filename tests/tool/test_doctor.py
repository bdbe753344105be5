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

    def test_the_gpus_line(self):
        """The driver is the fake one."""
        def examined(**variables):
            found = json.loads(run("doctor", "--json", env={"LD_LIBRARY_PATH": str(BUILD / "tests/fake-cuda"), **variables}).stdout)
            return found["checks"].pop("GPU"), found
        (off, rest), (on, same) = examined(), examined(PINWATCH_GPU="cuda")
        self.assertEqual((off["ok"], on["ok"], rest), (False, True, same))
        self.assertRegex(on["found"], r"^\d+ GPUs, dma-buf yes, peer-memory module (yes|no), caching on$")
        self.assertIn("PINWATCH_GPU=cuda", off["advice"])
        self.assertRegex(run("doctor").stdout, r"(?m)^\w+ +GPU ")

    def test_it_names_each_setting_that_turns_something_off_and_no_other(self):
        off = {"FI_MR_CACHE_MONITOR": "memhooks", "RDMAV_FORK_SAFE": "1", "IBV_FORK_SAFE": "yes", "PINWATCH_ADAPTERS": "ucx", "PINWATCH_PROTECT": "report",
               "PINWATCH_WINDOWS": "0", "PINWATCH_CHECK_KEYS": "1", "PINWATCH_SOURCES": "hooks", "FI_MR_CACHE_MAX_COUNT": "0", "UCX_RCACHE_ENABLE": "n",
               "UCX_IB_REG_METHODS": "direct\x1b[2J", "OMPI_MCA_mpi_leave_pinned": "false"}
        harmless = {"PINWATCH_ADAPTERS": "ucx,libfabric,openmpi,ummunotify", "PINWATCH_PROTECT": "odp", "PINWATCH_WINDOWS": "1", "PINWATCH_SOURCES": "both", "FI_MR_CACHE_MAX_COUNT": "100",
                    "UCX_RCACHE_ENABLE": "try", "UCX_IB_REG_METHODS": "rcache,direct", "UCX_IB_FORK_INIT": "n"}
        for variables, named in ((off, off), (harmless, {})):
            self.assertEqual({each["name"]: each["value"] for each in json.loads(run("doctor", "--json", env=variables).stdout)["settings"]}, named)
        text = run("doctor", env=off).stdout
        self.assertEqual([name for name in off if f"poor setting       {name}=" not in text], [])
        self.assertNotIn("\x1b", text)

    def test_it_fails_below_the_mode_that_is_required(self):
        modes = ["none", "hooks", "kernel", "both", "module"]
        for sources, met in (("none", ["none"]), ("hooks", ["none", "hooks"]), ("kernel", ["none", "kernel"]), ("both", modes[:4])):
            if json.loads(run("doctor", "--json", env={"PINWATCH_SOURCES": sources}).stdout)["rung"] != sources:
                self.skipTest("the kernel refuses userfaultfd")
            statuses = [run("doctor", "--require", mode, env={"PINWATCH_SOURCES": sources}).returncode for mode in modes]
            self.assertEqual(statuses, [int(mode not in met) for mode in modes], sources)
        self.assertEqual(run("doctor", "--require", "best").returncode, 2)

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
