// Our threads keep a program neither from ending nor from entering a namespace.
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <threads.h>
#include <ucontext.h>

#include <filesystem>
#include <functional>
#include <semaphore>

#include "tests/support/notifier.h"
#include "tests/support/pinned_cache.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

int status_of_child(const std::function<void()>& body) {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    body();
    _exit(0);
  }
  int status = -1;
  if (!eventually([&] { return waitpid(child, &status, WNOHANG) == child; })) kill(child, SIGKILL);
  return status;
}

// pthread_exit would unwind through the test framework, so the main thread ends without that.
[[noreturn]] void end_main_thread() {
  static std::array<char, 64 * kKiB> stack;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stack.data(), .ss_flags = 0, .ss_size = stack.size()};
  makecontext(
      &context, [] { pthread_exit(nullptr); }, 0);
  setcontext(&context);
  std::abort();
}

TEST(LastThread, IsNotOneThatTheKernelRunsForAnIoUring) {
  SKIP_WITHOUT_IO_URING();
  if (kSanitized) GTEST_SKIP() << "a sanitizer has a thread of its own";
  EXPECT_EQ(status_of_child([] {
              io_uring ring{};
              if (io_uring_queue_init(8, &ring, IORING_SETUP_SQPOLL) != 0) _exit(1);
              new FakeCache;
              end_main_thread();
            }),
            0);
}

TEST(LastThread, MayBeOneThatABackendStartedOnAThreadOfOurs) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer has a thread of its own";
  const int status = status_of_child([] {
    auto* cache = new FakeCache;
    cache->before_deregister = [](const pinwatch_region&) {
      std::thread([] { sys::sleep_for(200 * sys::kMillisecond), _exit(7); }).detach();
      return 0;
    };
    cache->key(Pages(1).at());
    eventually([&] { return cache->live() == 0; });
    end_main_thread();
  });
  EXPECT_EQ(WEXITSTATUS(status), 7);
}

TEST(LastThread, RunsTheExitHandlersWithTheProgramsSignals) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer has a thread of its own";
  const auto status_with = [](bool has_cache) {
    return status_of_child([&] {
      if (has_cache) new FakeCache;
      std::atexit([] { raise(SIGTERM); });
      end_main_thread();
    });
  };
  if (status_with(false) != SIGTERM) GTEST_SKIP() << "this glibc itself blocks signals there";
  EXPECT_EQ(status_with(true), SIGTERM);
}

TEST(LastThread, IsTheOneThatRunsTheExitHandlers) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer has a thread of its own";
  const int status = status_of_child([] {
    static thread_local int mark = 0;
    new FakeCache;
    std::atexit([] { _exit(mark); });
    std::thread([] {
      mark = 7;
      sys::sleep_for(100 * sys::kMillisecond);
    }).detach();
    end_main_thread();
  });
  EXPECT_EQ(WEXITSTATUS(status), 7);
}

TEST(LastThread, IsNotOneOfOursThatRunsABackendsDestructorAsItEnds) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer has a thread of its own";
  const int status = status_of_child([] {
    static std::atomic<bool> destructor_runs{false};
    static pthread_key_t key = 0;
    pthread_key_create(&key, [](void*) {
      destructor_runs = true;
      sys::sleep_for(2 * sys::kSecond);  // longer than a close waits
    });
    auto* cache = new FakeCache;
    cache->before_deregister = [](const pinwatch_region&) {
      return sys::thread_id() != getpid() ? pthread_setspecific(key, &key) : 0;
    };
    cache->key(Pages(1).at());
    eventually([&] { return cache->live() == 0; });
    cache->close();
    if (!destructor_runs) _exit(1);
    std::atexit([] {
      std::array<char, 16> name{};
      prctl(PR_GET_NAME, name.data());
      _exit(std::string_view(name.data()).starts_with("pinwatch-tidy") ? 2 : 7);
    });
    end_main_thread();
  });
  EXPECT_EQ(WEXITSTATUS(status), 7);
}

// A second exit, from a thread of ours that ends meanwhile, would cut the handler short.
TEST(LastThread, MayEndAndStartOurThreadsInAnExitHandler) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer has a thread of its own";
  for (const bool opens_before : {false, true}) {
    static FakeCache* early = nullptr;
    const int status = status_of_child([&] {
      if (opens_before) early = new FakeCache;
      std::atexit([] {
        delete early;
        for (int round = 0; round < 3; ++round) FakeCache().key(Pages(1).at());
        sys::sleep_for(50 * sys::kMillisecond);
        _exit(7);
      });
      end_main_thread();
    });
    EXPECT_EQ(WEXITSTATUS(status), 7) << opens_before;
  }
}

TEST(OurThreads, DoNotTakeTheIdlePolicyOfTheThreadThatStartsThem) {
  in_child([] {
    const sched_param none{};
    ASSERT_EQ(sched_setscheduler(0, SCHED_IDLE, &none), 0);
    if (sched_setscheduler(0, SCHED_OTHER, &none) != 0) GTEST_SKIP() << "RLIMIT_NICE forbids it";
    ASSERT_EQ(sched_setscheduler(0, SCHED_IDLE, &none), 0);
    const FakeCache cache;
    int others = 0;
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/task")) {
      const int id = std::stoi(entry.path().filename());
      others += sched_getscheduler(id) == SCHED_OTHER ? 1 : 0;
    }
    EXPECT_GE(others, 1);
  });
}

TEST(LastThread, EndsAProcessThatHasNoProc) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer has a thread of its own";
  SKIP_WITHOUT_ROOT();
  static void (*const leave_proc)() = [] {
    new FakeCache;
    // pthread_exit opens the unwinder.
    if (dlopen("libgcc_s.so.1", RTLD_NOW) == nullptr || chroot("/dev") != 0) _exit(1);
  };
  EXPECT_EQ(status_of_child([] { leave_proc(), end_main_thread(); }), 0);
  const int status = status_of_child([] {
    leave_proc();
    std::thread([] { sys::sleep_for(200 * sys::kMillisecond), _exit(7); }).detach();
    end_main_thread();
  });
  EXPECT_EQ(WEXITSTATUS(status), 7) << "the process must outlast the program's other thread";
}

TEST(OurThreads, FollowAProgramThatKeepsItsCapabilitiesAsItDropsRoot) {
  SKIP_WITHOUT(PINWATCH_HAS_HOOKS);
  SKIP_WITHOUT_ROOT();
  in_child([] {
    const FakeCache cache;
    __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3, .pid = 0};
    std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets{};
    sets[0].effective = sets[0].permitted = 1U << CAP_SETGID;
    ASSERT_EQ(prctl(PR_SET_KEEPCAPS, 1), 0);
    ASSERT_EQ(setuid(65534), 0);
    ASSERT_EQ(syscall(SYS_capset, &header, sets.data()), 0);
    EXPECT_EQ(setgid(65534), 0);
  });
}

TEST(OurThreads, KeepNoDescriptorTableThatTheProgramHasLeft) {
  SKIP_WITHOUT(PINWATCH_HAS_HOOKS);
  in_child([] {
    const FakeCache cache;
    std::array<int, 2> ends{};
    ASSERT_EQ(pipe2(ends.data(), O_NONBLOCK), 0);
    ASSERT_EQ(unshare(CLONE_FILES), 0);
    close(ends[1]);
    char byte = 0;
    EXPECT_EQ(read(ends[0], &byte, 1), 0);
  });
}

class UserNamespace : public testing::Test {
 protected:
  void SetUp() override {
    SKIP_WITHOUT(PINWATCH_HAS_HOOKS);
    if (status_of_child([] { _exit(unshare(CLONE_NEWUSER) == 0 ? 0 : 1); }) != 0) {
      GTEST_SKIP() << "this machine allows no user namespace";
    }
  }
};

TEST_F(UserNamespace, CanBeEnteredAfterTheLastCacheIsClosed) {
  in_child([] {
    FakeCache().key(Pages(1).at());
    errno = 0;
    EXPECT_EQ(unshare(CLONE_NEWUSER), 0);
    EXPECT_EQ(errno, 0);
    EXPECT_EQ(Lease(FakeCache(), Pages(1).at(), 1)->kind, PINWATCH_KIND_PINNED);
  });
}

TEST_F(UserNamespace, CanBeEnteredWithEverythingOpenWhichThenGoesOnWorking) {
  SKIP_WITHOUT(kBothSources);
  in_child([] {
    const Pages pages(1);
    FakeCache cache;
    const Notifier notifier;
    cache.key(pages.at());
    ASSERT_EQ(syscall(SYS_unshare, CLONE_NEWUSER), 0);
    const uint32_t key = cache.key(pages.at());
    EXPECT_EQ(cache.key(pages.at()), key);
    ASSERT_EQ(pinwatch_watch(notifier, pages.at(), 1, 1), 0);
    raw_munmap(pages.at(), kPage);
    EXPECT_TRUE(notifier.readable(30000));
    EXPECT_TRUE(eventually([&] { return cache.live() == 0; }));
  });
}

// No thread can be started after that.
TEST_F(UserNamespace, WithAPidNamespaceLeavesTheHooksAlone) {
  in_child([] {
    const Pages pages(1);
    FakeCache cache;
    cache.key(pages.at());
    ASSERT_EQ(unshare(CLONE_NEWUSER | CLONE_NEWPID), 0);
    EXPECT_EQ(pinwatch_features() & kBothSources, PINWATCH_HAS_HOOKS);
    const uint32_t key = cache.key(pages.at());
    madvise(pages.at(), kPage, MADV_DONTNEED);
    EXPECT_NE(cache.key(pages.at()), key);
  });
}

TEST_F(UserNamespace, IsStillRefusedToAProgramWithThreadsOfItsOwn) {
  in_child([] {
    const Pages pages(1);
    FakeCache cache;
    const uint32_t key = cache.key(pages.at());
    std::thread(pause).detach();
    EXPECT_EQ(unshare(CLONE_NEWUSER), -1);
    EXPECT_EQ(errno, EINVAL);
    EXPECT_EQ(cache.key(pages.at()), key);
  });
}

// The first caller is a real-time thread that is bound to one core.
TEST(OurThreads, TakeNeitherTheCoreNorThePolicyOfTheirStarter) {
  cpu_set_t all;
  must(sched_getaffinity(0, sizeof(all), &all) == 0, "sched_getaffinity");
  if (CPU_COUNT(&all) < 2 || geteuid() != 0) GTEST_SKIP() << "needs two cores and root";
  in_child([&] {
    cpu_set_t own{};
    CPU_SET(static_cast<size_t>(sched_getcpu()), &own);
    const sched_param urgent{1};
    must(sched_setaffinity(0, sizeof(own), &own) == 0, "sched_setaffinity");
    if (sched_setscheduler(0, SCHED_FIFO, &urgent) != 0) std::puts("skipped: the real-time policy");
    const FakeCache cache;
    int ours = 0;
    for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
      std::string name;
      std::ifstream(task.path() / "comm") >> name;
      if (!name.starts_with("pinwatch-")) continue;
      ++ours;
      const int id = std::stoi(task.path().filename());
      EXPECT_EQ(sched_getscheduler(id), SCHED_OTHER);
      EXPECT_TRUE(sched_getaffinity(id, sizeof(own), &own) == 0 && CPU_EQUAL(&own, &all));
    }
    EXPECT_GT(ours, 0);
  });
}

}  // namespace
}  // namespace pinwatch::test
