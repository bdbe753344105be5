"""Why memory was not cached, or a hit had to ask the kernel."""
import json
import subprocess
import unittest
from pathlib import Path

from installed import BUILD, run, scratch, unwrapped

SLOW = BUILD / "tests/slow"
LINE = next(n for n, line in enumerate(Path(__file__).with_name("slow.cpp").read_text().splitlines(), 1) if "the slow line" in line)
SITE = rf" first at: .*slow.cpp:{LINE} To do: "
HAS_KERNEL_SOURCE = "mode: both" in run("doctor").stdout


class Summary(unittest.TestCase):
    def expect(self, how, pattern, **variables):
        ran = run("run", "--quiet", "--json", scratch / "trace", "--", SLOW, how, input="\n" * 20, env=variables)
        self.assertEqual(ran.returncode, 0, ran.stderr)
        for text in map(unwrapped, (ran.stderr, run("report", scratch / "trace").stdout)):
            self.assertEqual(text.count("slow: "), 1 if pattern else 0, text)
            self.assertRegex(text, f"slow: {pattern}{SITE}" if pattern else "summary")

    def test_memory_that_was_not_cached(self):
        self.expect("plain", None)
        self.expect("large", "memory was not cached 20 times, because it is larger than a limit of the cache")
        self.expect("device", "memory was not cached 20 times, because it is device memory, or has no access rights")
        self.expect("full", "a miss evicted cached memory 19 times, because the cache was full")
        self.expect("plain", "memory was not cached 20 times, because no event source can watch it", PINWATCH_SOURCES="none")

    @unittest.skipUnless(HAS_KERNEL_SOURCE, "without userfaultfd no hit asks the kernel")
    def test_hits_that_asked_the_kernel(self):
        asked = "a hit had to ask the kernel 19 times, because "
        self.expect("plain", asked + "PINWATCH_STRICT is set", PINWATCH_STRICT="1")
        self.expect("plain", asked + "the hooks are off or not trusted", PINWATCH_SOURCES="kernel")
        self.expect("raw", asked + "cached memory was once unmapped by a raw system call")
        self.expect("stack", None)

    def test_what_the_preload_passes_on_counts_only_if_a_buffer_is_registered_again(self):
        once, again = (unwrapped(run("run", "--quiet", "--", BUILD / "tests/other-registrations", *more).stderr) for more in ([], ["again"]))
        self.assertNotIn("slow:", once)
        self.assertRegex(again, r"5 times, because it was registered with remote rights first at: main at \S*other_registrations.cpp.*--linger"
                                r".* 3 times, because it was registered with other flags")

    def test_the_advice_is_for_the_cache_that_the_program_has(self):
        text = unwrapped(run("run", "--quiet", "--", SLOW, "full", input="\n" * 3).stderr)
        self.assertIn("max_pinned_bytes", text)
        self.assertNotRegex(text, "PINWATCH_MAX_(PINNED|GPU)")

    def test_top_does_not_call_a_job_slow_for_its_pools_or_for_what_is_over(self):
        with subprocess.Popen([BUILD / "tests/pools-and-hits"], stdin=subprocess.PIPE, stdout=subprocess.PIPE,
                              env={"LD_PRELOAD": BUILD / "lib/libpinwatch-preload.so"}) as program:
            program.stdout.readline()
            lines = run("top", "--json", "--count", "2", "--interval", "0.05").stdout.splitlines()
            first, second = (next(each for each in json.loads(line)["processes"] if each["pid"] == program.pid) for line in lines)
            self.assertEqual((first["command"], first["hits"], first["misses"], first["regions"], first["slow"]), ("pools-and-hits", 2999, 1, 1, {}))
            self.assertEqual((round(first["hit_rate"], 3), second["hit_rate"], second["lookups_per_second"], second["slow"]), (1, None, 0, {}))
            # The table also counts the processes of other tests.
            self.assertNotRegex(run("top", "--count", "1").stdout, r"not cached 10\d times")

    def test_top_says_the_same(self):
        with subprocess.Popen([SLOW, "large"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as program:
            def work():
                program.stdin.write("\n")
                program.stdout.readline()
                return unwrapped(run("top", "--count", "1").stdout)
            reason = r"slow: memory was not cached \d+ times?, because it is larger than a limit of the cache"
            self.assertRegex(work(), reason)
            self.assertRegex(work(), reason + SITE)  # a process takes a stack only once a tool has looked


if __name__ == "__main__":
    unittest.main()
