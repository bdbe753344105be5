"""`pinwatch selftest` from an installed tree that was moved, on io_uring, a simulated card and the fake GPUs."""
import json
import os
import resource
import shutil
import subprocess
import sys
import unittest
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tool"))
from installed import BUILD, prefix, scratch, tool, unwrapped  # noqa: E402

TESTS = BUILD / "tests"
FAKE_GPUS = {"LD_LIBRARY_PATH": str(TESTS / "fake-cuda")}
BROKEN = str(TESTS / "broken/libpinwatch.so.0")
STATUSES = {"passed": 0, "failed": 1, "inconclusive": 3}


def card(traits=""):
    return {"LD_LIBRARY_PATH": f"{TESTS}/pinning-verbs:{TESTS}/fake-cuda", "LD_PRELOAD": str(TESTS / "libsimulated-card.so"),
            "SIMULATED_CARD": traits}


def selftest(*words, env=None, through=(), **more):
    return subprocess.run([*through, tool, "selftest", *words], env={**os.environ, **(env or {})}, capture_output=True, text=True,
                          timeout=600, **more)


def by_name(items):
    return {item["name"]: item for item in items}


def verdicts(items):
    return {item["name"]: item["verdict"] for item in items}


def as_a_user(memlock):
    def become():
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (memlock, memlock))
        os.setuid(100000 + os.getpid())  # io_uring counts locked memory for each user
    return {"preexec_fn": become, "cwd": "/"}


class Selftest(unittest.TestCase):
    def report(self, verdict, *words, **more):
        done = selftest("--json", *words, **more)
        report = json.loads(done.stdout)
        self.assertEqual((report["verdict"], done.returncode), (verdict, STATUSES[verdict]), done.stdout)
        return report

    def checks(self, verdict, device, *words, **more):
        (found,) = self.report(verdict, "--device", device, *words, **more)["devices"]
        return by_name(found["checks"])

    def needs_root(self):
        if os.geteuid() != 0:
            self.skipTest("needs root, to become a user that has locked nothing")


class OnIoUring(Selftest):
    def test_the_table_has_each_check_and_the_times(self):
        done = selftest("--device", "io_uring")
        self.assertEqual((done.returncode, done.stderr), (0, ""), done.stdout)
        for check in ("transfer", "stale_hits", "keys", "times"):
            self.assertRegex(done.stdout, rf"(?m)^  passed +{check} ")
        self.assertRegex(done.stdout, r"(?m)^ +64 KiB +[\d.]+ .s +- +[\d.]+ .s$")
        self.assertTrue(done.stdout.endswith("Result: passed. pinwatch kept its guarantees on io_uring.\n"))
        self.assertLessEqual(max(map(len, done.stdout.splitlines())), 100)

    def test_only_the_listed_limits_of_each_mode_are_stale(self):
        def cases(sources):
            return by_name(self.checks("passed", "io_uring", env={"PINWATCH_SOURCES": sources})["stale_hits"]["cases"])
        hooks = cases("hooks")
        self.assertEqual(hooks["madv_dontneed/function/anonymous"]["detail"], "the plain cache went stale")
        self.assertEqual(hooks["madv_dontneed/raw/anonymous"]["verdict"], "limit")
        self.assertEqual([name for name, case in hooks.items() if case["verdict"] == "limit" and "/raw/" not in name], [])
        none = cases("none")
        self.assertNotIn("limit", verdicts(none.values()).values())
        self.assertIn("did not cache", none["munmap/function/anonymous"]["detail"])

    def test_a_broken_invalidation_fails(self):
        checks = self.checks("failed", "io_uring", env={"LD_PRELOAD": BROKEN})
        self.assertEqual(verdicts(checks.values()), {"transfer": "passed", "stale_hits": "failed", "keys": "failed", "times": "passed"})
        self.assertIn("stale key", by_name(checks["stale_hits"]["cases"])["free_of_a_large_block"]["detail"])
        self.assertEqual(by_name(checks["keys"]["cases"])["munmap"]["detail"], "the old key still works")

    def test_a_user_with_8_mib_passes_and_one_with_64_kib_is_told_why_not(self):
        self.needs_root()
        (device,) = self.report("passed", "--device", "io_uring", **as_a_user(8 << 20))["devices"]
        self.assertEqual([row["registration_ns"] is not None for row in device["times"]], [True] * 4 + [False])
        checks = self.checks("inconclusive", "io_uring", **as_a_user(64 << 10))
        self.assertRegex(checks["stale_hits"]["detail"], "needs a ulimit -l of .*, and that is 64 KiB")

    def test_a_run_that_can_check_nothing_does_not_pass(self):
        checks = self.checks("inconclusive", "io_uring", through=[TESTS / "without"])
        self.assertEqual(verdicts(checks.values()), {"transfer": "skipped"})
        self.assertIn("refuses io_uring", checks["transfer"]["detail"])

    def test_it_runs_where_libibverbs_does_not_load(self):
        (folder := scratch / "no-verbs").mkdir()
        (folder / "libibverbs.so.1").write_text("")
        report = json.loads(selftest("--json", env={"LD_LIBRARY_PATH": str(folder)}).stdout)
        self.assertEqual(verdicts(report["devices"])["io_uring"], "passed")
        self.assertIn("libibverbs is not installed", json.dumps(report))

    def test_bad_usage_and_a_bad_setting(self):
        for words, message in ((["--bogus"], "--bogus"), (["--device"], "--device"), (["--timeout", "0"], "--timeout"), (["word"], "word"),
                               (["--device", "mlx9_9"], "there is no device mlx9_9; this machine has")):
            done = selftest(*words)
            self.assertEqual((done.returncode, done.stdout), (2, ""))
            self.assertIn(message, done.stderr)
        done = selftest(env={"PINWATCH_SOURCES": "bogus"})
        self.assertEqual((done.returncode, done.stdout), (125, ""))
        self.assertIn("PINWATCH_SOURCES", done.stderr)

    def test_an_installation_without_the_program_says_so(self):
        shutil.copytree(prefix / "bin", scratch / "partial/bin")
        done = subprocess.run([scratch / "partial/bin/pinwatch", "selftest"], capture_output=True, text=True)
        self.assertEqual(done.returncode, 125)
        self.assertIn("cannot run", done.stderr)


class OnASimulatedCard(Selftest):
    def test_every_check_passes_and_the_json_has_the_documented_fields(self):
        report = self.report("passed", "--device", "sim0:1", env=card("reuses_keys"))
        (device,) = report["devices"]
        checks = by_name(device["checks"])
        self.assertEqual(verdicts(device["checks"]), dict.fromkeys("transfer stale_hits keys windows grants preload odp key_order times".split(), "passed"))
        self.assertEqual(verdicts(checks["odp"]["cases"]), {"fallback": "passed", "late_write": "passed"})
        self.assertIn("pinwatch falls back", checks["odp"]["detail"])
        self.assertIn("binds a window for each rkey", checks["preload"]["detail"])
        self.assertRegex(checks["key_order"]["detail"], "at once, last in first out; pinwatch gave 32 different rkeys")
        self.assertEqual((device["kind"], device["facts"]["link_layer"]), ("rdma", "InfiniBand"))
        self.assertNotIn(None, device["times"][0].values())
        manual = (prefix / "share/doc/pinwatch/docs/selftest.md").read_text()
        for fields in (report, report["machine"], device, device["facts"], checks, checks["keys"], checks["keys"]["cases"][0], device["times"][0]):
            self.assertEqual([name for name in fields if f"`{name}`" not in manual], [])

    def test_a_card_without_windows_or_odp_passes_in_a_container(self):
        report = self.report("passed", "--device", "sim0", env=card("no_windows no_odp"), through=[TESTS / "without", "--userfaultfd"])
        checks = by_name(report["devices"][0]["checks"])
        self.assertEqual((report["machine"]["mode"], checks["windows"]["verdict"]), ("hooks", "skipped"))
        self.assertEqual({name for name, verdict in verdicts(checks["grants"]["cases"]).items() if verdict == "passed"},
                         {"registration/fence", "registration/munmap"})
        self.assertIn("has no ODP", checks["odp"]["detail"])
        self.assertIn("binds no windows", checks["preload"]["detail"])

    def test_io_uring_does_not_pass_for_a_card_whose_port_is_down(self):
        report = self.report("inconclusive", env=card("port_down"))
        devices = by_name(report["devices"])
        self.assertEqual((devices["sim0"]["verdict"], devices["io_uring"]["verdict"]), ("skipped", "passed"))
        self.assertEqual(devices["sim0"]["checks"][0]["detail"], "port 1 is not active")
        self.assertIsNotNone(devices["sim0"]["times"][0]["registration_ns"])
        self.assertEqual(self.checks("inconclusive", "sim0:2", env=card())["transfer"]["detail"], "it has no such port")

    def test_a_control_that_does_not_go_stale_shows_nothing(self):
        check = self.checks("inconclusive", "sim0", env=card("never_pins"))["stale_hits"]
        self.assertEqual(check["verdict"], "inconclusive")
        self.assertIn("never went stale", check["detail"])

    def test_faults_of_windows_and_of_odp_are_found(self):
        checks = self.checks("failed", "sim0", env=card("windows_keep_old_keys odp_pins"))
        self.assertEqual([checks[name]["verdict"] for name in ("windows", "preload", "grants", "odp")], ["defect", "passed", "failed", "failed"])
        self.assertIn("binds no windows", checks["preload"]["detail"])
        self.assertEqual(by_name(checks["odp"]["cases"])["fallback"]["detail"], "pinwatch fell back to ODP, and wrong bytes arrived after a remap")

    def test_a_crash_is_a_result_and_the_other_checks_go_on(self):
        checks = self.checks("failed", "sim0", env=card("bind_crashes"), preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CORE, (0, 0)))
        self.assertIn("killed: Aborted", checks["windows"]["detail"])
        self.assertEqual(checks["key_order"]["verdict"], "passed")

    def test_a_hang_is_a_result_and_the_next_device_is_checked(self):
        done = selftest("--json", "--timeout", "2", "--device", "sim0", "--device", "gpu0", env=card("port_hangs"))
        hung, other = json.loads(done.stdout)["devices"]
        self.assertEqual((done.returncode, hung["checks"][0]["detail"]), (1, "it had not ended after 1 s, and was killed"))
        self.assertEqual(other["name"], "gpu0")


class OnTheFakeGpus(Selftest):
    def test_each_gpu_passes_without_a_card(self):
        report = self.report("passed", "--device", "gpu0", "--device", "gpu1", env=FAKE_GPUS)
        for device in report["devices"]:
            checks = by_name(device["checks"])
            self.assertEqual(set(verdicts(checks["driver"]["cases"]).values()), {"passed"})
            cases = by_name(checks["stale_hits"]["cases"])
            self.assertEqual(cases["cuMemMap/cuMemUnmap"]["detail"], "the plain registration went stale")
            self.assertEqual(cases["cuMemAlloc/cuMemFree_v2"]["detail"], "judged by the key alone")
            self.assertIsNotNone(device["times"][0]["hit_ns"])

    def test_a_card_reads_back_each_kind_of_memory(self):
        for traits in ("reads_gpu", "reads_gpu no_dmabuf"):
            (device,) = self.report("passed", "--device", "gpu1", env=card(traits))["devices"]
            cases = by_name(by_name(device["checks"])["stale_hits"]["cases"])
            self.assertEqual((device["facts"]["card"], cases["cuMemAlloc/cuMemFree_v2"]["detail"]), ("sim0", "the plain registration went stale"))
            self.assertIsNotNone(device["times"][0]["registration_ns"])

    def test_a_driver_that_uses_its_ids_again_fails(self):
        done = selftest("--device", "gpu0", env=card("reuses_buffer_ids"))
        self.assertEqual(done.returncode, 1)
        self.assertIn("a_buffer_id_is_never_used_again: failed, this does not hold", unwrapped(done.stdout))

    def test_so_does_a_stale_hit_where_no_hook_makes_up_for_that(self):
        checks = self.checks("failed", "gpu0", env={**card("reads_gpu reuses_buffer_ids"), "PINWATCH_SOURCES": "kernel"})
        self.assertIn("stale key", by_name(checks["stale_hits"]["cases"])["cuMemAlloc/cuMemFree_v2"]["detail"])


if __name__ == "__main__":
    unittest.main()
