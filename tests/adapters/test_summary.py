"""PINWATCH_SUMMARY, for the program in summarized.cpp."""
import json
import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

BUILD = Path(os.environ["PINWATCH_BUILD"])
PROGRAM = BUILD / "tests/summarized"


class Summary(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def run_with(self, destination, program=PROGRAM, **variables):
        """Returns what the program printed on stderr."""
        environment = {"LD_PRELOAD": BUILD / "lib/libpinwatch-preload.so", "PINWATCH_SUMMARY": destination, **variables}
        done = subprocess.run([program], env=environment, cwd=self.folder, capture_output=True, text=True, timeout=60)
        if "io_uring" in done.stderr:
            self.skipTest("the simulated device needs io_uring")
        self.assertEqual((done.returncode, done.stdout), (0, ""), done.stderr)
        return done.stderr

    def record(self, **arguments):
        self.assertEqual(self.run_with("summary", **arguments), "")
        return json.loads((self.folder / "summary").read_text().splitlines()[-1])

    def test_text(self):
        lines = self.run_with("1", PINWATCH_SOURCES="hooks", PMI_RANK="7").splitlines()
        self.assertRegex(lines[0], r'^pinwatch: summary of "summarized", process \d+, rank 7$')
        self.assertEqual([line.split(" (")[0].strip() for line in lines[1:]], [
            "mode: hooks", "verbs: on", "windows: on", "ucx: unused", "libfabric: unused", "openmpi: unused", "ummunotify: unused",
            "registrations saved: 7, stale entries dropped: 2, keys revoked: 1"])

    def test_it_is_off_unless_asked_for(self):
        for destination in ("", "0"):
            self.assertEqual(self.run_with(destination), "")
        self.assertEqual(list(self.folder.iterdir()), [])

    def test_each_process_appends_a_line_in_the_folder_where_it_started(self):
        records = [self.record(PMI_RANK=str(rank)) for rank in range(3)]
        self.assertEqual([json.loads(line) for line in (self.folder / "summary").read_text().splitlines()], records)
        for rank, record in enumerate(records):
            self.assertEqual([record[field] for field in ("host", "rank", "program", "registrations_saved", "stale_entries_dropped", "keys_revoked")],
                             [os.uname().nodename, rank, "summarized", 7, 2, 1])

    def test_a_name_can_have_the_rank_and_the_process(self):
        self.run_with("%r-%p", PMI_RANK="3")
        (file,) = self.folder.iterdir()
        self.assertEqual(file.name, f"3-{json.loads(file.read_text())['pid']}")

    def test_an_adapter_that_is_off_says_why(self):
        for variable, value, adapter, reason, saved in (("PINWATCH_WINDOWS", "0", "windows", "PINWATCH_WINDOWS", 4),
                                                        ("PINWATCH_PROTECT", "report", "verbs", "PINWATCH_PROTECT", 0),
                                                        ("PINWATCH_CHECK_KEYS", "1", "verbs", "keys are being checked", 0)):
            record = self.record(**{variable: value})
            self.assertEqual((record["adapters"][adapter]["state"], record["registrations_saved"]), ("off", saved))
            self.assertIn(reason, record["adapters"][adapter]["reason"])

    def test_a_program_that_never_registers_has_not_started_pinwatch(self):
        record = self.record(program="/bin/true")
        self.assertEqual((record["mode"], {adapter["state"] for adapter in record["adapters"].values()}), ("not started", {"unused"}))

    def test_a_programs_name_stays_text(self):
        name = 'a"\x1b[2J\nb'
        program = shutil.copy("/bin/true", self.folder / name)
        self.assertEqual(self.record(program=program)["program"], name)
        self.assertNotIn("\x1b", self.run_with("1", program))

    def test_a_relative_name_in_a_folder_that_is_gone_is_not_written_at_the_root(self):
        name = f"summary-{os.getpid()}"
        self.addCleanup(Path("/", name).unlink, missing_ok=True)
        script = f'mkdir gone && cd gone && rmdir ../gone && PINWATCH_SUMMARY={name} LD_PRELOAD="$0" exec /bin/true'
        ran = subprocess.run(["sh", "-c", script, BUILD / "lib/libpinwatch-preload.so"], cwd=self.folder, capture_output=True, text=True)
        self.assertEqual((Path("/", name).exists(), "cannot be written" in ran.stderr), (False, True))

    def test_a_file_that_cannot_be_written_gives_one_line_and_keeps_the_status(self):
        for destination, error in (("missing/summary", "No such file"), ("/dev/full", "No space"), (".", "Is a directory")):
            self.assertRegex(self.run_with(destination), f"^pinwatch: .*PINWATCH_SUMMARY.*{error}.*\n$")


if __name__ == "__main__":
    unittest.main()
