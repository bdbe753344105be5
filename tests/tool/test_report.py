"""`pinwatch report`."""
import bz2
import gzip
import html.parser
import json
import lzma
import subprocess
import unittest
from pathlib import Path

from installed import BUILD, SUBJECT, line_of, run, scratch, unwrapped

SAMPLE = Path(__file__).with_name("trace-version-1.jsonl")
LINES = SAMPLE.read_bytes().splitlines()


def report(contents, *flags):
    (scratch / "given").write_bytes(contents)
    return run("report", *flags, "given", cwd=scratch)


def joined(lines):
    return b"\n".join(lines) + b"\n"


def changed(line, **fields):
    return json.dumps({**json.loads(line), **fields}).encode()


class Merging(unittest.TestCase):
    def test_only_what_the_cache_had_to_register_again_is_a_repeat(self):
        miss, through_the_cache = changed(LINES[0], inner=True), changed(LINES[0], pins=False)
        def found(misses):
            return unwrapped(report(joined([LINES[0]] + [miss, through_the_cache] * misses + [through_the_cache] * 20)).stdout)
        self.assertIn("again 9 times", found(10))
        self.assertNotIn("again", found(1))

    def test_the_first_format_is_read_whole(self):
        result = run("report", "--error-exitcode", "9", SAMPLE)
        self.assertEqual((result.returncode, result.stderr), (9, ""))
        self.assertRegex(unwrapped(result.stdout),
                         r"error: a work request used lkey 0x101 after its memory was unmapped, 1 time posted at: #0 post at app.c:30 "
                         r"released at: #0 release at app.c:20 registered at: #0 expose at app.c:10 .*peaked at 64 KiB in rank 0 "
                         r".*summary: 1 registration, 1 invalidation \(1 unmapped; 1 in use\), 1 other release, 2 events lost")

    def test_it_finds_what_run_found(self):
        ran = run("run", "--quiet", "--json", scratch / "one", "--", SUBJECT, "liburing")
        self.assertEqual(run("report", scratch / "one").stdout, ran.stderr)

    def test_ranks_that_wrote_their_own_traces_are_named_and_merged(self):
        for rank in "012":
            subprocess.run([SUBJECT, "repeat"], cwd=scratch, check=True,
                           env={"LD_PRELOAD": BUILD / "lib/libpinwatch-preload.so", "PINWATCH_TRACE": "r%r", "PMI_RANK": rank})
        self.assertRegex(unwrapped(run("report", "r0", "r1", "r2", cwd=scratch).stdout),
                         rf"again 57 times in 3 processes, .* #0 repeat at \S*subject.c:{line_of('the repeating line')} ")

    def test_the_timeline_has_each_event_and_the_pinned_bytes(self):
        report(joined(LINES), "--trace", "timeline")
        events = json.loads((scratch / "timeline").read_text())["traceEvents"]
        self.assertEqual([event["ph"] for event in events], list("MXCiiiiC"))
        self.assertEqual([event["args"]["bytes"] for event in events if event["ph"] == "C"], [65536, 0])


class Variants(unittest.TestCase):
    def test_these_read_as_the_clean_file(self):
        clean = report(joined(LINES), "--events").stdout
        for name, contents in {
            "CRLF": b"\r\n".join(LINES) + b"\r\n",
            "byte order mark": b"\xef\xbb\xbf" + joined(LINES),
            "blank lines": b"\n \r\n" + b"\n\n".join(LINES) + b"\n\t\n",
            "no last newline": b"\n".join(LINES),
            "unknown fields": joined(changed(line, later={"a": [1, None], "[[": '"' + "[" * 99}) for line in LINES),
            "unknown types": joined([b'{"type":"later","version":1}', *LINES]),
            "64 deep": joined([b'{"type":"later","a":' + b"[" * 63 + b"]" * 63 + b"}", *LINES]),
        }.items():
            result = report(contents, "--events")
            self.assertEqual((result.returncode, result.stdout, result.stderr), (0, clean, ""), name)

    def test_a_cut_off_last_line_costs_only_itself(self):
        for length in (1, 40, len(LINES[1]) - 1):
            result = report(joined(LINES) + LINES[1][:length])
            self.assertEqual((result.returncode, result.stdout), (0, report(joined(LINES)).stdout))
            self.assertRegex(result.stderr, rf"warning: given:{len(LINES) + 1}: .*cut off")

    def test_lines_that_end_in_cr_alone_do_not_pass_for_one_that_is_cut_off(self):
        for between in (b"\r", b"\r\r", b" \r "):
            result = report(between.join(LINES) + between)
            self.assertEqual((result.returncode, result.stdout), (125, ""))
            self.assertRegex(result.stderr, r"\Apinwatch: given:1: .*CR alone")

    def test_any_other_bad_line_is_named_and_no_output_is_harmed(self):
        for name in ("old", "older"):
            (scratch / name).write_text("kept")
        for line, why in ((LINES[1][:40], "not valid JSON"), (b"[1]", "not a JSON object"), (b"{}", '"type" is missing'),
                          (changed(LINES[1], start=4096), '"start" is not a string'), (changed(LINES[1], end="0x1g"), "hex string"),
                          (changed(LINES[1], end="0x1"), "lies before"), (changed(LINES[1], pid=2**40), "too large"),
                          (changed(LINES[1], stack=[3]), "not an object"), (changed(LINES[1], version=2), "newer pinwatch"),
                          (b"[" * 65 + b"1" + b"]" * 65, "nested over 64"), (changed(LINES[1], a="x" * 2**20), "longer than 1 MiB")):
            result = report(joined([LINES[0], b"", line, LINES[1]]), "--html", "old", "--trace", "older")
            self.assertEqual((result.returncode, result.stdout), (125, ""), why)
            self.assertRegex(result.stderr, rf"\Apinwatch: given:3: .*{why}")
        self.assertEqual([(scratch / name).read_text() for name in ("old", "older")], ["kept"] * 2)

    def test_two_outputs_may_not_share_a_file_however_it_is_named(self):
        (scratch / "one").write_text("kept")
        (scratch / "link").unlink(missing_ok=True)
        (scratch / "link").symlink_to("one")
        for flags in (["--html", "one", "--trace", "./one"], ["--json", "link", "--html", "one"], ["--json", "new-%p", "--trace", "new-%p"]):
            result = run("run", *flags, "--", "echo", "ran", cwd=scratch)
            self.assertEqual((result.returncode, result.stdout, "two outputs" in result.stderr), (2, "", True), flags)
        self.assertEqual(run("run", "--html", "one", "--", "true", env={"PINWATCH_TRACE": "one"}, cwd=scratch).returncode, 2)
        self.assertEqual((scratch / "one").read_text(), "kept")
        (scratch / "one").write_text("leak:*")
        self.assertEqual(run("run", "--suppressions", "one", "--json", "one", "--", "true", cwd=scratch).returncode, 2)
        self.assertEqual(run("run", "--html", "/dev/null", "--json", "/dev/null", "--", "true").returncode, 0)

    def test_a_compressed_trace_is_named_as_such(self):
        for name, module in (("gzip", gzip), ("xz", lzma), ("bzip2", bz2)):
            result = report(module.compress(joined(LINES)))
            self.assertEqual(result.returncode, 125)
            self.assertRegex(result.stderr, f"given is compressed with {name}; pipe it through")

    def test_an_endless_line_is_refused_at_once(self):
        self.assertIn("/dev/zero:1: it is longer", run("report", "/dev/zero").stderr)

    def test_a_trace_is_never_its_own_output_and_a_missing_one_is_named(self):
        self.assertEqual(report(joined(LINES), "--html", "./given").returncode, 2)
        self.assertEqual((scratch / "given").read_bytes(), joined(LINES))
        for path in ("absent", "."):
            self.assertIn(f"cannot read {path}", run("report", path, cwd=scratch).stderr)

    def test_names_stay_text(self):
        hostile = "<script>&\"'\x1b[31m\x9b\u202e"
        stack = [{"module": hostile, "offset": "0x1", "function": "f", "file": hostile, "line": 1}]
        result = report(joined(changed(line, stack=stack, host=hostile) for line in LINES), "--events", "--html", "page", "--trace", "timeline")
        shown = "<script>&\"'\\x1b[31m\\u009b\\u202e"
        self.assertIn(shown, result.stdout)
        self.assertNotRegex(result.stdout, "[\x1b\x9b\u202e]")
        self.assertIn(hostile, json.loads((scratch / "timeline").read_text())["traceEvents"][0]["args"]["name"])

        class Page(html.parser.HTMLParser):
            tags, text = [], ""
            def handle_starttag(self, tag, attributes):
                self.tags += [tag, *(name for name, _ in attributes)]
            def handle_data(self, data):
                self.text += data
        page = Page()
        page.feed((scratch / "page").read_text())
        self.assertIn(shown, page.text)
        self.assertIn("path", page.tags)
        self.assertFalse({"script", "src", "href"} & set(page.tags))


if __name__ == "__main__":
    unittest.main()
