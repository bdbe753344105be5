// The ways in which code can reach libc with no symbol of the program's. Each test has a child
// process to itself, and runs with both sources and with the hooks alone, as in a container.
#include <dlfcn.h>
#include <fcntl.h>
#include <gnu/lib-names.h>

#include "base/linux/descriptor.h"
#include "tests/support/pinned_cache.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

struct Calls {
  decltype(::munmap)* munmap;
  decltype(::ftruncate)* ftruncate;
  decltype(::fallocate)* fallocate;
  decltype(::malloc)* malloc;
  decltype(::free)* free;
};

Calls calls_in(void* library, const std::string& prefix = "call_") {
  const auto find = [&]<class Function>(const char* name, Function*& function) {
    function = reinterpret_cast<Function*>(dlsym(library, (prefix + name).c_str()));
    must(function != nullptr, name);
  };
  Calls calls{};
  find("munmap", calls.munmap);
  find("ftruncate", calls.ftruncate);
  find("fallocate", calls.fallocate);
  find("malloc", calls.malloc);
  find("free", calls.free);
  return calls;
}

// The addresses come back by raw calls, so only the hook of the loss can have seen it.
void expect_each_loss_is_seen(const Calls& calls) {
  PinnedCache cache(options_with(PINWATCH_CACHE_SHARED_MEMORY));
  const Pages anonymous(1);
  const Descriptor file(memfd_create("test", 0));
  const auto bytes = static_cast<off_t>(kPage);
  must(ftruncate(file.get(), bytes) == 0, "ftruncate");
  const Pages in_file(1, MAP_SHARED, file.get());
  auto* const block = static_cast<char*>(calls.malloc(64 * kMiB));
  char* const in_block = pointer_to<char>(round_up(address_of(block), kPage));
  const auto expect_seen = [&](char* buffer, auto lose) {
    ASSERT_TRUE(cache.delivers(buffer, kPage));
    const uint64_t before = cache.stats().invalidations;
    lose();
    EXPECT_EQ(cache.stats().invalidations, before + 1);
    sys::call(SYS_mmap, buffer, kPage, kReadWrite, kAnonymous | MAP_FIXED_NOREPLACE, -1, 0);
    must(ftruncate(file.get(), bytes) == 0, "ftruncate");
    EXPECT_TRUE(cache.delivers(buffer, kPage));
  };
  expect_seen(anonymous.at(), [&] { calls.munmap(anonymous.at(), kPage); });
  expect_seen(in_file.at(), [&] { calls.ftruncate(file.get(), 0); });
  expect_seen(in_file.at(), [&] {
    EXPECT_EQ(calls.fallocate(file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, bytes), 0);
  });
  expect_seen(in_block, [&] { calls.free(block); });
  EXPECT_EQ(pinwatch_features() & (PINWATCH_HAS_HOOKS | PINWATCH_ALWAYS_PROBES),
            PINWATCH_HAS_HOOKS);
}

// The parameters are the sources, and whether the hooks are in before the code is loaded.
class Routes : public testing::TestWithParam<std::tuple<const char*, bool>> {
 protected:
  void SetUp() override { SKIP_WITHOUT_IO_URING(); }

  template <class Load>
  static void expect_seen_through(Load load) {
    with_sources(std::get<0>(GetParam()), [&] {
      if (std::get<1>(GetParam())) pinwatch_features();
      expect_each_loss_is_seen(load());
    });
  }
};
INSTANTIATE_TEST_SUITE_P(, Routes,
                         testing::Combine(testing::Values("both", "hooks"), testing::Bool()),
                         [](const auto& test) {
                           return std::string(std::get<0>(test.param)) +
                                  (std::get<1>(test.param) ? "_hooks_first" : "_code_first");
                         });

TEST_P(Routes, APluginThatBindsToLibcFirst) {
  expect_seen_through([] { return calls_in(dlopen(CALLER, RTLD_LAZY | RTLD_DEEPBIND)); });
}

TEST_P(Routes, APluginWithALibcOfItsOwn) {
  expect_seen_through([] { return calls_in(dlmopen(LM_ID_NEWLM, CALLER, RTLD_LAZY)); });
}

TEST_P(Routes, ANamespaceThatComesAndGoesAddsNoMappingEachTime) {
#if !__GLIBC_PREREQ(2, 34)
  GTEST_SKIP() << "the plugin needs libpthread, and a namespace that has that is never unloaded";
#endif
  expect_seen_through([] {
    const auto open = [] { return dlmopen(LM_ID_NEWLM, CALLER, RTLD_LAZY); };
    dlclose(open());
    const size_t before = count_mappings();
    for (int round = 0; round < 5; ++round) dlclose(open());
    EXPECT_LE(count_mappings(), before + 1);
    return calls_in(open());
  });
}

TEST_P(Routes, PointersFromLibcsHandle) {
  expect_seen_through([] { return calls_in(dlopen(LIBC_SO, RTLD_LAZY), ""); });
}

TEST_P(Routes, AnAllocatorInTheProgramThatMakesItsOwnSystemCalls) {
  in_child([] {
    setenv("PINWATCH_SOURCES", std::get<0>(GetParam()), 1);
    execl(RAW_ALLOCATOR, RAW_ALLOCATOR, nullptr);
    must(false, "exec");
  });
}

}  // namespace
}  // namespace pinwatch::test
