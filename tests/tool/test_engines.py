"""Domains, chunks and background requests in the tool."""
import json
import subprocess
import unittest

from installed import BUILD, read, run, scratch, unwrapped

ENGINE = BUILD / "tests/engine"


class Engines(unittest.TestCase):
    def test_a_run_and_the_report_of_its_trace(self):
        path = scratch / "engine.jsonl"
        live = run("run", "--json", path, "--", ENGINE, input="\n")
        self.assertEqual(live.returncode, 0, live.stderr)
        again = run("report", "--events", path)
        for text in (unwrapped(live.stderr), unwrapped(again.stdout + again.stderr)):
            self.assertRegex(text, r"hit pinned chunk \S+ \([^)]*\), domains 0 1 2 3 4 5 6 7 8, lkey")
            self.assertRegex(text, r"hit request \S+ \([^)]*\), cancelled")
            self.assertIn("18 registrations, 2 invalidations", text)
            self.assertIn("18 keys made in the background, 1 request cancelled", text)
            self.assertNotIn("registered again", text)
        chunks = [event for event in read(path, ("registration",)) if event["registration"].get("chunk")]
        self.assertCountEqual([int(event["registration"]["domains"], 16) for event in chunks], 2 * [1 << n for n in range(9)])
        for event in chunks:
            self.assertTrue(event["background"])
            self.assertIn("main", [frame.get("function") for frame in event["stack"]])

    def test_a_key_of_64_bits(self):
        region = {"start": "0x1000", "end": "0x2000"}
        path = scratch / "wide.jsonl"
        path.write_text(json.dumps({"type": "invalidation", "cause": "unmapped", **region,
                                    "registration": {"kind": "pinned", "wide_key": "0xabcd00001234", **region}}) + "\n")
        result = run("report", "--events", "--key", "0xabcd00001234", path)
        self.assertIn("rkey 0xabcd00001234", result.stdout + result.stderr)

    def test_top(self):
        with subprocess.Popen([ENGINE], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as engine:
            self.assertEqual(engine.stdout.readline(), "done\n")
            shown = run("top", "--count", "2", "--interval", "0.3").stdout
            engine.communicate("\n")
        self.assertIn(f"pid {engine.pid}: 9 domains share regions, 1 request in the background", shown)


if __name__ == "__main__":
    unittest.main()
