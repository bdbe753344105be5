"""`pinwatch report` on the traces of many ranks."""
import os
import pty
import re
import subprocess
import time
import unittest

import jobs
from installed import run, scratch, tool, unwrapped


def report(*traces, flags=()):
    for number, trace in enumerate(traces):
        (scratch / f"rank-{number}").write_text(trace)
    result = run("report", "--error-exitcode", "9", *flags, *(f"rank-{number}" for number in range(len(traces))), cwd=scratch)
    return result.returncode, unwrapped(result.stdout)


class Joining(unittest.TestCase):
    def test_a_remote_access_error_names_the_line_that_caused_the_revocation(self):
        decoys = (jobs.revocation(2, line=21, key=0x102) + jobs.revocation(2, line=22, start=0x7e0000000000)
                  + jobs.revocation(2, line=23, time=-10**10))
        traces = [jobs.remote_access_error(0, time=5000), decoys, jobs.revocation(1, time=2000)]
        for order in (traces, traces[::-1]):
            status, text = report(*order)
            self.assertEqual(status, 9)
            self.assertRegex(text, r"\A/src/app.c:20: in release, rank 1: pinwatch: error: an RDMA write .* rkey 0x101 got a remote access error in rank 0 "
                                   r".* revoked that key in rank 1 .* at 2026-12-25T12:00:00.000002Z, .* #0 put at /src/app.c:30 .* #0 expose at")
            self.assertRegex(text, r"notice: pinwatch revoked a key because its memory was unmapped, 1 time: rkey 0x102 at 2026-12-25T12:00:00.000000Z")

    def test_without_its_cause_it_is_an_error_only_under_the_sanitizer(self):
        self.assertEqual([report(jobs.remote_access_error(0, sanitized=flag))[0] for flag in (False, True)], [0, 9])

    def test_the_line_that_caused_it_can_suppress_it(self):
        (scratch / "rules").write_text("remote_access_error:app.c:20\n")
        self.assertEqual(report(jobs.remote_access_error(0), jobs.revocation(1), flags=["--suppressions", "rules"])[0], 0)


class Advice(unittest.TestCase):
    def advice(self, *between, first="", middleware=3):
        made = {"pins": True, "stack": jobs.stack("send", 5, middleware)}
        life = jobs.event("registration", 0, **made) + "".join(between) + jobs.event("deregistration", 0, **made)
        return re.search(r"again 9 times.*?To do: (.*?)(\S+ in \w+, rank 0: )?pinwatch:", report(first + life * 10)[1])[1]

    def test_a_middlewares_cache_that_is_off(self):
        self.assertRegex(self.advice(), "the registration cache of UCX is off or too small")
        for name, is_named in (("UCX_RCACHE_ENABLE", True), ("FI_MR_CACHE_MAX_COUNT", False)):
            self.assertEqual(f"off, because of {name}" in self.advice(first=jobs.event("setting", 0, name=name)), is_named)
        self.assertNotIn("UCX", self.advice(middleware=0))

    def test_memory_that_goes_away_is_not_blamed_on_that_cache(self):
        for by_free in (False, True):
            advice = self.advice(jobs.event("invalidation", 0, cause="unmapped", through_glibc=by_free, stack=jobs.stack("drop", 6)))
            self.assertEqual((advice.startswith("Their pages went away"), "GLIBC_TUNABLES" in advice), (True, by_free), advice)


class Ranks(unittest.TestCase):
    def test_a_finding_of_many_ranks_is_shown_once_with_them(self):
        status, text = report(*(jobs.in_flight(rank) for rank in range(1000) if rank not in (500, 502)))
        self.assertEqual((status, text.count("error:")), (9, 1))
        self.assertRegex(text, r"\A/src/app.c:41: in drop, ranks 0-499, 501, 503-999: .* 998 times in 998 processes .* posted at: #0 post at /src/app.c:40 ")

    def test_each_of_many_ranks_is_a_process_of_its_own(self):
        """Together they would be far over the limit, and register the same buffer again. In containers they all have one pid."""
        made = {"pins": True, "memlock": 8 << 20, "stack": jobs.stack("pin", 5)}
        lives = [jobs.event("registration", rank, **made) for rank in range(20000)] + [jobs.event("deregistration", rank, **made) for rank in range(20000)]
        for trace in ("".join(lives), re.sub(r'"host":"\w+"(.*?)"pid":\d+', r'"host":"pod"\1"pid":1', "".join(lives))):
            self.assertRegex(report(trace + jobs.in_flight(19999))[1], r"\A/src/app.c:41: in drop, rank 19999: (?!.*warning).*peaked at 64 KiB")

    def test_a_folder_stands_for_its_traces(self):
        folder = scratch / "job"
        folder.mkdir()
        for rank in range(3):
            (folder / f"rank-{rank}.jsonl").write_text(jobs.in_flight(rank))
        (folder / "notes").write_text("no trace")
        self.assertIn("ranks 0-2", run("report", folder).stdout)

    def test_so_is_a_peak_near_the_limit(self):
        text = report(*(jobs.event("registration", rank, pins=True, memlock=0x11000 << (rank == 3), stack=jobs.stack("pin", 5)) for rank in range(5)))[1]
        self.assertEqual(text.count("peaked"), 1)
        self.assertRegex(text, "ranks 0-2, 4: pinwatch: warning: pinned memory peaked .* in 4 processes")

    def test_a_leak_names_only_the_ranks_that_have_it(self):
        made = {"pins": True, "stack": jobs.stack("pin", 5)}
        text = report(jobs.event("registration", 0, **made) + jobs.event("deregistration", 0, **made), jobs.event("registration", 1, **made))[1]
        self.assertIn("in pin, rank 1: pinwatch: warning: 1 registration was never", text)

    def test_a_middleware_may_end_its_own_receives_but_not_the_users(self):
        def released_by_middleware(posted_by_middleware):
            return jobs.event("in_flight", 0, holder="ucx", cause="deregistered", operation="receive", stack=jobs.stack("open", 1, posted_by_middleware),
                              release_stack=jobs.stack("close", 2, middleware=3))
        self.assertEqual([report(released_by_middleware(frames))[0] for frames in (3, 0)], [0, 9])
        of_its_own = released_by_middleware(3)
        self.assertEqual([report(trace)[0] for trace in (of_its_own, of_its_own.replace("ucp_step_2", "PMPI_Free_mem"))], [0, 9])

    def test_a_work_request_of_ucx_counts_only_through_its_own_call(self):
        served = jobs.in_flight(0).replace('"kind":"ucx"', '"kind":"verbs"')
        self.assertEqual([report(trace)[0] for trace in (served, served.replace("libucp", "libuct"))], [0, 9])

    def test_long_files_are_read_in_order_and_the_first_bad_one_is_named(self):
        long = [jobs.revocation(rank) * 30000 for rank in range(3)]
        text = report(*long, flags=["--trace", "timeline"])[1]
        self.assertRegex(text, "90000 invalidations")
        self.assertEqual(re.findall(r'"name":"rank (\d)', (scratch / "timeline").read_text()), ["0", "1", "2"])
        report(long[0] + "bad\n", "worse\n", long[2])
        self.assertRegex(run("report", "rank-0", "rank-2", "rank-1", cwd=scratch).stderr, r"\Apinwatch: rank-0:30001: ")

    def test_there_is_a_progress_bar_on_a_terminal_only(self):
        def stderr_to(stream):
            with subprocess.Popen([tool, "report", "-"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=stream, text=True, bufsize=1) as process:
                for _ in range(10):
                    process.stdin.write(jobs.in_flight(0))
                    time.sleep(0.1)
                return process.communicate()[1]
        ours, theirs = pty.openpty()
        stderr_to(theirs)
        os.write(theirs, b"end")
        shown = b""
        while not shown.endswith(b"end"):
            shown += os.read(ours, 4096)
        self.assertRegex(shown, rb"\A(reading [\d.]+ K?i?B +\r)+ +\rend")
        self.assertEqual(stderr_to(subprocess.PIPE), "")


if __name__ == "__main__":
    unittest.main()
