// Kernels that lack a feature, or accept it and ignore it. A seccomp filter and a false version
// number simulate them here. scripts/test-platforms has the real Linux 5.10.
#include <sys/personality.h>

#include <csignal>
#include <thread>

#include "base/linux/kernel_trials.h"
#include "base/linux/userfaultfd.h"
#include "tests/support/fake_device.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

using userfaultfd::Trial;

// uname then gives a release that starts with 2.6.
void claim_an_old_kernel() {
  must(personality(static_cast<unsigned long>(personality(0xffffffff)) | UNAME26) >= 0,
       "personality");
  ASSERT_FALSE(sys::kernel_is_at_least(3, 0));
}

Trial first_failed_trial() { return userfaultfd::first_failed_trial(userfaultfd::open().get()); }

// The library remembers that the trials have passed, so the tests of this program start it only in
// a child.
class OlderKernels : public testing::Test {
 protected:
  void SetUp() override {
    if (first_failed_trial() != Trial::kPassed) GTEST_SKIP() << "needs a working userfaultfd";
  }

  static void expect_no_kernel_source(Trial failed) {
    EXPECT_EQ(first_failed_trial(), failed);
    EXPECT_EQ(pinwatch_features() & PINWATCH_HAS_KERNEL, 0);
  }
};

TEST_F(OlderKernels, TheVersionNumberDoesNotDecideOnUserfaultfd) {
  in_child([] {
    claim_an_old_kernel();
    EXPECT_NE(pinwatch_features() & PINWATCH_HAS_KERNEL, 0);
  });
}

TEST_F(OlderKernels, OneWithoutTheFlagForUserModeGivesAUserfaultfdAllTheSame) {
  SKIP_WITHOUT_ROOT();
  in_child([] {
    refuse_with(SYS_userfaultfd, 0, O_CLOEXEC | O_NONBLOCK | linux_abi::kUffdUserModeOnly, EINVAL);
    refuse_with(SYS_ioctl, 1, linux_abi::kUffdNewDescriptor);
    EXPECT_NE(pinwatch_features() & PINWATCH_HAS_KERNEL, 0);
  });
}

TEST_F(OlderKernels, OneThatCannotWriteProtectIsNotUsed) {
  in_child([] {
    refuse_with(SYS_ioctl, 1, UFFDIO_REGISTER, EINVAL);
    expect_no_kernel_source(Trial::kWriteProtection);
  });
}

TEST_F(OlderKernels, OneThatAcceptsARegistrationAndSendsNoEventIsNotUsed) {
  in_child([] {
    refuse_with(SYS_ioctl, 1, UFFDIO_REGISTER, 0);
    expect_no_kernel_source(Trial::kEvents);
  });
}

// The threads of the trial then end at any moment, even before pthread_create has returned.
TEST_F(OlderKernels, TheTrialAlwaysEndsOnOneThatSendsNoEvent) {
  in_child([] {
    refuse_with(SYS_ioctl, 1, UFFDIO_REGISTER, 0);
    for (int round = 0; round < 1000; ++round) ASSERT_EQ(first_failed_trial(), Trial::kEvents);
  });
}

TEST_F(OlderKernels, OneThatDoesNotReportADiscardIsNotUsed) {
  in_child([] {
    refuse_with(SYS_madvise, 2, MADV_DONTNEED, 0);
    expect_no_kernel_source(Trial::kEvents);
  });
}

TEST_F(OlderKernels, OneWhoseProbeIsNeverBusyIsNotUsed) {
  in_child([] {
    refuse_with(SYS_ioctl, 1, linux_abi::kUffdWriteProtect, EINVAL);
    expect_no_kernel_source(Trial::kProbe);
  });
}

TEST_F(OlderKernels, TheTrialsLeaveNoThreadAndNoMapping) {
  in_child([] {
    const auto counts = [] {
      return std::pair(count_entries("/proc/self/task"), count_mappings());
    };
    first_failed_trial();  // glibc keeps the two stacks for later threads
    const auto before = counts();
    for (int round = 0; round < 100; ++round) {
      ASSERT_EQ(first_failed_trial(), Trial::kPassed);
      ASSERT_EQ(counts().first, before.first);
    }
    EXPECT_TRUE(kSanitized || counts() == before);
  });
}

// Locked pages cannot be discarded.
TEST_F(OlderKernels, TheTrialsPassInAProgramThatLocksAllItsMemory) {
  SKIP_WITHOUT_ROOT();
  if (kSanitized) GTEST_SKIP() << "a sanitizer makes mlockall do nothing";
  for (const int flags : {MCL_FUTURE, MCL_FUTURE | MCL_ONFAULT}) {
    in_child([&] {
      must(mlockall(flags) == 0, "mlockall");
      EXPECT_EQ(first_failed_trial(), Trial::kPassed);
      EXPECT_NE(pinwatch_features() & PINWATCH_HAS_KERNEL, 0);
    });
  }
}

TEST_F(OlderKernels, TheTrialsPassWhileOtherThreadsMapPagesIntoEveryGap) {
  in_child([] {
    const std::jthread other([](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        const long page =
            sys::call(SYS_mmap, 0, page_size(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        sys::sleep_for(50 * sys::kMicrosecond);
        sys::call(SYS_munmap, page, page_size());
      }
    });
    for (int round = 0; round < 200; ++round) ASSERT_EQ(first_failed_trial(), Trial::kPassed);
  });
}

TEST_F(OlderKernels, TheTrialsPassUnderAProfilersSignals) {
  in_child([] {
    std::signal(SIGUSR1, [](int) {});
    const std::jthread profiler([target = pthread_self()](const std::stop_token& stop) {
      while (!stop.stop_requested()) pthread_kill(target, SIGUSR1), sched_yield();
    });
    for (int round = 0; round < 200; ++round) ASSERT_EQ(first_failed_trial(), Trial::kPassed);
  });
}

// glibc takes the default from `ulimit -s`, which Fortran jobs often set very high.
TEST_F(OlderKernels, TheTrialsPassAndACacheOpensWhereNoDefaultStackFits) {
  in_child([] {
    pthread_attr_t defaults;
    pthread_attr_init(&defaults);
    pthread_attr_setstacksize(&defaults, size_t{1} << 60);
    must(pthread_setattr_default_np(&defaults) == 0, "pthread_setattr_default_np");
    EXPECT_NE(pinwatch_features() & PINWATCH_HAS_KERNEL, 0);
    FakeCache cache;
    const Pages pages(1);
    EXPECT_EQ(Lease(cache, pages.at(), 1)->kind, PINWATCH_KIND_PINNED);
  });
}

TEST(IgnoredAdvice, WithoutWipeOnForkNothingStarts) {
  in_child([] {
    refuse_with(SYS_madvise, 2, MADV_WIPEONFORK, 0);
    EXPECT_EQ(pinwatch_features(), -ENOSYS);
  });
}

// Whether a leased page still has its key after `call`. A fork deregisters any idle one.
template <class Call>
bool stays_cached(Call call) {
  const Pages pages(1);
  FakeCache cache;
  const Lease held(cache, pages.at(), 1);
  const uint32_t key = held->lkey;
  call(pages.at());
  const uint32_t next = cache.key(pages.at());
  EXPECT_EQ(cache.key(pages.at()), next) << "caching has not gone on";
  return next == key;
}

void fork_a_child(char* /*page*/) {
  in_child([] {});
}

TEST(LostPins, AForkInvalidatesOnlyWhereTheKernelMayLoseThePage) {
  in_child([] {
    SKIP_WITHOUT(PINWATCH_HAS_HOOKS);
    EXPECT_EQ(stays_cached(fork_a_child), kernel_trials::fork_keeps_pinned_pages());
  });
  in_child([] {
    claim_an_old_kernel();
    EXPECT_FALSE(stays_cached(fork_a_child));
  });
}

TEST(LostPins, NoKeyOutlivesSuchAForkWhileAnotherThreadAcquires) {
  in_child([] {
    claim_an_old_kernel();
    const Pages pages(1);
    FakeCache cache;
    std::atomic<bool> forking{true};
    std::atomic<uint32_t> key{cache.key(pages.at())};
    std::thread missing([&] {
      while (forking.load()) key.store(cache.key(pages.at()));
    });
    for (int round = 0; round < 20; ++round) {
      const uint32_t before = key.load();
      const pid_t child = fork();
      if (child == 0) _exit(0);
      EXPECT_NE(cache.key(pages.at()), before);
      waitpid(child, nullptr, 0);
    }
    forking.store(false);
    missing.join();
  });
}

TEST(LostPins, MprotectInvalidatesOnlyWhereTheKernelMayLoseThePage) {
  const std::array<void (*)(char*), 3> routes{
      [](char* page) { mprotect(page, kPage, kReadWrite | PROT_EXEC); },
      [](char* page) { pkey_mprotect(page, kPage, kReadWrite | PROT_EXEC, -1); },
      [](char* page) { syscall(SYS_mprotect, page, kPage, kReadWrite | PROT_EXEC); }};
  for (const bool is_old : {false, true}) {
    in_child([&] {
      if (is_old) claim_an_old_kernel(), refuse(SYS_vmsplice);
      const bool keeps = kernel_trials::mprotect_keeps_pinned_pages();
      EXPECT_TRUE(!is_old || !keeps);
      if (kSanitized) GTEST_SKIP() << "needs the hooks";
      for (const auto route : routes) EXPECT_EQ(stays_cached(route), keeps);
    });
  }
}

}  // namespace
}  // namespace pinwatch::test
