"""Registrations that fail. The libibverbs and the GPU's driver are simulated, and the pins are real."""
import os
import subprocess
import unittest
from pathlib import Path

from installed import BUILD, run, scratch, unwrapped

LINES = (Path(__file__).parent / "programs/failing.cpp").read_text().splitlines()
as_root = unittest.skipUnless(os.geteuid() == 0, "it needs a user who has pinned nothing else")


def at(mark):
    return rf"at: #0 \w+ at \S*failing.cpp:{next(n for n, line in enumerate(LINES, 1) if f'the {mark} line' in line)} "


class FailedRegistrations(unittest.TestCase):
    def findings(self, how, *flags):
        """The tool's and those of its trace, which must be the same."""
        ran = run("run", "--quiet", *flags, "--json", scratch / "trace", "--", BUILD / "tests/failing", how,
                  env={"LD_LIBRARY_PATH": str(BUILD / "tests/fake-cuda")})
        self.assertEqual(ran.returncode, 0, ran.stdout + ran.stderr)
        live, later = ([part for part in unwrapped(text).split("pinwatch: ") if " failed with " in part]
                       for text in (ran.stderr, run("report", scratch / "trace").stdout))
        self.assertEqual(live, later)
        return live

    def expect(self, how, pattern):
        (finding,) = self.findings(how)
        self.assertRegex(finding, pattern)

    @as_root
    def test_the_memlock_limit_and_who_holds_it(self):
        self.expect("limit", r"warning: a registration of 2 MiB .* ENOMEM, 1 time, because it does not fit the memlock limit of 4 MiB\. "
                             rf"The process had pinned 3\.25 MiB, with 4 registrations failed {at('failing')}"
                             rf""".*3 MiB in 3 registrations made {at("pool's")}.*256 KiB in 1 registration made {at('small')}.*ulimit -l""")

    @as_root
    def test_the_buffers_of_one_call_count_together(self):
        self.expect("ring_limit", rf"""of 6 MiB .* larger than the memlock limit of 4 MiB.* failed {at("ring's")}""")

    @as_root
    def test_a_linked_cache_names_its_caller_once(self):
        self.expect("cache_limit", rf"of 3 MiB .* 1 time, because it does not fit .* failed {at('acquiring')}.*2 MiB in 1 registration made {at('leasing')}")

    @as_root
    def test_a_cache_on_a_ring_has_the_rings_causes(self):
        self.expect("own_limit", "of 1 MiB .* memlock limit of 4 MiB")
        self.expect("own_read_only", "A fixed buffer must be writable")

    @as_root
    def test_the_kernels_limits_on_a_rings_table(self):
        self.expect("own_table", "because all 16384 fixed buffers of the ring are taken")
        self.expect("own_large", "E2BIG, 1 time, because a fixed buffer may have 1 GiB at most")

    @as_root
    def test_a_buffer_that_only_a_newer_kernel_takes(self):
        self.expect("ring_large_limit", "EFAULT, 1 time, because a fixed buffer may have 1 GiB at most|ENOMEM, 1 time, because it is larger than the memlock limit")
        self.expect("ring_large_unmapped", "because some of it is not mapped")

    def test_a_shared_file_on_a_disk(self):
        if subprocess.check_output(["stat", "-f", "-c", "%T", BUILD], text=True).strip() not in ("ext2/ext3", "xfs", "btrfs"):
            self.skipTest("the build is not on a disk")
        self.expect("ring_disk_file", "because it is a shared mapping of a file on a disk")

    def test_memory_that_cannot_be_pinned(self):
        for how, pattern in (("unmapped", f"EFAULT, 1 time, because some of it is not mapped failed {at('failing')}"),
                             ("read_only", "because some of it is read-only .* Ask for no right to write"),
                             ("no_access", "because some of it has no access rights"),
                             ("ring_read_only", "because some of it is read-only .* A fixed buffer must be writable"),
                             ("ring_busy", "EBUSY, 1 time, because the ring has fixed buffers already"),
                             ("cache_unmapped", f"is not mapped failed {at('acquiring')}")):
            with self.subTest(how):
                self.expect(how, pattern)

    def test_a_full_table_of_keys(self):
        self.expect("keys", rf"""EAGAIN, 1 time, because the device has no key left of its 4.* with 4 registrations .*{at("pool's")}""")

    @unittest.skipIf(os.path.exists("/sys/module/nvidia_peermem"), "the module is loaded")
    def test_gpu_memory_without_a_peer_memory_module(self):
        self.expect("gpu", "because it is GPU memory, and no peer-memory module is loaded .*modprobe nvidia-peermem")

    def test_one_that_succeeds_later_is_a_notice_and_nothing_under_the_sanitizer(self):
        self.expect("recovers", "notice: .* A later try succeeded")
        self.assertEqual(self.findings("recovers", "--sanitize"), [])

    def test_a_probe_or_a_list_that_cannot_be_read_gives_nothing(self):
        self.assertEqual(self.findings("probes") + self.findings("ring_bad_list"), [])

    def test_it_can_be_suppressed(self):
        (scratch / "rules").write_text("failed_registration:fail\n")
        self.assertNotIn("failed with", run("run", "--suppressions", scratch / "rules", "--", BUILD / "tests/failing", "unmapped").stderr)


if __name__ == "__main__":
    unittest.main()
