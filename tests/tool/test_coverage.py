"""A clean run means that something was checked: the summary counts what was, and names what was not."""
import os
import re
import shutil
import subprocess
import sys
import unittest
from pathlib import Path

from installed import BUILD, run, scratch, tool, unwrapped

STARTER = BUILD / "tests/starter"
WAYS = "execve execv execvp execvpe execl execlp execle fexecve posix_spawn posix_spawnp system popen vfork execveat small_stack".split()
as_root = unittest.skipUnless(os.geteuid() == 0, "it needs to change the user")


def checked(*command, flags=()):
    result = run("run", "--sanitize", "--error-exitcode", "9", "--json", scratch / "trace", *flags, "--", *command)
    return result.returncode, result.stdout, unwrapped(result.stderr)


class Transfers(unittest.TestCase):
    def test_they_are_counted_live_and_in_the_trace(self):
        for rounds in (0, 1, 700):
            text = checked(BUILD / "tests/uring-harmless", "transfers", str(rounds))[2]
            for summary in (text, unwrapped(run("report", scratch / "trace").stdout)):
                self.assertRegex(summary, rf"summary: 1 registration, 0 invalidations, {rounds} transfers? followed$")

    def test_a_run_with_nothing_to_check_says_so(self):
        self.assertEqual(checked("true"), (0, "", "pinwatch: summary: 0 registrations, 0 invalidations, 0 transfers followed, so nothing was checked"))
        self.assertIn("so nothing was checked", run("report", scratch / "trace").stdout)

    def test_a_ring_that_the_program_fills_itself_is_named(self):
        self.assertRegex(checked(BUILD / "tests/uring-harmless", "closed")[2],
                         r"notice: the transfers of io_uring with descriptor \d+ were not followed, .* seen at: .* 1 queue not followed$")

    def test_queue_pairs_of_a_vendors_own_calls_are_named_and_give_no_false_error(self):
        """The library is simulated: no device here has mlx5's direct verbs."""
        status, _, text = checked(BUILD / "tests/direct-verbs")
        self.assertEqual(status, 0, text)
        self.assertRegex(text, r"queue pair 0x\w+ were not followed, 1 time, because the program posts or polls there")
        self.assertRegex(text, r"queue pair 0x\w+ were not followed, 1 time, because it or its completion queue is from a vendor")
        self.assertEqual(checked(BUILD / "tests/direct-verbs", "by_verbs")[0], 9)


class Children(unittest.TestCase):
    def test_each_way_to_start_a_program_works_and_fails_the_run_only_without_the_environment(self):
        for way in WAYS:
            with self.subTest(way):
                status, output, text = checked(STARTER, way, "keep")
                self.assertEqual((status, output, "not traced" in text), (0, "a b\n", False))
                status, output, text = checked(STARTER, way, "clear")
                self.assertEqual((status, output), (9, "a b\n"))
                self.assertRegex(text, r"^pinwatch: error: the program (echo|sh) was not traced, 1 time, because its environment .* 1 process not traced")
                self.assertEqual(run("report", "--error-exitcode", "9", scratch / "trace").returncode, 9)

    def test_a_program_that_is_not_found_is_not_named(self):
        self.assertEqual(checked(STARTER, "missing", "clear")[0], 0)
        (scratch / "junk").write_bytes(b"\0")
        (scratch / "junk").chmod(0o755)
        attempt = "import os, sys\ntry: os.execve(sys.argv[1], ['junk'], {})\nexcept OSError: pass"
        self.assertEqual(checked(sys.executable, "-c", attempt, scratch / "junk")[0], 0)

    def test_an_empty_variable_is_as_none(self):
        self.assertEqual(checked("env", "PINWATCH_TRACE_RING=", "true")[0], 9)

    def test_it_is_a_notice_without_the_option_and_can_be_suppressed_by_name(self):
        self.assertIn("notice: the program true was not traced", run("run", "--", "env", "-u", "LD_PRELOAD", "true").stderr)
        (scratch / "rules").write_text("untraced:tru?\n")
        self.assertEqual([checked("env", "-i", name, flags=["--suppressions", scratch / "rules"])[0] for name in ("true", "echo")], [0, 9])

    def test_a_tool_of_its_own_counts(self):
        self.assertEqual(checked(tool, "run", "--", "true")[0], 0)

    @as_root
    def test_another_user_and_another_namespace(self):
        status, _, text = checked("chroot", "--userspec=61234:61234", "/", "true")
        self.assertEqual((status, "true was not traced, 1 time, because it runs as another user" in text), (9, True), text)
        if subprocess.run(["unshare", "--ipc", "true"], stderr=subprocess.DEVNULL).returncode != 0:
            self.skipTest("there are no namespaces")
        self.assertIn("true was not traced, 1 time, because it cannot reach", checked("unshare", "--ipc", "true")[2])

    @as_root
    def test_a_set_user_id_program(self):
        copy = shutil.copy("/bin/true", scratch / "theirs")
        os.chown(copy, 61234, -1)
        os.chmod(copy, 0o4755)
        if "NoNewPrivs:\t1" in Path("/proc/self/status").read_text():
            self.skipTest("this process can gain no rights")
        self.assertIn("error: the program theirs was not traced, 1 time, because it is set-user-ID", checked("env", copy)[2])
        Path(copy).write_text("#!/bin/sh\n")  # the kernel ignores the bit of a script
        os.chmod(copy, 0o4755)
        self.assertEqual(checked("env", copy)[0], 0)

    def test_a_static_program_is_named_and_fails_the_run_only_if_nothing_else_was_traced(self):
        subprocess.run(["cc", "-static", "-xc", "-", "-o", scratch / "static"], input="int main(void) { return 0; }", text=True, check=True)
        status, _, text = checked("env", "-i", scratch / "static")
        self.assertEqual((status, "notice: the program static was not traced" in text), (0, True))
        self.assertEqual((checked(scratch / "static")[0], run("report", "--error-exitcode", "9", scratch / "trace").returncode), (9, 9))
        self.assertNotIn("not traced", checked("env", re.search(r"/\S*/ld-\S*", Path("/proc/self/maps").read_text())[0], "/bin/true")[2])

    def test_one_that_outlives_the_program_is_counted(self):
        self.assertRegex(checked("sh", "-c", "sleep 5 >/dev/null 2>&1 & sleep 0.5")[2], "1 process still running$")


if __name__ == "__main__":
    unittest.main()
