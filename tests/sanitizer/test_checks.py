"""The sanitizer's checks on io_uring's fixed buffers, which pin real pages and need no card."""
import json
import os
import re
import subprocess
import tempfile
import unittest
from pathlib import Path

import marks

BUILD = Path(os.environ["PINWATCH_BUILD"])
SOURCE = Path(__file__).with_name("uring_bugs.cpp")
TOOL = BUILD / "bin/pinwatch"
PROGRAM = BUILD / "tests/uring-bugs"
HARMLESS = BUILD / "tests/uring-harmless"


class Checks(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.scratch = Path(folder.name)

    def errors(self, *command, **more):
        return [f"{heading} {title}" for level, heading, title in marks.run(TOOL, *command, **more)[1] if level == "error"]

    def test_each_bug_is_an_error_at_its_line(self):
        for sources in ("both", "hooks"):
            with self.subTest(sources):
                result, _ = marks.check(TOOL, SOURCE, PROGRAM, env={**os.environ, "PINWATCH_SOURCES": sources})
                self.assertRegex(result.stderr, r"\Apinwatch: found a bug at\s+\S*uring_bugs.cpp:\d+;")

    def test_a_trace_without_the_tool_gives_the_same_errors(self):
        trace = self.scratch / "trace"
        subprocess.run([PROGRAM], check=True, capture_output=True, env={
            "LD_PRELOAD": f"{BUILD}/lib/libpinwatch-sanitizer.so:{BUILD}/lib/libpinwatch-preload.so", "PINWATCH_SANITIZE": "1", "PINWATCH_TRACE": trace})
        report = subprocess.run([TOOL, "report", "--error-exitcode", "9", trace], capture_output=True, text=True)
        self.assertEqual(report.returncode, 9)
        self.assertRegex(report.stdout, rf"\s{len(self.errors(PROGRAM))}\s+errors")

    def test_a_correct_program_gets_no_error_under_any_allocator(self):
        for allocator in ("", "libjemalloc.so.2", str(BUILD / "lib/libpinwatch.so")):
            result, findings = marks.run(TOOL, PROGRAM, "correct", env={**os.environ, "LD_PRELOAD": allocator})
            self.assertEqual((result.returncode, result.stdout, [each for each in findings if each[0] != "warning"]), (0, "finished\n", []))

    def test_frees_are_checked_under_another_allocator_and_in_front_of_the_library(self):
        for allocator in ("libjemalloc.so.2", str(BUILD / "lib/libpinwatch.so")):
            found = "\n".join(self.errors(PROGRAM, env={**os.environ, "LD_PRELOAD": allocator}))
            self.assertRegex(found, "(?s)freed while.*written after it was freed: 4 bytes changed from offset 100 ", allocator)

    def test_a_block_is_checked_as_it_leaves_the_quarantine(self):
        line = next(n for n, text in enumerate(SOURCE.read_text().splitlines(), 1) if "the pushed out line" in text)
        (error,) = self.errors(PROGRAM, "written_and_pushed_out", flags=["--quarantine", "64K"])
        self.assertRegex(error, rf"uring_bugs.cpp:{line}: .* from offset 0 ")
        for size in ("1M", "0"):  # it is still there when the program calls _exit, or never was
            self.assertEqual(self.errors(PROGRAM, "written_and_pushed_out", flags=["--quarantine", size]), [])

    @unittest.skipUnless(os.geteuid() == 0, "it needs a user who has pinned nothing else")
    def test_the_quarantine_does_not_push_a_lazy_cache_over_the_memlock_limit(self):
        self.assertEqual(marks.run(TOOL, PROGRAM, "lazy_cache_near_the_limit")[0].stdout, "finished\n")

    def test_the_keys_of_a_linked_cache_are_checked(self):
        marks.check(TOOL, SOURCE.with_name("cached_bugs.cpp"), BUILD / "tests/cached-bugs")

    def test_the_quarantine_breaks_no_correct_program(self):
        for how in ("locked", "holes", "address_space"):
            with self.subTest(how):
                subprocess.run([HARMLESS, how], check=True)
                result, findings = marks.run(TOOL, HARMLESS, how)
                self.assertEqual((result.returncode, findings), (0, []), result.stdout)

    def test_the_buffers_of_a_closed_ring_are_neither_leaked_nor_unmapped_nor_pinned(self):
        def findings(how):
            ran = subprocess.run([TOOL, "run", "--", HARMLESS, how], capture_output=True, text=True)
            self.assertEqual(ran.returncode, -9 if how == "killed" else 0)
            return re.findall(r"pinwatch: (warning: \w+ \w+|notice: memory|invalidation)", ran.stderr)
        for how in ("closed", "replaced", "closed_late", "closed_before_exit", "many_rings", "killed", "exec"):
            self.assertEqual(findings(how), [], how)
        self.assertEqual(findings("left_open"), ["warning: 1 registration"])

    def test_a_registration_has_its_stack_beside_a_fork_or_a_holder_of_the_loaders_lock(self):
        for how in ("fork", "list"):
            for options in ([], ["--sanitize"]):
                with self.subTest(how=how, options=options):
                    ran = subprocess.run([TOOL, "run", *options, "--", BUILD / "tests/beside-the-loader", how], capture_output=True, text=True)
                    self.assertRegex(ran.stderr, r"(?s)1 registration was never deregistered.*\bmain\b.*To do")

    def test_only_the_first_rank_of_a_correct_job_prints_anything(self):
        for rank, lines in (("0", 1), ("7", 0)):
            result, _ = marks.run(TOOL, BUILD / "tests/subject", "unregister", env={"PMI_RANK": rank})
            self.assertEqual((result.returncode, len(result.stderr.splitlines())), (0, lines), result.stderr)

    def test_suppressions(self):
        everything = self.errors(PROGRAM)
        line = re.search(r"uring_bugs.cpp:\d+", next(error for error in everything if "offset 100 " in error))[0]
        def hidden(text):
            (self.scratch / "rules").write_bytes(text.encode())
            return len(everything) - len(self.errors(PROGRAM, flags=["--suppressions", self.scratch / "rules"]))
        for text, count in ((f"write_after_free:{line}", 1), (f"in_flight:{line}", 0), ("*:stale_buffer  # why", 1), ("*:while_reading", 10), ("write_after_free:*_after_unmap", 1),
                            ("\ufeff# why\r\n\r\n stale_key : sanitizer/uring_bugs.cpp \r\n", 2), ("*:uring-bugs", len(everything)), ("*:bugs", 0)):
            self.assertEqual(hidden(text), count, text)
        (self.scratch / "rules").write_text("*:main\n*:correct_in_threads*\n")
        result, _ = marks.run(TOOL, PROGRAM, flags=["--suppressions", self.scratch / "rules"])
        self.assertEqual(result.returncode, 0)
        self.assertRegex(result.stderr, r"\d+\s+findings\s+suppressed")

    def test_a_bad_suppression_is_named_before_the_program_runs(self):
        for text, why in (("leak:a\n\nleaks:b\n", ":3: it must start"), ("leak\n", ":1: it needs a colon"), ("leak:a\rleak:b\r", ":1: .*CR alone")):
            (self.scratch / "rules").write_text(text)
            result, _ = marks.run(TOOL, "echo", "ran", flags=["--suppressions", self.scratch / "rules"])
            self.assertEqual((result.returncode, result.stdout), (2, ""))
            self.assertRegex(" ".join(result.stderr.split()), why)

    def test_every_way_to_register_is_seen_once(self):
        """The library is simulated: no device here has dma-buf or DEVX."""
        subprocess.run([TOOL, "run", "--json", self.scratch / "trace", "--", BUILD / "tests/other-registrations"], check=True, capture_output=True)
        events = [json.loads(line) for line in (self.scratch / "trace").read_text().splitlines()]
        seen = [((int(event["end"], 16) - int(event["start"], 16)) >> 16, hit["kind"], event["type"][:3], hit["revoked"])
                for event in events if (hit := event.get("registration")) and event["type"] != "failed_registration"]
        def life(pages, kind, revoked):
            return [(pages, kind, "reg", False), *[(pages, kind, "inv", revoked)] * (kind != "dmabuf"), (pages, kind, "der", False)]
        self.assertEqual(seen, life(1, "verbs", True) + life(2, "verbs", True) + life(3, "dmabuf", False) + life(4, "devx", False) + life(5, "devx", False))

    def test_they_end_with_their_device(self):
        text = subprocess.run([TOOL, "run", "--", BUILD / "tests/other-registrations", "closed"], check=True, capture_output=True, text=True).stderr
        self.assertNotRegex(text, "warning:|live registration")
        self.assertIn("pinned memory peaked at 256 KiB", text)

    def test_they_are_guarded_without_the_tool(self):
        subprocess.run([BUILD / "tests/other-registrations"], check=True, env={"LD_PRELOAD": BUILD / "lib/libpinwatch-preload.so"})


if __name__ == "__main__":
    unittest.main()
