// Code that would call glibc directly although the hooks are in effect. Each test has a child
// process to itself, and runs with both sources and with hooks alone, as in a container.
#include <dlfcn.h>
#include <gnu/lib-names.h>

#include "base/descriptor.h"
#include "tests/support/pinned_cache.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

constexpr const char* kLazy = LIBRARY_FOLDER "/libplain-caller-lazy.so";
constexpr const char* kSealed = LIBRARY_FOLDER "/libplain-caller-now.so";
constexpr const char* kKeepsPointers = LIBRARY_FOLDER "/libcaller-lazy.so";

struct Calls {
  int (*unmap)(void*, size_t);
  int (*truncate)(int, off_t);
  void (*free)(void*);
};

template <class Find>
Calls calls_from(Find find, const char* unmap, const char* truncate, const char* free) {
  return {reinterpret_cast<decltype(Calls::unmap)>(find(unmap)),
          reinterpret_cast<decltype(Calls::truncate)>(find(truncate)),
          reinterpret_cast<decltype(Calls::free)>(find(free))};
}

template <class Find>
Calls libcs_calls(Find find) {
  return calls_from(find, "munmap", "ftruncate", "free");
}

Calls calls_of(void* plugin) {
  must(plugin != nullptr, "dlopen");
  return calls_from([&](const char* name) { return dlsym(plugin, name); }, "call_unmap",
                    "call_truncate", "call_free");
}

template <class Function>
Function* function_of(void* plugin, const char* name) {
  return reinterpret_cast<Function*>(dlsym(plugin, name));
}

bool has_hooks() { return (pinwatch_features() & PINWATCH_HAS_HOOKS) != 0; }

// The buffers are cached before `load` gives the calls that then take their pages.
template <class Load>
void expect_never_stale(Load load, bool frees_our_blocks = true) {
  PinnedCache cache;
  const Pages anonymous(1);
  const Descriptor file(memfd_create("test", 0));
  must(ftruncate(file.get(), static_cast<off_t>(kPage)) == 0, "ftruncate");
  const Pages in_file(1, MAP_SHARED, file.get());
  constexpr size_t kOwnMapping = 64 * kMiB;
  auto* block = static_cast<char*>(std::malloc(kOwnMapping));
  for (char* buffer : {anonymous.at(), in_file.at(), block}) {
    ASSERT_TRUE(cache.delivers(buffer, kPage));
  }

  const Calls calls = load();
  calls.unmap(anonymous.at(), kPage);
  sys::call(SYS_mmap, anonymous.at(), kPage, kReadWrite, kAnonymous | MAP_FIXED_NOREPLACE, -1, 0);
  calls.truncate(file.get(), 0);
  calls.truncate(file.get(), static_cast<off_t>(kPage));
  (frees_our_blocks ? calls.free : std::free)(block);
  block = static_cast<char*>(std::malloc(kOwnMapping));
  EXPECT_TRUE(cache.delivers(anonymous.at(), kPage));
  EXPECT_TRUE(cache.delivers(in_file.at(), kPage));
  EXPECT_TRUE(cache.delivers(block, kPage));
  std::free(block);
}

class Bypass : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override { SKIP_WITHOUT_IO_URING(); }

  template <class Body>
  static void run(Body body) {
    with_sources(GetParam(), body);
  }
};
INSTANTIATE_TEST_SUITE_P(Sources, Bypass, testing::Values("both", "hooks"),
                         [](const auto& test) { return test.param; });

TEST_P(Bypass, ADeepBoundPluginIsSeenWheneverItWasLoaded) {
  for (const char* plugin : {kLazy, kSealed}) {
    const auto load = [&] { return calls_of(dlopen(plugin, RTLD_LAZY | RTLD_DEEPBIND)); };
    run([&] {
      expect_never_stale(load);
      EXPECT_TRUE(has_hooks());
    });
    run([&] {
      const Calls early = load();
      expect_never_stale([&] { return early; });
      EXPECT_TRUE(has_hooks());
    });
  }
}

TEST_P(Bypass, ADeepBoundPluginThatAnotherLoadsIsSeen) {
  run([] {
    void* outer = dlopen(kLazy, RTLD_LAZY | RTLD_DEEPBIND);
    expect_never_stale([&] {
      void* inner = nullptr;
      function_of<void(const char*, int, void**)>(outer, "call_dlopen")(
          kSealed, RTLD_NOW | RTLD_DEEPBIND, &inner);
      return calls_of(inner);
    });
    EXPECT_TRUE(has_hooks());
  });
}

TEST_P(Bypass, ADeepBoundPluginWhoseConstructorKeepsAPointerEndsTheTrust) {
  run([] {
    expect_never_stale([] { return calls_of(dlopen(kKeepsPointers, RTLD_LAZY | RTLD_DEEPBIND)); });
    EXPECT_FALSE(has_hooks());
  });
}

TEST_P(Bypass, ADeepBoundPluginKeepsItsOwnFunctionOfAHookedName) {
  run([] {
    ASSERT_TRUE(has_hooks());
    void* plugin = dlopen(LIBRARY_FOLDER "/libplain-caller-own.so", RTLD_LAZY | RTLD_DEEPBIND);
    EXPECT_EQ(function_of<int()>(plugin, "call_own_truncate")(), 42);
  });
}

TEST_P(Bypass, HooksDoNotCountWhileADeepLoadMayBeUnderWay) {
  run([] {
    ASSERT_TRUE(has_hooks());
    ASSERT_NE(dlopen(kLazy, RTLD_LAZY | RTLD_DEEPBIND), nullptr);
    std::jthread([] { EXPECT_FALSE(has_hooks()); }).join();
    EXPECT_TRUE(has_hooks());
  });
}

TEST_P(Bypass, APluginInAnotherNamespaceEndsTheTrustInHooksForChildrenToo) {
  run([] {
    expect_never_stale([] { return calls_of(dlmopen(LM_ID_NEWLM, kLazy, RTLD_LAZY)); }, false);
    EXPECT_FALSE(has_hooks());
    in_child([] { EXPECT_FALSE(has_hooks()); });
  });
}

TEST_P(Bypass, APointerFromLibcsHandleIsSeen) {
  const auto by_name = [](const char* name) { return dlsym(dlopen(LIBC_SO, RTLD_LAZY), name); };
  const auto by_version = [](const char* name) {
    void* found = dlvsym(dlopen(LIBC_SO, RTLD_LAZY), name, "GLIBC_2.2.5");
    return found != nullptr ? found : dlvsym(dlopen(LIBC_SO, RTLD_LAZY), name, "GLIBC_2.17");
  };
  const auto through_a_dependent = [](const char* name) {
    return dlsym(dlopen(kLazy, RTLD_LAZY), name);
  };
  const auto by_version_anywhere = [](const char* name) {
    void* found = dlvsym(RTLD_DEFAULT, name, "GLIBC_2.2.5");
    return found != nullptr ? found : dlvsym(RTLD_DEFAULT, name, "GLIBC_2.17");
  };
  for (const auto find : {+by_name, +by_version, +through_a_dependent, +by_version_anywhere}) {
    run([&] {
      expect_never_stale([&] { return libcs_calls(find); });
      EXPECT_TRUE(has_hooks());
    });
  }
}

TEST_P(Bypass, APointerThatAPluginSearchesForEndsTheTrust) {
  for (void* scope : {RTLD_DEFAULT, RTLD_NEXT}) {
    run([&] {
      void* plugin =
          dlopen(kKeepsPointers, RTLD_LAZY | (scope == RTLD_DEFAULT ? RTLD_DEEPBIND : 0));
      auto* const search = function_of<void*(void*, const char*, void**)>(plugin, "call_dlsym");
      void* found = nullptr;
      expect_never_stale([&] {
        return libcs_calls([&](const char* name) { return search(scope, name, &found); });
      });
      EXPECT_FALSE(has_hooks());
    });
  }
}

TEST_P(Bypass, AnOrdinaryPluginOrLookupCostsNoRegistration) {
  run([] {
    const Pages pages(1);
    const FakeCache cache;
    const uint32_t key = cache.key(pages.at());
    calls_of(dlopen(kLazy, RTLD_LAZY));
    EXPECT_EQ(dlsym(RTLD_DEFAULT, "no_such_function"), nullptr);
    EXPECT_NE(dlerror(), nullptr);
    EXPECT_NE(dlsym(dlopen(LIBC_SO, RTLD_LAZY), "munmap"), nullptr);
    EXPECT_EQ(dlerror(), nullptr);
    EXPECT_EQ(cache.key(pages.at()), key);
  });
}

}  // namespace
}  // namespace pinwatch::test
