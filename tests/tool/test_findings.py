"""Each bug gets its finding, with its line. tests/guest has those that need a verbs device."""
import os
import pty
import re
import subprocess
import unittest

from installed import BUILD, SUBJECT, line_of, run, scratch, tool, unwrapped


def findings(*command, **variables):
    result = run("run", "--quiet", "--error-exitcode", "9", "--", *command, env=variables)
    return result.returncode, [unwrapped(text) for text in result.stderr.split("pinwatch: ")[1:]]


class Findings(unittest.TestCase):
    def expect(self, how, *patterns):
        status, texts = findings(SUBJECT, how)
        if status == 77:
            self.skipTest("other processes hold too much of this user's locked memory")
        self.assertEqual(status, 0)
        for pattern in patterns:
            self.assertEqual(sum(bool(re.match(pattern, text)) for text in texts), 1, (pattern, texts))

    @staticmethod
    def at(label, mark):
        return rf"{label} at: #0 \w+ at \S*subject.c:{line_of(mark)} "

    def test_an_unmap_under_a_registration_is_a_notice_and_a_leak_a_warning(self):
        registered = self.at("registered", "the registering line")
        self.expect("liburing",
                    rf"notice: memory was unmapped under a live registration, 1 time {self.at('released', 'the guilty line')}"
                    rf".*{registered}.*To do: .* used again\.$",
                    rf"warning: 1 registration was never deregistered, 64 KiB in all {registered}.*To do:")

    def test_registering_again_and_again(self):
        self.expect("repeat", r"warning: the same buffers were registered again 19 times, which took [1-9][\d.]* [um]s "
                    + self.at("registered", "the repeating line") + r".*To do: Keep them registered, or cache them with pinwatch_acquire\.$")

    def test_a_stack_ends_at_main(self):
        self.expect("repeat", r"warning: the same buffers .* main at \S*subject.c:\d+ To do:")

    def test_the_peak_against_the_limit(self):
        self.expect("greedy", r"warning: pinned memory peaked at 1\.5\d* MiB in pid \d+.*, 8\d % of the memlock limit of 1.75 MiB "
                    + self.at("reached", "the greedy line"))

    def test_a_correct_program_gets_only_its_peak(self):
        for command in ([SUBJECT, "unregister"], [BUILD / "examples/stale-demo", "pinwatch"]):
            status, texts = findings(*command)
            self.assertEqual((status, [text.split(" at ")[0] for text in texts[:-1]]), (0, ["notice: pinned memory peaked"]))

    def test_a_stripped_program_has_module_and_offset(self):
        subprocess.run(["strip", SUBJECT, "-o", scratch / "stripped"], check=True)
        self.assertRegex(findings(scratch / "stripped", "repeat")[1][0], r"registered at: #0 stripped\+0x[0-9a-f]+ ")

    def test_an_allocators_setting_is_advised_only_if_that_allocator_has_unmapped(self):
        for how, library, wanted in (("liburing", "", []), ("free", "", ["GLIBC_TUNABLES"]), ("trim", "", ["GLIBC_TUNABLES"]),
                                     ("liburing", "libjemalloc.so.2", []), ("free", "libjemalloc.so.2", ["MALLOC_CONF"])):
            text = " ".join(findings(SUBJECT, how, LD_PRELOAD=library, MALLOC_CONF="dirty_decay_ms:0")[1])
            self.assertEqual(("live registration" in text, re.findall("([A-Z_]{9,})=", text)), (True, wanted), text)

    def test_one_unmap_is_printed_and_counted_once_however_many_buffers_it_hits(self):
        ran = run("run", "--json", scratch / "trace", "--", SUBJECT, "many")
        for text in (ran.stderr, run("report", "--events", scratch / "trace").stdout):
            self.assertEqual([text.count(part) for part in ("pinwatch: invalidation:", "  hit io_uring", "source hook")], [2, 32, 2], text)
            self.assertIn("under a live registration, 2 times", text)

    def test_the_advised_glibc_setting_stops_the_churn(self):
        notice = next(text for text in findings(SUBJECT, "free")[1] if "GLIBC_TUNABLES" in text)
        def changes(**variables):
            return run("run", "--all", "--quiet", "--min-size", "32M", "--", "perl", "-e", "for (1..3) { my $s = 'x' x $ARGV[0]; undef $s }",
                       str(64 << 20), env=variables).stderr
        self.assertIn("other release", changes())
        self.assertNotIn("other release", changes(GLIBC_TUNABLES=re.search(r"GLIBC_TUNABLES=(\S+)", notice)[1]))


class Output(unittest.TestCase):
    def test_it_fits_100_columns(self):
        long = scratch / ("n" * 240)
        subprocess.run(["strip", SUBJECT, "-o", long], check=True)
        results = [run("run", "--all", "--", long, "liburing"), run("run", "--", SUBJECT, "repeat"), run("run", "--", "m" * 240),
                   run("doctor"), run("top", "--count", "1"), run("--help"),
                   *(run(command, "--help") for command in ("run", "attach", "report", "top", "doctor"))]
        for result in results:
            text = (result.stdout + result.stderr).replace(str(tool), "pinwatch")
            self.assertIn(max(map(len, text.splitlines())), range(20, 101), text)

    def test_it_has_colour_only_on_a_terminal_and_without_no_color(self):
        def on_a_terminal(**variables):
            ours, theirs = pty.openpty()
            subprocess.run([tool, "run", "--quiet", "--", SUBJECT, "unregister"], stdout=subprocess.DEVNULL, stderr=theirs,
                           env=variables, check=True)
            text = os.read(ours, 4096)
            os.close(ours)
            os.close(theirs)
            return text
        self.assertIn(b"\x1b[1;36mnotice\x1b[0m", on_a_terminal())
        self.assertIn(b"pinwatch: notice: ", on_a_terminal(NO_COLOR="1"))
        self.assertIn("pinwatch: notice: ", run("run", "--", SUBJECT, "unregister").stderr)


if __name__ == "__main__":
    unittest.main()
