"""Real programs give the same output and status with the preload as without it."""
import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

BUILD = Path(os.environ["PINWATCH_BUILD"])
TOP = Path(__file__).resolve().parents[2]
PRELOAD = str(BUILD / "lib/libpinwatch-preload.so")
BUSY = f"{PRELOAD}:{BUILD}/lib/libbusy.so"
HAS_HOOKS = 1

WAYS = {
    "preloaded": ([], PRELOAD),
    "with a constructor before ours": ([], f"{PRELOAD}:{BUILD}/lib/libearly.so"),
    "with watches": ([], BUSY),
    "with watches and jemalloc": ([], f"{BUSY}:libjemalloc.so.2"),
    "with jemalloc first": ([], f"libjemalloc.so.2:{BUSY}"),
    "traced": ([BUILD / "bin/pinwatch", "run", "--all", "--"], BUSY),
}

JAVA = """
public class Main {
  public static void main(String[] words) {
    long sum = 0;
    for (int round = 0; round < 20; round++) {
      sum += new byte[8 << 20].length + java.nio.ByteBuffer.allocateDirect(1 << 20).capacity();
      if (round % 5 == 0) System.gc();
    }
    System.out.println(sum);
    System.exit(6);
  }
}
"""


def run(command, preload, files=()):
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files:
            Path(folder, name).write_text(text)
        environment = {"PATH": os.environ["PATH"], "HOME": folder, "LD_PRELOAD": preload}
        return subprocess.run(command, env=environment, cwd=folder, stdin=subprocess.DEVNULL,
                              capture_output=True, timeout=300)


class SameBehaviour(unittest.TestCase):
    def same(self, status, *command, files=(), needs=None):
        if not shutil.which(needs or command[0]):
            self.skipTest(f"{needs or command[0]} is not installed")
        alone = run(command, "", files)
        self.assertEqual(alone.returncode, status, alone.stderr)
        self.assertTrue(alone.stdout)
        for way, (prefix, preload) in WAYS.items():
            with self.subTest(way):
                result = run([*prefix, *command], preload, files)
                self.assertEqual((result.returncode, result.stdout), (status, alone.stdout), result.stderr[-2000:])
                if not prefix:
                    self.assertEqual(result.stderr, alone.stderr)

    def test_bash(self):
        self.same(1, "bash", "-c", "exec 3>a 4>b; x=$(seq 200000); echo ${#x} >&3; cat a; (kill -0 $$) && seq 9 | sort -r; cat absent")

    def test_python3(self):
        self.same(2, sys.executable, "-c", """
import hashlib, mmap, os, subprocess, threading
m = mmap.mmap(-1, 1 << 20, flags=mmap.MAP_PRIVATE); m[5] = 7; m.resize(1 << 24)
threads = [threading.Thread(target=lambda: [bytearray(1 << 22) for _ in range(20)]) for _ in range(4)]
[t.start() for t in threads]; [t.join() for t in threads]
os.closerange(3, 1000)
print(hashlib.sha1(m).hexdigest(), subprocess.check_output(["echo", "child"]), len(bytearray(1 << 26)))
raise SystemExit(2)""")

    def test_perl(self):
        self.same(3, "perl", "-e", 'my %h = map { $_ => "x" x $_ } 1..3000; my $s; $s .= $h{$_} for 1..3000; '
                  'fork or exit 0; wait; print length($s), "\\n"; exit 3')

    def test_git(self):
        self.same(0, "sh", "-ec", "git init -q -b main; seq 300000 >a; git add a; git -c user.name=a -c user.email=a@example.org "
                  "commit -qm a; git gc -q; git fsck; git rev-parse HEAD^{tree}", needs="git")

    def test_gcc(self):
        self.same(0, "g++", "-std=c++20", "-DPINWATCH_CHECKS=0", "-O2", "-S", "-o", "-", "-I", TOP, TOP / "base/containers/arena.cpp")

    def test_node(self):
        self.same(5, "node", "-e", "let n = 0; for (let i = 0; i < 200; i++) n += Buffer.alloc(1 << 20).length + "
                  "new Array(50000).fill(i).length; console.log(n); process.exitCode = 5")

    def test_jvm(self):
        self.same(6, "java", "Main.java", files=[("Main.java", JAVA)], needs="javac")


class OtherRuntimes(unittest.TestCase):
    """A program that caches runs under debuggers and sanitizers, also where those keep the hooks from being trusted."""

    def never_stale(self, *command):
        result = run(command, "")
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        self.assertIn(b"never stale", result.stdout)

    def sanitized(self, sanitizer):
        with tempfile.TemporaryDirectory() as folder:
            program = Path(folder, "user")
            subprocess.run(["cc", f"-fsanitize={sanitizer}", "-I", TOP / "include", Path(__file__).with_name("user.c"), "-o", program,
                            "-L", BUILD / "lib", f"-Wl,-rpath,{BUILD}/lib", "-lpinwatch"], check=True)
            # ThreadSanitizer cannot cope with as much address randomisation as newer kernels have.
            self.never_stale("setarch", "-R", program)
            self.never_stale("setarch", "-R", BUILD / "bin/pinwatch", "run", "--", program)

    def test_address_sanitizer(self):
        self.sanitized("address")

    def test_leak_sanitizer_reports_only_what_the_program_has_lost(self):
        for runtime in ("libasan.so", "liblsan.so"):
            alone = subprocess.check_output(["cc", f"-print-file-name={runtime}"], text=True).strip()
            for preload, words in ((alone, "cache fork"), (alone, "verbs fork"), (f"{alone}:{PRELOAD}", "verbs windows fork"),
                                   (f"{alone}:{PRELOAD}", "verbs cache leak")):
                with self.subTest(preload=preload, words=words):
                    result = run(["setarch", "-R", "env", f"LD_PRELOAD={preload}", BUILD / "tests/left-open", *words.split()], "")
                    if b"io_uring" in result.stderr:
                        self.skipTest("the simulated device needs io_uring")
                    leaks = re.findall(rb"(\d+) byte\(s\) leaked", result.stderr)
                    self.assertEqual((result.returncode != 0, leaks), (True, [b"1234"]) if "leak" in words else (False, []),
                                     result.stderr.decode())

    def test_thread_sanitizer(self):
        self.sanitized("thread")

    def test_valgrind(self):
        if not shutil.which("valgrind"):
            self.skipTest("valgrind is not installed")
        self.never_stale("valgrind", "-q", "--error-exitcode=9", BUILD / "tests/user")

    def under_gdb(self, *commands):
        return run(["gdb", "-nx", "-batch", *(f"-ex={command}" for command in commands), BUILD / "tests/user"], "").stdout.decode()

    def test_gdb_stops_in_a_hooked_function_and_gets_from_a_hook_to_main(self):
        printed = self.under_gdb("start", "tbreak pinwatch_acquire", "continue", "break munmap", "continue", "continue", "next", "delete",
                                 "tbreak pinwatch_run_hook", "continue", "backtrace", "continue")
        self.assertRegex(printed, r"(?s)pinwatch_enter_hook .* in main .*never stale")
        self.assertTrue(int(re.search(r"with features (\d+)", printed)[1]) & HAS_HOOKS)

    def test_gdb_has_a_breakpoint_on_a_site_before_the_hooks_go_in(self):
        self.assertIn("never stale", self.under_gdb("start", "break munmap", "continue 3", "continue", "delete", "continue", "continue"))

    def test_perf(self):
        record = ("perf", "record", "-q", "-o", "samples", "-e", "cpu-clock:u", "--call-graph", "dwarf", "--")
        if run([*record, "true"], "").returncode != 0:
            self.skipTest("the kernel refuses perf's events")
        self.never_stale(*record, BUILD / "tests/user")


if __name__ == "__main__":
    unittest.main()
