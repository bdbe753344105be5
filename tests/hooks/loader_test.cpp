// A program under the preload finds the loader, and libc, as it would without it. Each test has a
// child process to itself, and this one never registers.
#include <dlfcn.h>
#include <fcntl.h>
#include <liburing.h>
#include <link.h>

#include "tests/support/glibc_code.h"
#include "tests/support/pinned_cache.h"
#include "tests/support/pinning_verbs.h"
#include "tests/support/preloaded.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

void (*plugins_work)() = nullptr;

void register_twice() {
  ibv_pd* const domain = pinning_verbs::open_domain();
  const Pages pages(1);
  const size_t before = pinning_verbs::counts().registrations;
  for (int round = 0; round < 2; ++round) {
    ibv_mr* const region = ibv_reg_mr(domain, pages.at(), kPage, unsigned{IBV_ACCESS_LOCAL_WRITE});
    ASSERT_TRUE(region != nullptr && ibv_dereg_mr(region) == 0);
  }
  EXPECT_EQ(pinning_verbs::counts().registrations, before + 1);
}

void use_a_ring() {
  io_uring ring{};
  ASSERT_EQ(io_uring_queue_init(4, &ring, 0), 0);
  EXPECT_EQ(io_uring_submit(&ring), 0);
  io_uring_queue_exit(&ring);
}

class Loader : public testing::Test {
 protected:
  void SetUp() override { SKIP_WITHOUT_IO_URING(); }

  // The first call of the process comes in the plugin's constructor, or in its destructor.
  static void expect_to_return_under_its_lock(void (*work)()) {
    for (const bool as_it_opens : {true, false}) {
      in_child([&] {
        alarm(30);
        plugins_work = as_it_opens ? work : nullptr;
        void* const plugin = dlopen(PLUGIN, RTLD_NOW);
        ASSERT_NE(plugin, nullptr) << dlerror();
        plugins_work = work;
        EXPECT_EQ(dlclose(plugin), 0);
      });
    }
  }
};

TEST_F(Loader, AProcessThatNeverRegistersHasNoChangedCodeThreadOrDescriptor) {
  use_a_ring();
  munmap(map(nullptr, kPage), kPage);
  EXPECT_FALSE(glibcs_code_is_changed());
  EXPECT_EQ(count_entries("/proc/self/task"), 1U);
  for (int number = 0; number < 2048; ++number) {
    EXPECT_NE(fcntl(number, F_GETFD), FD_CLOEXEC) << "an inherited descriptor has no such flag";
  }
  in_child([] {
    register_twice();
    EXPECT_TRUE(glibcs_code_is_changed());
  });
}

TEST_F(Loader, APluginMayRegister) { expect_to_return_under_its_lock(register_twice); }

TEST_F(Loader, APluginMayWaitForAThreadThatRegisters) {
  expect_to_return_under_its_lock([] { std::thread(register_twice).join(); });
}

TEST_F(Loader, APluginMayWaitForAThreadThatUsesARing) {
  expect_to_return_under_its_lock([] { std::thread(use_a_ring).join(); });
}

TEST_F(Loader, AWalkOfTheObjectsMayWaitForAThreadThatRegisters) {
  in_child([] {
    alarm(30);
    dl_iterate_phdr(
        [](dl_phdr_info*, size_t, void*) { return std::thread(register_twice).join(), 1; },
        nullptr);
  });
}

TEST_F(Loader, ItsErrorOutlastsEachCallAndNoneLeavesAnother) {
  for (void (*const call)() : {register_twice, use_a_ring}) {
    in_child([&] {
      ASSERT_EQ(dlopen("./absent-plugin.so", RTLD_NOW), nullptr);
      call();
      const char* const reason = dlerror();
      EXPECT_TRUE(reason != nullptr && std::strstr(reason, "absent-plugin") != nullptr);
    });
    in_child([&] {
      dlerror();
      call();
      EXPECT_STREQ(dlerror(), nullptr);
    });
  }
}

}  // namespace

extern "C" [[gnu::visibility("default")]] void under_the_loaders_lock() {
  if (plugins_work != nullptr) plugins_work();
}

}  // namespace pinwatch::test
