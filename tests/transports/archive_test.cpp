// Plugins that each link libpinwatch.a, in a program that has no pinwatch and no userfaultfd.
#include <dlfcn.h>
#include <malloc.h>

#include "tests/support/pinned_cache.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

class Plugin {
 public:
  Plugin(const char* path, int flags) : handle_(dlopen(path, RTLD_LAZY | flags)) {
    if (handle_ == nullptr) throw std::runtime_error(dlerror());
  }

  template <class Result, class... Arguments>
  Result call(const char* name, Arguments... arguments) const {
    return reinterpret_cast<Result (*)(Arguments...)>(dlsym(handle_, name))(arguments...);
  }
  [[nodiscard]] void* handle() const { return handle_; }

 private:
  void* handle_;
};

// Each block comes back at the same address with other pages, and is sent twice by each plugin.
void expect_hits_and_the_right_bytes(std::initializer_list<const Plugin*> plugins) {
  constexpr size_t kBytes = 256 * kKiB;
  constexpr uint64_t kRounds = 20;
  mallopt(M_MMAP_THRESHOLD, 128 * kKiB);
  std::vector<uint64_t> before;
  for (const Plugin* plugin : plugins) before.push_back(plugin->call<uint64_t>("hits"));
  for (uint64_t round = 0; round < kRounds; ++round) {
    char* const block = static_cast<char*>(std::malloc(kBytes));
    for (int send = 0; send < 2; ++send) {
      for (const Plugin* plugin : plugins) {
        EXPECT_TRUE(plugin->call<bool>("delivers", block, kBytes));
      }
    }
    std::free(block);
  }
  auto earlier = before.begin();
  for (const Plugin* plugin : plugins) {
    EXPECT_GE(plugin->call<uint64_t>("hits") - *earlier++, kRounds);
    EXPECT_EQ(plugin->call<int>("features") & kBothSources, PINWATCH_HAS_HOOKS);
  }
}

class Archive : public testing::TestWithParam<int> {
 protected:
  Archive() {
    setenv("PINWATCH_SOURCES", "both", 1);
    refuse(SYS_userfaultfd);
    refuse_with(SYS_ioctl, 1, 0xaa00);  // USERFAULTFD_IOC_NEW
  }
};
INSTANTIATE_TEST_SUITE_P(Plugins, Archive, testing::Values(RTLD_LOCAL, RTLD_GLOBAL, RTLD_DEEPBIND));

TEST_P(Archive, EachCachesAloneBesideTheOtherAndAfterTheOtherIsClosed) {
  SKIP_WITHOUT_IO_URING();
  const Plugin first(FIRST_PLUGIN, GetParam());
  ASSERT_TRUE(first.call<bool>("has_cache"));
  expect_hits_and_the_right_bytes({&first});
  const Plugin second(SECOND_PLUGIN, GetParam());
  EXPECT_NE(first.call<void*>("own_copy"), second.call<void*>("own_copy"));
  EXPECT_EQ(dlsym(first.handle(), "pinwatch_acquire"), nullptr);
  expect_hits_and_the_right_bytes({&first, &second});
  ASSERT_EQ(dlclose(first.handle()), 0);
  expect_hits_and_the_right_bytes({&second});
}

}  // namespace
}  // namespace pinwatch::test
