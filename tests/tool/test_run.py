"""`pinwatch run`."""
import os
import shutil
import signal
import subprocess
import sys
import unittest

from installed import BUILD, SOURCE, SUBJECT, line_of, prefix, read, run, scratch, size, tool, trace, unwrapped


class Installation(unittest.TestCase):
    def test_a_c_program_builds_and_runs_against_it(self):
        self.assertTrue((prefix / "lib/libpinwatch-preload.so").exists())
        program = "#include <pinwatch/pinwatch.h>\nint main(void) { return !(pinwatch_features() & PINWATCH_HAS_HOOKS); }\n"
        subprocess.run(["cc", "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-xc", "-", "-o", scratch / "user",
                        "-I", prefix / "include", "-L", prefix / "lib", "-lpinwatch"], input=program, text=True, check=True)
        subprocess.run([scratch / "user"], env={"LD_LIBRARY_PATH": prefix / "lib"}, check=True)

    def test_the_installed_libraries_are_the_ones_loaded(self):
        mapped = [line for line in run("run", "--", "cat", "/proc/self/maps").stdout.splitlines() if "libpinwatch" in line]
        self.assertTrue(mapped)
        self.assertTrue(all(str(prefix) in line for line in mapped), mapped)


class Events(unittest.TestCase):
    def test_an_unmap_under_a_fixed_buffer_names_the_guilty_line(self):
        for how, index in (("liburing", 0), ("syscall", 0), ("update", 5)):
            with self.subTest(how):
                result, (event,) = trace(SUBJECT, how)
                address, pid = result.stdout.split()
                self.assertEqual((event["type"], event["cause"], event["source"]), ("invalidation", "unmapped", "hook"))
                self.assertEqual((event["start"], size(event)), (address, 65536))
                self.assertEqual((event["pid"], event["tid"]), (int(pid), int(pid)))
                top = event["stack"][0]
                self.assertEqual((top["function"], top["line"]), ("guilty_function", line_of("the guilty line")))
                hit = event["registration"]
                self.assertEqual((hit["kind"], hit["lkey"]), ("io_uring", index))
                self.assertIn("pin", [frame.get("function") for frame in hit["stack"]])
                self.assertIn(f"invalidation: unmapped {address}-", result.stderr)
                self.assertIn("guilty_function at ", result.stderr)
                self.assertIn("summary: 1 registration, 1 invalidation", result.stderr)

    def test_a_buffer_that_was_unregistered_is_no_invalidation(self):
        for how in ("unregister", "exit"):
            self.assertEqual(trace(SUBJECT, how)[1], [])

    def test_a_trim_of_the_heap_has_the_stack_of_its_call(self):
        event = trace(SUBJECT, "trim")[1][0]
        self.assertEqual(event["source"], "hook")
        self.assertEqual(event["stack"][0]["line"], line_of("the trimming line"))

    def test_the_kernel_source_alone_reports_too(self):
        (event,) = trace(SUBJECT, "liburing", env={"PINWATCH_SOURCES": "kernel"})[1]
        self.assertEqual((event["source"], event["tid"], event["stack"]), ("kernel", 0, []))

    def test_a_kernel_event_is_not_lost_to_what_the_program_does_next(self):
        for how, expected in (("hasty-exit", ["invalidation"]), ("hasty-unregister", ["invalidation", "deregistration"])):
            own = scratch / how
            for _ in range(5):
                trace(SUBJECT, how, env={"PINWATCH_SOURCES": "kernel"})
                own.unlink(missing_ok=True)
                subprocess.run([SUBJECT, how], check=True, capture_output=True, env={
                    "LD_PRELOAD": BUILD / "lib/libpinwatch-preload.so", "PINWATCH_SOURCES": "kernel", "PINWATCH_TRACE": own})
                for path in (scratch / "trace.jsonl", own):
                    self.assertEqual([event["type"] for event in read(path, expected)], expected, how)

    def test_a_linked_programs_cache_is_reported_once(self):
        _, events = trace(BUILD / "examples/stale-demo", "pinwatch", flags=["--all"])
        self.assertEqual([event["type"] for event in events if size(event) == 256 << 10], ["invalidation"] * 3)

    def test_all_shows_pythons_64_mib_going_away(self):
        for preload in ("", "libjemalloc.so.2"):
            with self.subTest(preload):
                def large(code):
                    result, events = trace(sys.executable, "-c", code + "; import os; os._exit(0)",
                                           flags=["--all"], env={"LD_PRELOAD": preload})
                    return result, [event for event in events if size(event) >= 64 << 20 and event["cause"] != "replaced"]
                self.assertEqual(large("b = bytearray(1 << 26)")[1], [])
                result, (event,) = large("b = bytearray(1 << 26); del b")
                self.assertEqual(event["type"], "release")
                self.assertIn(preload or "python", event["stack"][0]["module"])
                self.assertIn(f"release: {event['cause']} {event['start']}-", result.stderr)

    def test_filters(self):
        def count(*flags):
            return len(trace("setarch", "-R", SUBJECT, "update", flags=flags)[1])
        (event,) = trace("setarch", "-R", SUBJECT, "update")[1]
        for flag, kept, dropped in (("--cause", "moved,unmapped", "discarded"), ("--min-size", "64K", "65537"),
                                    ("--address", event["start"], event["end"]), ("--key", "05", "0x6")):
            self.assertEqual((count(flag, kept), count(flag, dropped)), (1, 0), flag)

    def test_events_and_names_have_the_host_and_the_rank(self):
        run("run", "--json", scratch / "rank-%r", "--", SUBJECT, "update", env={"OMPI_COMM_WORLD_RANK": "3"})
        (event,) = read(scratch / "rank-3")
        self.assertEqual((event["host"], event["rank"], event["lkey"], event["rkey"]), (os.uname().nodename, 3, 5, 0))

    def test_a_programs_name_stays_text(self):
        odd = os.fsencode(scratch) + b"/a\x1b[31m\n\xff\"b"
        subprocess.run(["strip", SUBJECT, "-o", odd], check=True)
        result, (event,) = trace(odd, "liburing")
        self.assertNotIn("\x1b", result.stderr)
        self.assertIn("a\\x1b[31m\\x0a", result.stderr)
        self.assertTrue(event["stack"][0]["module"].endswith('a\x1b[31m\n\ufffd"b'))


class WithoutTheTool(unittest.TestCase):
    def preloaded(self, *command, **variables):
        return subprocess.run(command, env={"LD_PRELOAD": BUILD / "lib/libpinwatch-preload.so", **variables},
                              cwd=scratch, capture_output=True, text=True, errors="replace", check=True, timeout=120)

    def test_the_trace_is_the_tools_but_for_the_names(self):
        odd = os.fsencode(scratch) + "/é\\\x1b\"".encode() + b"\xff\xed\xa0\x80"
        shutil.copy(SUBJECT, odd)
        pid = self.preloaded(odd, "liburing", PINWATCH_TRACE="own-%r-%p-%%", SLURM_PROCID="7").stdout.split()[1]
        (own,) = read(scratch / f"own-7-{pid}-%")
        (tools,) = trace(odd, "liburing", env={"SLURM_PROCID": "7"})[1]
        self.assertEqual((own.keys(), own["registration"].keys()), (tools.keys(), tools["registration"].keys()))
        self.assertEqual((own["cause"], size(own), own["pid"]), ("unmapped", 65536, int(pid)))
        self.assertEqual(own["stack"][0], {name: tools["stack"][0][name] for name in ("module", "offset")})

    def test_processes_add_to_one_file(self):
        for _ in range(2):
            self.preloaded(SUBJECT, "liburing", PINWATCH_TRACE="shared.jsonl")
        self.assertEqual(len({event["pid"] for event in read(scratch / "shared.jsonl")}), 2)

    @unittest.skipIf(os.path.exists("/dev/pinwatch"), "the module is loaded, so the start would not fail")
    def test_a_start_that_fails_twice_leaves_the_name_of_the_file_as_it_is(self):
        script = f"import ctypes; ask = ctypes.CDLL('{BUILD}/lib/libpinwatch.so').pinwatch_features; print(ask(), ask())"
        result = self.preloaded(sys.executable, "-c", script, PINWATCH_TRACE="twice.jsonl", PINWATCH_SOURCES="module")
        self.assertEqual(result.stdout, "-19 -19\n")
        self.assertNotIn("PINWATCH_TRACE", result.stderr)

    def test_a_file_that_cannot_be_written_is_named_once(self):
        self.assertEqual(self.preloaded(SUBJECT, "liburing", PINWATCH_TRACE="no/such").stderr.count("PINWATCH_TRACE"), 1)


class OutputThatDoesNotFit(unittest.TestCase):
    def fails(self, script, message, status=125):
        result = subprocess.run(["bash", "-c", script, tool, SUBJECT], cwd=scratch, capture_output=True, text=True)
        self.assertEqual(result.returncode, status, script)
        self.assertRegex(unwrapped(result.stderr), message)

    def test_each_file_on_a_full_disk_and_under_a_size_limit(self):
        for flag in ("--json", "--html", "--trace"):
            self.fails(f'"$0" run {flag} /dev/full -- "$1" repeat', "/dev/full is incomplete: No space left")
            self.fails(f'ulimit -f 1; "$0" run {flag} small -- "$1" repeat', "small (is incomplete: File too large|.* file size limit)")

    def test_the_standard_streams(self):
        trace(SUBJECT, "repeat")
        for command in ("report trace.jsonl", "doctor", "doctor --json", "top --count 1", "--help"):
            self.fails(f'"$0" {command} >/dev/full', "No space left")
            self.fails(f'ulimit -f 0; "$0" {command} >small', "File too large")
        self.fails('"$0" run -- true 2>/dev/full', "^$")
        self.fails('"$0" run -- true 2>&-', "^$", status=0)

    def test_a_failing_program_keeps_its_status_and_a_limit_alone_does_no_harm(self):
        self.fails('"$0" run --html /dev/full -- sh -c "exit 7"', "incomplete", status=7)
        self.fails('ulimit -f 0; "$0" run -- "$1" liburing', "1 invalidation", status=0)
        self.fails('ulimit -f 0; "$0" run -- sh -c "echo >small"; exit', "summary", status=128 + signal.SIGXFSZ)

    def test_a_program_that_writes_its_own_trace_says_so_and_goes_on(self):
        preloaded = f'LD_PRELOAD={BUILD}/lib/libpinwatch-preload.so "$1" repeat'
        self.fails(f"ulimit -f 1; PINWATCH_TRACE=small {preloaded}", "PINWATCH_TRACE .* File too large$", status=0)
        self.fails(f"PINWATCH_TRACE=/dev/full {preloaded}", "PINWATCH_TRACE .* No space left on device$", status=0)


class Stacks(unittest.TestCase):
    def functions(self, *flags, **variables):
        (event,) = trace(SUBJECT, "deep", flags=flags, env=variables)[1]
        return [frame.get("function") for frame in event["stack"]]

    def test_their_depth_can_be_chosen_and_they_end_at_main(self):
        self.assertEqual(self.functions("--stack-depth", "256"), ["guilty_function", *["descend"] * 101, "main"])
        self.assertEqual([len(self.functions()), len(self.functions("--stack-depth", "3")), len(self.functions(PINWATCH_STACK_DEPTH="5"))], [64, 3, 5])

    @unittest.skipUnless(os.uname().machine == "x86_64", "the program generates code for x86-64")
    def test_generated_code_has_the_names_of_its_perf_map(self):
        result, (event,) = trace(SUBJECT, "generated")
        os.remove(f"/tmp/perf-{event['pid']}.map")
        self.assertEqual([(frame["function"], frame["file"]) for frame in event["stack"][:2]],
                         [("py::inner", "/home/a b/job.py"), ("py::outer", "/home/a b/job.py")])
        self.assertEqual(event["stack"][-1]["function"], "main")
        self.assertIn("/home/a b/job.py: in py::inner:\npinwatch: notice:", result.stderr)


class TheProgramKeeps(unittest.TestCase):
    def test_its_streams_arguments_and_status(self):
        result = run("run", "--", "sh", "-c", 'cat; printf "[%s]" "$@"; echo err >&2; exit 7', "sh", "--all", "--", "", "[a,b]", input="in")
        self.assertEqual((result.returncode, result.stdout), (7, "in[--all][--][][[a,b]]"))
        self.assertTrue(result.stderr.startswith("err\npinwatch: summary: "), result.stderr)

    def test_its_death_by_a_signal(self):
        self.assertEqual(run("run", "--", "sh", "-c", "kill -TERM $$").returncode, -signal.SIGTERM)

    def test_its_signal_mask_and_its_first_free_descriptor(self):
        command = [sys.executable, "-c", "import os, signal; print(os.dup(0), signal.pthread_sigmask(0, []))"]
        self.assertEqual(run("run", "--all", "--", *command, input="").stdout, "3 set()\n")

    def test_signals_sent_to_the_tool(self):
        script = 'trap "exit 42" TERM; echo ready; while :; do sleep 0.05; done'
        with subprocess.Popen([tool, "run", "--", "sh", "-c", script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            process.stdout.readline()
            process.terminate()
            self.assertEqual(process.wait(60), 42)


class BadInput(unittest.TestCase):
    def refused(self, status, message, *words, env=None):
        result = run(*words, env=env)
        self.assertEqual((result.returncode, result.stdout), (status, ""))
        self.assertRegex(unwrapped(result.stderr), rf"\Apinwatch: .*{message}")
        self.assertEqual(result.stderr.count("pinwatch: "), 1)

    def test_usage(self):
        self.refused(2, "usage")
        self.refused(2, "usage", "run")
        self.refused(2, "usage", "run", "--")
        self.refused(2, "walk", "walk")
        for flag, value in (("--cause", "lost"), ("--key", "-1"), ("--address", "zz"), ("--min-size", "1X"), ("--error-exitcode", "0"),
                            ("--stack-depth", "0"), ("--stack-depth", "257")):
            self.refused(2, flag, "run", f"{flag}={value}", "--", "echo", "ran")
        self.refused(2, "--bogus", "run", "--bogus", "--", "echo", "ran")
        self.refused(2, "--json", "run", "--json", "--", "echo", "ran")

    def test_environment(self):
        self.refused(2, "PINWATCH_SOURCES", "run", "--", "echo", "ran", env={"PINWATCH_SOURCES": "all"})
        self.refused(2, "PINWATCH_STRICT", "run", "--", "echo", "ran", env={"PINWATCH_STRICT": "yes"})

    def test_settings(self):
        for option, variable in (("--protect=all", "PROTECT"), ("--adapters=ucx,mpi", "ADAPTERS"), ("--max-pinned=0", "MAX_PINNED"),
                                 ("--quarantine=-1", "QUARANTINE"), ("--max-pinned=1.5G", "MAX_PINNED"), ("--max-pinned=99999999T", "MAX_PINNED")):
            self.refused(2, variable, "run", option, "--", "echo", "ran")
        self.refused(2, "LINGER", "run", "--linger", "--protect=report", "--", "echo", "ran")
        self.assertEqual(run("run", "--max-pinned=64MiB", "--adapters=none", "--", "printenv", "PINWATCH_MAX_PINNED").stdout, "64MiB\n")

    def test_a_program_that_cannot_run_leaves_an_old_trace_whole(self):
        old = scratch / "old.jsonl"
        old.write_text("kept\n")
        self.refused(127, "no-such-program: No such file", "run", "--json", old, "--", "no-such-program")
        self.refused(126, "Permission denied", "run", "--", SOURCE)
        self.assertEqual(old.read_text(), "kept\n")

    def test_a_trace_that_cannot_be_written(self):
        self.refused(125, "cannot write", "run", "--json", scratch / "no/such", "--", "echo", "ran")

    def test_a_static_program_is_called_out(self):
        self.assertIn("nothing was traced", run("run", "--", "/sbin/ldconfig", "--version").stderr)


if __name__ == "__main__":
    unittest.main()
