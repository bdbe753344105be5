"""Whole programs on the fake driver: the real CUDA runtime, each way to link the driver, and the tool."""
import os
import subprocess
import sys
import unittest
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tool"))
from installed import BUILD, read, run, scratch, unwrapped

FAKE = BUILD / "tests/fake-cuda"
TOOLKIT = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "lib64"
ON_THE_FAKE = {"LD_LIBRARY_PATH": f"{BUILD}/lib:{FAKE}:{TOOLKIT}", "PINWATCH_GPU": "cuda"}
PRELOAD = {"LD_PRELOAD": str(BUILD / "lib/libpinwatch-preload.so")}


def build(source, *options, name="program"):
    subprocess.run(["cc", source, "-o", scratch / name, f"-I{HERE}/../..", f"-I{HERE}/../../include", f"-L{BUILD}/lib", f"-L{FAKE}", f"-L{TOOLKIT}",
                    "-Wl,--no-as-needed", *options], check=True)
    return scratch / name


def output(*command, **env):
    return subprocess.check_output(command, env={**os.environ, **ON_THE_FAKE, **env}, text=True, timeout=60).strip()


class Runtime(unittest.TestCase):
    """What cudart keeps of the functions that the fake has and that free memory, or look others up."""
    FREEING = {"cuCtxDetach", "cuDeviceGraphMemTrim", "cuDevicePrimaryCtxRelease", "cuDevicePrimaryCtxReset", "cuGetProcAddress_v2",
               "cuIpcCloseMemHandle", "cuMemFreeAsync", "cuMemFreeAsync_ptsz", "cuMemFreeHost", "cuMemFree_v2", "cuMemPoolDestroy",
               "cuMemPoolTrimTo", "cuModuleUnload"}

    def check(self, library):
        if not (TOOLKIT / library).exists():
            self.skipTest(f"needs {library} of a CUDA toolkit, in CUDA_HOME")
        program = build(HERE / "with_cudart.c", "-lpinwatch", f"-l:{library}")

        def kept(**env):
            lines = [line.split() for line in output(program, *self.FREEING, **env).splitlines()]
            return {kind: {name for first, name in lines if first == kind} for kind in ("driver", "hook", "invalidations", "hooked")}

        self.assertLessEqual(self.FREEING, kept(PINWATCH_GPU="none")["driver"])
        for env in ({}, PRELOAD):
            found = kept(**env)
            self.assertEqual(found.pop("driver"), {"cuInit", "cuDriverGetVersion", "cuGetExportTable"})
            self.assertEqual(found, {"hook": self.FREEING, "invalidations": {"1"}, "hooked": {"1"}})

    def test_the_shared_one_is_given_the_hooks(self):
        self.check("libcudart.so")

    def test_the_static_one_is_given_the_hooks(self):
        self.check("libcudart_static.a")


class Linking(unittest.TestCase):
    def test_the_order_and_the_kind_of_binding_make_no_difference(self):
        for options in (["-lpinwatch", "-lcuda"], ["-lcuda", "-lpinwatch"], ["-lcuda", "-lpinwatch", "-Wl,-z,now"],
                        ["-lc", "-lcuda", "-lpinwatch"], ["-lcuda", "-lpinwatch", "-fno-plt"], ["-lcuda", "-lpinwatch", "-no-pie", "-fno-pie"]):
            program = build(HERE / "links_both.c", *options)
            for env in ({}, PRELOAD):
                self.assertEqual(output(program, **env), "hooked 1, seen 1", options)
            self.assertEqual(output(program, "flag", PINWATCH_GPU=""), "hooked 1, seen 1", options)

    def library(self, name, text):
        (scratch / "library.c").write_text(text)
        return build(scratch / "library.c", "-shared", "-fPIC", name=name)

    def test_a_library_may_keep_the_function_in_a_variable_of_its_name(self):
        library = self.library("libwrangler.so", "void* cuMemUnmap; __attribute__((constructor)) static void set(void) { cuMemUnmap = 0; }")
        self.assertEqual(output(build(HERE / "links_both.c", "-lpinwatch", library, "-lcuda"), **PRELOAD), "hooked 1, seen 1")

    def test_a_constructor_may_wait_for_a_thread_that_makes_the_first_hooked_call(self):
        library = self.library("libwaits.so", """#include <dlfcn.h>
            #include <pthread.h>
            __attribute__((constructor)) static void wait(void) {
              pthread_t thread;
              pthread_create(&thread, 0, dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuMemFree_v2"), 0);
              pthread_join(thread, 0);
            }""")
        self.assertEqual(output(sys.executable, "-c", f"import ctypes; ctypes.CDLL('{library}'); print('loaded')", **PRELOAD), "loaded")

    def test_another_wrapper_of_the_driver_is_still_called_and_is_given_the_hook(self):
        library = self.library("libwrapper.so", """#define _GNU_SOURCE
            #include <dlfcn.h>
            #include <stdio.h>
            int cuMemFree_v2(void* address) { puts("wrapped"); return ((int (*)(void*))dlsym(RTLD_NEXT, "cuMemFree_v2"))(address); }""")
        self.assertRegex(output(build(HERE / "links_both.c", "-lpinwatch", library, "-lcuda")), "wrapped\nhooked 1, seen 1")

    def test_ucx_can_move_the_start_of_a_hook_and_then_both_see_a_free(self):
        library = self.library("libpatches.so", """#define _GNU_SOURCE
            #include <dlfcn.h>
            #include <stdio.h>
            int ucm_bistro_patch(void* function, void* hook, const char* name, void* original, void* restore);
            static int (*original)(void*);
            static int show(void* address) { puts("patched"); return original(address); }
            __attribute__((constructor)) static void patch(void) {
              ((int (*)(void))dlsym(RTLD_DEFAULT, "pinwatch_features"))();
              printf("%d ", ucm_bistro_patch(dlsym(RTLD_DEFAULT, "cuMemFree_v2"), show, "", &original, 0));
            }""")
        self.assertEqual(output(build(HERE / "links_both.c", library, "-lpinwatch", "-lucm", "-lucs", "-lcuda")), "0 patched\nhooked 1, seen 1")


def place(mark):
    lines = (HERE / "subject.cpp").read_text().splitlines()
    return f"subject.cpp:{next(n for n, line in enumerate(lines, 1) if line.endswith('mark: ' + mark))}"


class Tool(unittest.TestCase):
    def test_the_sanitizer_names_a_free_during_a_send_and_one_before_a_send(self):
        text = unwrapped(run("run", "--sanitize", "--", BUILD / "tests/gpu-subject", "send", env={"PINWATCH_GPU": "cuda"}).stderr)
        self.assertIn(f"{place('free')}: in main: pinwatch: error: a buffer was freed by cudaFree while a send", text)
        self.assertRegex(text, rf"{place('revoke')}: in main: pinwatch: error: a work request used lkey \S+ after its memory was freed by cudaFree")

    def test_a_run_and_the_report_of_its_trace_name_the_call_and_the_line(self):
        path = scratch / "gpu.jsonl"
        live = run("run", "--json", path, "--", BUILD / "tests/gpu-subject", env={"PINWATCH_GPU": "cuda"})
        self.assertEqual(live.returncode, 0, live.stderr)
        again = run("report", "--events", path)
        for text in (unwrapped(live.stderr), unwrapped(again.stdout + again.stderr)):
            self.assertRegex(text, rf"{place('free')}: in main: pinwatch: notice: GPU memory was freed by cudaFree while registered, 1 time "
                                   rf"released at: #0 main at \S*{place('free')} registered at: #0 main at \S*{place('register')}")
            self.assertIn(f"{place('revoke')}: in main: pinwatch: notice: pinwatch revoked a key because its memory was freed by cudaFree", text)
            self.assertIn(f"{place('unmap')}: in main: pinwatch: notice: GPU memory was unmapped by cuMemUnmap while registered", text)
            self.assertRegex(text, r"hit verbs \S+ \(2 MiB\), GPU 1, lkey")
            self.assertIn("summary: 3 registrations, 3 invalidations", text)
            self.assertNotIn("pinned memory peaked", text)
        self.assertEqual([(event["call"], event["registration"]["kind"], event["registration"]["memory"], event["registration"]["device"])
                          for event in read(path)],
                         [("cuMemFree", "pinned", "cuda", 1), ("cuMemFree", "verbs", "cuda", 1), ("cuMemUnmap", "dmabuf", "cuda", 0)])


if __name__ == "__main__":
    unittest.main()
