"""The tool under more events than it can keep."""
import json
import re
import subprocess
import unittest
from pathlib import Path

from installed import SUBJECT, run, scratch, tool


class AMillionEvents(unittest.TestCase):
    def test_a_reader_that_is_stopped_holds_nobody_up_and_all_are_written_or_lost(self):
        def total(rounds):
            path = scratch / "flood"
            script = 'kill -STOP $PPID; "$0" flood "$1"; kill -CONT $PPID'
            run("run", "--all", "--quiet", "--json", path, "--", "sh", "-c", script, SUBJECT, str(rounds))
            events = [json.loads(line) for line in path.read_text().splitlines()]
            return sum(event.get("count", 1) for event in events), sum(event.get("count", 0) for event in events)
        happened, lost = total(1000000)
        self.assertEqual(happened - total(0)[0], 1000000)
        self.assertIn(lost, range(1, happened))

    def test_report_reads_them_in_bounded_memory(self):
        # Every one is a leak with a new address, process and call site, so that each table fills.
        line = (b'{"type":"registration","time_ns":%d,"pid":%d,"start":"0x%x000","end":"0x%x800","pins":true,"stack":[{"offset":"0x1",'
                b'"file":"f","line":%d}],"registration":{"kind":"verbs","start":"0x0","end":"0x1"}}\n')
        def peak_kib(count):
            with subprocess.Popen([tool, "report", "-"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
                for index in range(1, count + 1):
                    process.stdin.write(line % (index, index % 5000, index, index, index))
                process.stdin.flush()
                peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
                self.assertIn(b"summary: %d registrations" % count, process.communicate()[0])
            return peak
        self.assertLess(peak_kib(1000000), min(1.5 * peak_kib(400000), 200 << 10))


if __name__ == "__main__":
    unittest.main()
