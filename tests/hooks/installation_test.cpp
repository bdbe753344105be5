// How the hooks go into glibc's code. This program starts pinwatch only in its children.
#include <dlfcn.h>
#include <execinfo.h>
#include <fcntl.h>
#include <link.h>
#include <linux/futex.h>
#include <malloc.h>

#include <csignal>
#include <span>

#include "base/hook_verdict.h"
#include "base/linux/descriptor.h"
#include "base/linux/mappings.h"
#include "tests/support/fake_device.h"
#include "tests/support/notifier.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

constexpr int kSetMdwe = 65, kRefuseExecGain = 1;  // from Linux 6.3

bool has_hooks() { return (pinwatch_features() & PINWATCH_HAS_HOOKS) != 0; }

void expect_hooks_see_a_free() {
  const Notifier notifier;
  void* const block = std::malloc(64 * kMiB);
  ASSERT_EQ(pinwatch_watch(notifier, block, 1, 1), 0);
  std::free(block);
  std::vector<pinwatch_event> events = notifier.read();
  if (!sys::kernel_is_at_least(5, 12)) {  // another thread's fork gives an event too
    std::erase_if(events, [](const auto& event) { return event.causes == PINWATCH_REQUESTED; });
  }
  ASSERT_EQ(events.size(), 1U);
  EXPECT_EQ(std::pair(events[0].causes & PINWATCH_UNMAPPED, events[0].sources),
            std::pair(uint32_t{PINWATCH_UNMAPPED}, uint32_t{PINWATCH_FROM_HOOK}));
}

// Only the sleeping thread's presence matters: it decides how the code is written.
void start_a_thread() {
  std::thread([] {
    for (;;) pause();
  }).detach();
}

Mapping mapping_of_munmap() {
  Mapping mapping;
  must(MappingReader().find(address_of(dlsym(RTLD_NEXT, "munmap")), mapping) == 0, "/proc");
  return mapping;
}

// Each thread checks the results of its calls, which a half-written site would spoil.
void start_busy_threads(std::atomic<int>& running) {
  std::signal(SIGPROF, [](int) { munmap(map(nullptr, kPage), kPage); });
  const auto repeat = [&](void (*work)()) {
    std::thread([&running, work] {
      work();
      for (++running;;) work();
    }).detach();
  };
  repeat([] {
    char* pages = map(nullptr, 2 * kPage);
    must(madvise(pages, kPage, MADV_DONTNEED) == 0 && mprotect(pages, kPage, PROT_READ) == 0,
         "flags");
    must(mremap(pages + kPage, kPage, kPage, 0) == pages + kPage, "mremap");
    must(syscall(SYS_munmap, pages, kPage) == 0 && munmap(pages + kPage, kPage) == 0, "munmap");
  });
  repeat([] { pthread_kill(pthread_self(), SIGPROF); });
  repeat([] {
    const pid_t child = fork();
    if (child == 0) {
      alarm(20);
      _exit(munmap(map(nullptr, kPage), kPage) != 0 ? 1 : 0);
    }
    int status = -1;
    must(waitpid(child, &status, 0) == child && status == 0, "a child");
  });
}

// scripts/test-wide sets INSTALLATIONS to 10,000.
TEST(Installation, GoesOnWhileOtherThreadsMapForkAndTakeSignals) {
  const char* const wanted = std::getenv("INSTALLATIONS");
  for (int left = wanted != nullptr ? std::stoi(wanted) : 100; left != 0 && !HasFailure(); --left) {
    with_sources("hooks", [] {
      static std::atomic<int> running{0};
      start_busy_threads(running);
      must(eventually([] { return running == 3; }), "starting the threads");
      expect_hooks_see_a_free();
    });
  }
}

TEST(Installation, LeavesGlibcsCodeOneReadOnlyMapping) {
  for (const bool has_threads : {false, true}) {
    with_sources("hooks", [&] {
      if (has_threads) start_a_thread();
      const Mapping before = mapping_of_munmap();
      expect_hooks_see_a_free();
      EXPECT_EQ(mapping_of_munmap().range, before.range);
      EXPECT_FALSE(mapping_of_munmap().writable);
    });
  }
}

TEST(Installation, LeavesNoChildWritableCodeOrHalfOfTheHooks) {
  for (int round = 0; round < 20 && !HasFailure(); ++round) {
    with_sources("hooks", [] {
      std::atomic<int> forks{0};
      const std::jthread forking([&](const std::stop_token& stop) {
        for (; !stop.stop_requested(); ++forks) {
          in_child([] { EXPECT_FALSE(mapping_of_munmap().writable); });
        }
      });
      must(eventually([&] { return forks != 0; }), "a fork");
      expect_hooks_see_a_free();
    });
  }
}

TEST(Installation, IsRepeatedAfterTheProgramHasDiscardedItsLibrariesCode) {
  with_sources("hooks", [] {
    ASSERT_TRUE(has_hooks());
    const Range libc = mapping_of_munmap().range;
    Mapping loader;
    must(MappingReader().find(_r_debug.r_brk, loader) == 0, "/proc");
    for (const Range code : {libc, loader.range}) {
      ASSERT_EQ(madvise(code.pointer(), code.size(), MADV_DONTNEED), 0);
    }
    expect_hooks_see_a_free();
    const Notifier notifier;
    void* const plugin = dlopen(CALLER, RTLD_NOW);
    ASSERT_EQ(pinwatch_watch(notifier, dlsym(plugin, "call_munmap"), 1, 1), 0);
    dlclose(plugin);
    EXPECT_NE(notifier.only_event().causes & PINWATCH_UNMAPPED, 0U);
  });
}

TEST(Installation, FindsRoomForStubsInAProcessThatHasMappedMuch) {
  with_sources("hooks", [] {
    const uintptr_t libc = mapping_of_munmap().range.start;
    for (size_t bytes = size_t{1} << 30; bytes >= kPage; bytes /= 2) {
      while (address_of(map(nullptr, bytes, kAnonymous | MAP_NORESERVE, -1, PROT_NONE)) >
             libc - (size_t{3} << 30)) {
      }
    }
    expect_hooks_see_a_free();
  });
}

TEST(Installation, WorksInAProcessThatMayNotOpenItsOwnMemory) {
  SKIP_WITHOUT_ROOT();
  with_sources("hooks", [] {
    must(setuid(65534) == 0, "setuid");
    ASSERT_EQ(Descriptor::open("/proc/self/mem", O_WRONLY).get(), -EACCES);
    expect_hooks_see_a_free();
  });
}

TEST(Installation, UnderMdweNeedsOneThreadOnX86) {
  if (prctl(kSetMdwe + 1, 0, 0, 0, 0) < 0) GTEST_SKIP() << "the kernel has no PR_SET_MDWE";
  for (const bool has_threads : {false, true}) {
    with_sources("hooks", [&] {
      must(prctl(kSetMdwe, kRefuseExecGain, 0, 0, 0) == 0, "prctl");
      if (has_threads) start_a_thread();
#if defined(__x86_64__)
      if (has_threads) {
        EXPECT_FALSE(has_hooks());
        EXPECT_EQ(pinwatch_private_hook_verdict(), HookVerdict::kCannotWrite);
        return;
      }
#endif
      expect_hooks_see_a_free();
    });
  }
}

TEST(Installation, WhereCodeCannotBeWrittenNothingRestsOnTheHooks) {
  with_sources("hooks", [] {
    refuse(SYS_pwrite64);
    refuse_with(SYS_mprotect, 2, kReadWrite | PROT_EXEC);
    const FakeCache cache;
    const Pages pages(1);
    EXPECT_EQ(Lease(cache, pages.at(), 1)->kind, PINWATCH_KIND_UNCACHED);
    EXPECT_EQ(pinwatch_private_hook_verdict(), HookVerdict::kCannotWrite);
  });
}

TEST(Installation, MakesNoTestCallThatASandboxCouldKillFor) {
  with_sources("hooks", [] {
    for (const int number :
         {SYS_shmat, SYS_shmdt, SYS_remap_file_pages, SYS_truncate, SYS_fallocate}) {
      install_filter({BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
                      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, static_cast<uint32_t>(number), 0, 1),
                      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL),
                      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)},
                     0);
    }
    expect_hooks_see_a_free();
  });
}

TEST(HookedCalls, FailAsGlibcsOwnDoAndLeaveErrnoAloneOtherwise) {
  with_sources("hooks", [] {
    ASSERT_TRUE(has_hooks());
    const auto error_of = [](long result) { return result == -1 ? errno : 0; };
    EXPECT_EQ(error_of(munmap(pointer_to(1), kPage)), EINVAL);
    EXPECT_EQ(error_of(syscall(SYS_ftruncate, -1, 0)), EBADF);
    EXPECT_EQ(error_of(syscall(100000)), ENOSYS);
    EXPECT_EQ(error_of(fallocate(-1, 0, 0, 1)), EBADF);
    EXPECT_EQ(posix_madvise(pointer_to(1), kPage, POSIX_MADV_NORMAL), EINVAL);
    errno = EDOM;
    EXPECT_EQ(munmap(map(nullptr, kPage), kPage), 0);
    EXPECT_EQ(syscall(SYS_getpid), getpid());
    EXPECT_EQ(errno, EDOM);
  });
}

// An event would wake that thread, and the call would have waited for it.
TEST(HookedCalls, NoneNeedsTheReaderThread) {
  with_sources("both", [] {
    SKIP_WITHOUT(kBothSources);
    const auto sleeps_of_the_reader = [] {
      let_other_threads_finish();
      for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
        std::string name;
        std::ifstream(task.path() / "comm") >> name;
        if (name != "pinwatch-reader") continue;
        return status_bytes("voluntary_ctxt_switches:", (task.path() / "status").c_str());
      }
      throw std::runtime_error("there is no reader thread");
    };
    const FakeCache cache;
    const Pages pages(8);
    void* const block = std::malloc(64 * kMiB);
    std::array<void*, 8> heap{};
    for (void*& small : heap) small = std::malloc(100 * kKiB);
    for (void* const buffer : {static_cast<void*>(pages.at()), block, heap[0]}) cache.key(buffer);
    const size_t before = sleeps_of_the_reader();
    madvise(pages.at(1), kPage, MADV_DONTNEED);
    munmap(pages.at(2), kPage);
    map(pages.at(3), kPage, kAnonymous | MAP_FIXED);
    mremap(pages.at(4), 2 * kPage, kPage, 0);
    munmap(mremap(pages.at(6), kPage, 64 * kPage, MREMAP_MAYMOVE), 64 * kPage);
    std::free(std::realloc(block, 128 * kMiB));
    std::for_each(heap.rbegin(), heap.rend(), std::free);
    malloc_trim(0);
    EXPECT_EQ(sleeps_of_the_reader(), before);
    raw_munmap(pages.at(0), kPage);
    EXPECT_GT(sleeps_of_the_reader(), before);
  });
}

// It returns whether the destructor in the thread's outermost frame has run.
bool unwinds_when_cancelled_in(void (*call)()) {
  static std::atomic<bool> is_running;
  static std::atomic<bool> has_unwound;
  is_running = has_unwound = false;
  const auto body = [](void* given) -> void* {
    const std::unique_ptr<void, void (*)(void*)> note(given, [](void*) { has_unwound = true; });
    is_running = true;
    reinterpret_cast<void (*)()>(given)();
    return nullptr;
  };
  pthread_t thread{};
  must(pthread_create(&thread, nullptr, body, reinterpret_cast<void*>(call)) == 0,
       "pthread_create");
  must(eventually([] { return is_running.load(); }), "starting the thread");
  sys::sleep_for(20 * sys::kMillisecond);
  pthread_cancel(thread);
  pthread_join(thread, nullptr);
  return has_unwound;
}

TEST(HookedCalls, AThreadCanBeCancelledInAFutexOrInFallocate) {
  with_sources("hooks", [] {
    ASSERT_TRUE(has_hooks());
    EXPECT_TRUE(unwinds_when_cancelled_in([] {
      // The compiler knows that syscall() does not throw, and would drop the caller's tables.
      static long (*volatile wait)(long, ...) = syscall;
      static int word = 0;
      pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, nullptr);
      for (;;) wait(SYS_futex, &word, FUTEX_WAIT, 0, nullptr);
    }));
    EXPECT_TRUE(unwinds_when_cancelled_in([] {
      for (const int file = memfd_create("test", 0);;) {
        fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 1);
      }
    }));
    expect_hooks_see_a_free();
  });
}

// A seccomp filter raises the signal at the hook's own system call.
TEST(HookedCalls, ABacktraceFromInsideOneReachesItsCaller) {
  with_sources("hooks", [] {
    static std::array<void*, 64> frames;
    static std::array<void*, 64> expected;
    static int depth = 0;
    const int outer = backtrace(expected.data(), expected.size());
    ASSERT_TRUE(has_hooks());
    std::signal(SIGSYS, [](int) { depth = backtrace(frames.data(), frames.size()); });
    install_filter(
        {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
         BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_shmdt, 0, 1),
         BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)},
        0);
    syscall(SYS_shmdt, 0);
    ASSERT_GT(depth, outer + 2);
    EXPECT_TRUE(std::ranges::equal(
        std::span(frames).first(static_cast<size_t>(depth)).last(static_cast<size_t>(outer - 1)),
        std::span(expected).subspan(1, static_cast<size_t>(outer - 1))));
  });
}

}  // namespace
}  // namespace pinwatch::test
