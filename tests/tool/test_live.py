"""`pinwatch attach` and `pinwatch top`."""
import os
import re
import signal
import subprocess
import time
import unittest
from pathlib import Path

from installed import BUILD, read, run, scratch, tool, unwrapped


class Live(unittest.TestCase):
    def start(self, *command, **more):
        process = subprocess.Popen(command, stdin=subprocess.PIPE, text=True, bufsize=1, **more)
        self.addCleanup(process.__exit__, None, None, None)
        self.addCleanup(process.kill)
        return process

    def setUp(self):
        self.program = self.start(BUILD / "tests/live", stdout=subprocess.PIPE)
        self.assertEqual(self.program.stdout.readline(), "done\n")
        self.pid = str(self.program.pid)

    def work(self, buffers):
        self.program.stdin.write(f"{buffers}\n")
        self.assertEqual(self.program.stdout.readline(), "done\n")

    def attach(self, *flags):
        watcher = self.start(tool, "attach", *flags, "--json", scratch / "live", self.pid, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        self.assertIn("attached", watcher.stderr.readline())
        return watcher

    def detach(self, watcher):
        watcher.send_signal(signal.SIGINT)
        text = watcher.communicate(timeout=60)[0]
        self.assertEqual(watcher.returncode, 0)
        return unwrapped(text)

    def expect_a_clean_end(self):
        self.work(3)
        self.program.stdin.close()
        self.assertEqual(self.program.wait(60), 0)

    def test_attach_shows_what_happens_meanwhile_and_nothing_else(self):
        for buffers in (2, 3):
            self.work(5)
            watcher = self.attach()
            self.work(buffers)
            self.assertRegex(self.detach(watcher), rf"#0 main at \S*live.cpp:\d+ .* {buffers} invalidations")
            self.assertEqual([event["pid"] for event in read(scratch / "live")], [self.program.pid] * buffers)
        self.expect_a_clean_end()

    def test_it_ends_with_the_process(self):
        watcher = self.attach()
        self.expect_a_clean_end()
        self.assertIn("4 invalidations", watcher.communicate(timeout=60)[0])  # the last is of the buffer that it kept

    def test_a_killed_tool_leaves_the_program_alone_and_its_place_free(self):
        watcher = self.attach()
        self.assertIn("being traced already", run("attach", self.pid).stderr)
        watcher.kill()
        watcher.wait()
        self.work(20000)
        watcher = self.attach()
        self.work(1)
        self.assertRegex(self.detach(watcher), r"summary: 1 registration, 1 invalidation \([^)]*\)$")
        self.expect_a_clean_end()

    def test_a_stopped_tool_shows_what_it_lost(self):
        watcher = self.attach("--quiet")
        watcher.send_signal(signal.SIGSTOP)
        began = time.monotonic()
        self.work(12000)
        watcher.send_signal(signal.SIGCONT)
        if time.monotonic() - began > 4:
            self.skipTest("so slow that the program may have taken the tool for dead")
        self.assertRegex(self.detach(watcher), r" \d+ events lost")
        events = read(scratch / "live", ("registration", "invalidation", "deregistration", "lost"))
        self.assertEqual(sum(event.get("count", 1) for event in events), 3 * 12000)

    def test_top(self):
        self.work(7)
        rows = [line.split() for line in run("top", "--count", "2", "--interval", "0.3").stdout.splitlines() if line.split()[0] == self.pid]
        self.assertEqual(rows[1][1:], ["-", "live", "0", "-", "1", "16", "KiB", "0", "B", "7", "0"])
        self.assertIn(rows[0][4], (f"{100 * 63 / 71:.1f}%", "-"))  # the second if it answered late

    def test_another_user_sees_nothing(self):
        if os.geteuid() != 0:
            self.skipTest("only root can be another user")
        nobody = {"user": 65534, "group": 65534, "extra_groups": [], "cwd": "/"}
        self.assertIn("Permission denied", run("attach", self.pid, **nobody).stderr)
        self.assertIn("No process", run("top", "--count", "1", **nobody).stdout)

    def test_what_is_shared_has_no_name_and_is_the_users_alone(self):
        self.attach()
        shared = re.findall(r" ...s \S+ \S+ \d+ +(.*)", Path(f"/proc/{self.pid}/maps").read_text())
        self.assertEqual(shared, ["/memfd:pinwatch-status (deleted)"])
        modes = [path.stat().st_mode & 0o777 for path in Path(f"/proc/{self.pid}/fd").iterdir() if os.readlink(path) in shared]
        self.assertEqual(modes, [0o600])

    def test_a_process_without_the_library_is_refused(self):
        self.assertIn("does not have pinwatch", run("attach", str(os.getpid())).stderr)
        self.assertIn("No such process", run("attach", "2147483647").stderr)


if __name__ == "__main__":
    unittest.main()
