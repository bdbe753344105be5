"""pinwatch beside other preloaded libraries, after a late dlopen, and beside a copy of itself."""
import itertools
import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

BUILD = Path(os.environ["PINWATCH_BUILD"])
TOP = Path(__file__).resolve().parents[2]
LIBRARY = BUILD / "lib/libpinwatch.so"
PRELOAD = BUILD / "lib/libpinwatch-preload.so"
HAS_HOOKS = 1

# How a wrapper finds the function that it wraps.
REAL = {
    "next": 'dlsym(RTLD_NEXT, "{name}")',
    "handle": 'dlsym(dlopen("libc.so.6", RTLD_LAZY), "{name}")',
    "old version": 'dlvsym(RTLD_NEXT, "{name}", "GLIBC_2.2.5")',
    "new version": 'dlvsym(RTLD_NEXT, "{name}", "GLIBC_2.34")',
}
WRAPPER = """
#include <dlfcn.h>
#include <unistd.h>
void *wrapper(void *first, void *second) __asm__("{name}");
void *wrapper(void *first, void *second) {{
  static void *(*real)(void *, void *);
  if (!real && write(1, "wrapped ", 8)) real = {real};
  return real(first, second);
}}
"""

# Has the copy that is named open a cache, and counts the stale hits after raw discards.
USER_OF_A_COPY = """
#include <dlfcn.h>
#include <pinwatch/pinwatch.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#define CALL(name) ((typeof(name) *)dlsym(copy, #name))
static unsigned keys;
static int add(void *context, struct pinwatch_region *region) { return region->lkey = ++keys, 0; }
static int drop(void *context, const struct pinwatch_region *region) { return 0; }
int main(int argc, char **argv) {
  for (int index = 2; index < argc && dlopen(argv[index], RTLD_NOW);) ++index;
  void *copy = dlopen(argv[1], RTLD_NOW), *first = dlsym(RTLD_DEFAULT, "pinwatch_features");
  struct pinwatch_backend backend = {sizeof backend, NULL, add, drop};
  pinwatch_cache *cache;
  if (first) ((int (*)(void))first)();
  if (!copy || CALL(pinwatch_cache_open)(&backend, NULL, &cache)) return puts(dlerror()), 1;
  char *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  for (int round = 0; round < 2000; ++round) {
    struct pinwatch_lease lease;
    if (CALL(pinwatch_acquire)(cache, page, 1, 0, &lease)) return 2;
    CALL(pinwatch_release)(&lease);
    long call = SYS_madvise;
    __asm__ volatile("syscall" : "+a"(call) : "D"(page), "S"(4096L), "d"((long)MADV_DONTNEED) : "rcx", "r11", "memory");
  }
  printf("%u stale\\n", 2000 - keys);
  pthread_exit(NULL);
}
"""

# Prints whether each copy's watch is valid before and after a free. Each round has one more copy.
WATCHER_WITH_EACH_COPY = """
#include <dlfcn.h>
#include <pinwatch/pinwatch.h>
#include <stdio.h>
#include <stdlib.h>
#define CALL(name) ((typeof(name) *)dlsym(dlopen(argv[copy], RTLD_NOW), #name))
int main(int argc, char **argv) {
  for (int copies = 1; copies < argc; ++copies) {
    pinwatch_notifier *notifiers[argc];
    int before[argc];
    void *block = malloc(64 << 20);
    for (int copy = 1; copy <= copies; ++copy) {
      if (CALL(pinwatch_notifier_open)(&notifiers[copy]) || CALL(pinwatch_watch)(notifiers[copy], block, 1, 7)) return 1;
      before[copy] = CALL(pinwatch_valid)(notifiers[copy], 7);
    }
    free(block);
    for (int copy = 1; copy <= copies; ++copy) printf("%d %d ", before[copy], CALL(pinwatch_valid)(notifiers[copy], 7));
  }
}
"""

# Its weak reference leads to the preload, as a plugin's call does. The page where the function was is taken before the library is opened again.
RELOADS_LIBURING = """
#include <dlfcn.h>
#include <liburing.h>
#include <stdio.h>
#include <sys/mman.h>
#pragma weak io_uring_queue_exit
#pragma weak io_uring_unregister_buffers
#define CALL(name) ((typeof(name) *)dlsym(library, #name))
int main(void) {
  for (int round = 0; round < 2; ++round) {
    void *library = dlopen("liburing.so.2", RTLD_NOW | RTLD_GLOBAL);
    void *page = (void *)((long)dlsym(library, "io_uring_queue_exit") & -4096);
    struct io_uring ring;
    if (CALL(io_uring_queue_init)(4, &ring, 0)) return 1;
    io_uring_unregister_buffers(&ring);
    io_uring_queue_exit(&ring);
    dlclose(library);
    if (mmap(page, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != page) return 2;
#ifdef CALLS_AFTERWARDS  // as a plugin does that has liburing.a
    io_uring_unregister_buffers(&ring);
    break;
#endif
  }
  puts("moved");
}
"""

# A libibverbs that only counts, in a variable of the next program's.
COUNTING_VERBS = """
#include <infiniband/verbs.h>
#include <stdlib.h>
extern _Atomic int live;
struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t bytes, uint64_t iova, unsigned access) {
  struct ibv_mr *region = malloc(sizeof *region);
  *region = (struct ibv_mr){pd->context, pd, address, bytes, .lkey = ++live};
  return region;
}
int ibv_dereg_mr(struct ibv_mr *region) { return free(region), --live, 0; }
"""

# It leaves its protection domain open.
CLOSES_LIBIBVERBS = """
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>
#define CALL(name) ((typeof(name) *)dlsym(library, #name))
_Atomic int live;
int main(int argc, char **argv) {
  static struct ibv_context device;
  static struct ibv_pd domain = {&device};
  void *library = dlopen(argv[1], RTLD_NOW), *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  struct ibv_mr *region = CALL(ibv_reg_mr_iova2)(&domain, page, 4096, (uintptr_t)page, IBV_ACCESS_LOCAL_WRITE);
  if (CALL(ibv_dereg_mr)(region) || live != 1 || dlclose(library) || munmap(page, 4096)) return 1;
  while (live != 0) usleep(1000);
  puts(dlopen(argv[1], RTLD_NOW | RTLD_NOLOAD) ? "deregistered" : "unloaded");
}
"""

# libgcc_s would sort the tables, with malloc, under the lock that the trim holds.
JIT_IN_A_CHILD = """
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
void __register_frame(void *);
static unsigned char code[1], tables[64] __attribute__((aligned(8))) = {
    20, 0, 0, 0, 0, 0, 0, 0, 1, 'z', 'R', 0, 1, 0x78, 16, 1, 0, 0x0c, 7, 8, 0x90, 1, 0, 0, 28, 0, 0, 0, 28, 0, 0, 0};
int main(void) {
  pthread_t thread;
  int status;
  if (fork()) return wait(&status), status != 0;
  pthread_create(&thread, NULL, (void *)getpid, NULL), pthread_join(thread, NULL);
  void *volatile block = malloc(100000);
  memcpy(tables + 32, (long[]){(long)code, 1}, 16);
  __register_frame(tables);
  free(block), malloc_trim(0);
  puts("trimmed");
}
"""

# Prints where two searches find a function, before and after its library is loaded.
ASKS_FOR_A_LIBRARY = """
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
static void ask(void *scope, const char *name) {
  Dl_info place;
  void *found = dlsym(scope, name);
  printf("%s ", dlerror() ? "error" : dladdr(found, &place) ? basename(place.dli_fname) : "nothing");
}
int main(int argc, char **argv) {
  for (int round = 0; round < 2; ++round, dlopen(argv[1], RTLD_NOW | RTLD_GLOBAL)) {
    ask(RTLD_DEFAULT, argv[2]);
    ask(RTLD_NEXT, argv[2]);
    ask(dlopen(NULL, RTLD_NOW), argv[2]);
  }
}
"""


class Neighbours(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def compile(self, name, source, *flags):
        subprocess.run(["cc", "-O2", "-w", "-D_GNU_SOURCE", "-I", TOP / "include", "-xc", "-", "-o", self.folder / name, *flags],
                       input=source, text=True, check=True)
        return self.folder / name

    def output(self, *command, preloads=(), **variables):
        done = subprocess.run(command, capture_output=True, text=True, timeout=120,
                              env={**os.environ, "LD_PRELOAD": ":".join(map(str, preloads)), **variables})
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
        return done.stdout

    def test_another_wrapper_in_either_order(self):
        lookups = self.compile("lookups", '#include <dlfcn.h>\nint main() { return !dlsym(dlopen("libm.so.6", RTLD_NOW), "cos"); }')
        for name, ways in {"munmap": ("next", "handle", "old version"), "dlsym": ("old version", "new version"),
                           "dlopen": ("next", "new version")}.items():
            for way in ways:
                other = self.compile("other.so", WRAPPER.format(name=name, real=REAL[way].format(name=name)), "-shared", "-fPIC")
                for preloads in itertools.permutations((PRELOAD, other)):
                    with self.subTest(name=name, way=way, first=preloads[0].name):
                        checked = self.output(BUILD / "tests/user", preloads=preloads)
                        self.assertIn("never stale", checked)
                        self.assertTrue(int(checked.split()[-1]) & HAS_HOOKS)
                        self.assertIn("wrapped", checked if name == "munmap" else self.output(lookups, preloads=preloads))

    def test_a_program_finds_a_library_by_dlsym_only_once_it_is_loaded(self):
        asker = self.compile("asker", ASKS_FOR_A_LIBRARY)
        for library, name in (("libibverbs.so.1", "ibv_reg_mr"), ("libfabric.so.1", "fi_fabric"),
                              ("libucs.so.0", "ucs_rcache_create"), ("liburing.so.2", "io_uring_register_buffers")):
            with self.subTest(name):
                self.assertEqual(self.output(asker, library, name), "error " * 3 + f"{library} " * 3)
                self.assertEqual(self.output(asker, library, name, preloads=(PRELOAD,)),
                                 "error " * 3 + f"{PRELOAD.name} " * 3)

    def test_glibcs_heap_checking_in_either_order_and_under_the_tool(self):
        checking = "libc_malloc_debug.so.0"
        for prefix, preloads in (((), (checking, PRELOAD)), ((), (PRELOAD, checking)), ((), (checking,)),
                                 ((BUILD / "bin/pinwatch", "run", "--"), (checking,))):
            with self.subTest(preloads=preloads):
                self.assertIn("never stale", self.output(*prefix, BUILD / "tests/user", preloads=preloads, MALLOC_CHECK_="3"))

    def test_a_late_dlopen_after_others_have_used_up_the_static_tls(self):
        module = self.compile("module.so", '__thread char room[16] __attribute__((tls_model("initial-exec")));\n'
                              "char *get() { return room; }", "-shared", "-fPIC")
        modules = [shutil.copy(module, self.folder / f"module-{number}.so") for number in range(300)]
        self.assertEqual(self.output(self.compile("user", USER_OF_A_COPY), LIBRARY, *modules), "0 stale\n")

    def test_a_second_copy_is_never_stale_and_lets_the_process_end(self):
        copy = shutil.copy(LIBRARY, self.folder / "libpinwatch-0a1b2c3d.so")
        user = self.compile("user", USER_OF_A_COPY)
        for first in (LIBRARY, PRELOAD):
            with self.subTest(first.name):
                self.assertEqual(self.output(user, copy, preloads=(first,)), "0 stale\n")

    def test_the_hooks_of_three_copies_each_see_an_unmap(self):
        copies = [shutil.copy(LIBRARY, self.folder / f"libpinwatch-{number}.so") for number in range(3)]
        self.assertEqual(self.output(self.compile("watcher", WATCHER_WITH_EACH_COPY), *copies, PINWATCH_SOURCES="hooks"), "1 0 " * 6)

    def test_a_library_that_has_been_closed_is_not_called(self):
        self.assertEqual(self.output(self.compile("reloader", RELOADS_LIBURING, "-DCALLS_AFTERWARDS"), preloads=(PRELOAD,)), "moved\n")

    def test_libibverbs_is_closed_with_a_cached_region_whose_memory_then_goes(self):
        library = self.compile("libibverbs.so.1", COUNTING_VERBS, "-shared", "-fPIC", "-Wl,-soname,libibverbs.so.1")
        self.assertEqual(self.output(self.compile("closer", CLOSES_LIBIBVERBS, "-rdynamic"), library, preloads=(PRELOAD,)), "deregistered\n")

    def test_a_wrapper_of_munmap_that_aborts_if_it_fails(self):
        strict = self.compile("strict.so", "#include <sys/syscall.h>\nint munmap(void *pages, long bytes) "
                              "{ if (syscall(SYS_munmap, pages, bytes)) abort(); return 0; }", "-shared", "-fPIC", "-include", "stdlib.h", "-include", "unistd.h")
        self.assertTrue(int(self.output(BUILD / "tests/user", preloads=(strict,)).split()[-1]) & HAS_HOOKS)

    def test_a_trim_is_traced_in_a_child_whose_jit_has_registered_unwind_tables(self):
        self.assertEqual(self.output(BUILD / "bin/pinwatch", "run", "--all", "--", self.compile("jit", JIT_IN_A_CHILD, "-lgcc_s")), "trimmed\n")

    def test_a_library_that_comes_back_at_another_address_is_called_there(self):
        self.assertEqual(self.output(self.compile("reloader", RELOADS_LIBURING), preloads=(PRELOAD,)), "moved\n")


if __name__ == "__main__":
    unittest.main()
