// pinwatch comes after libc here: see Rebinding.cmake. Each test has a child process to itself.
#include <dlfcn.h>
#include <link.h>

#include "base/loader.h"
#include "base/mappings.h"
#include "tests/support/fake_device.h"
#include "tests/support/heaps.h"
#include "tests/support/notifier.h"
#include "tests/support/process.h"
#include "tests/support/syscall_counter.h"

namespace pinwatch::test {
namespace {

constexpr int kRebound = kBothSources | PINWATCH_REBOUND;

int mode() { return pinwatch_features() & ~PINWATCH_HAS_MEMBARRIER; }

class Caller {
 public:
  explicit Caller(const std::string& name, int flags = 0)
      : handle_(dlopen((LIBRARY_FOLDER "/libcaller-" + name + ".so").c_str(), RTLD_LAZY | flags)) {
    must(handle_ != nullptr, "dlopen");
  }
  ~Caller() { dlclose(handle_); }
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;

  template <class T>
  T* symbol(const char* name) const {
    return reinterpret_cast<T*>(dlsym(handle_, name));
  }

  // The first source to report an unmap that this library makes. Watching is a miss.
  uint32_t source_of(const char* function) const {
    const Notifier notifier;
    const Pages pages(1);
    must(pinwatch_watch(notifier, pages.at(), kPage, 1) == 0, "pinwatch_watch");
    must(symbol<int(void*, size_t)>(function)(pages.at(), kPage) == 0, function);
    pinwatch_event event{};
    must(pinwatch_read(notifier, &event, 1) == 1, "pinwatch_read");
    return event.sources & -event.sources;
  }

 private:
  void* handle_;
};

TEST(Rebinding, AHitMakesNoSystemCall) {
  const auto hits = [](auto mark) {
    FakeCache cache;
    const Pages pages(1);
    const uint32_t key = cache.key(pages.at());
    cache.key(pages.at());
    mark();
    const bool hit = cache.key(pages.at()) == key;
    mark();
    if (!hit || mode() != kRebound) _exit(1);
  };
  EXPECT_EQ(count_system_calls(hits), 0);
}

TEST(Rebinding, ReachesEachKindOfCallerWheneverItWasLoaded) {
  for (const char* name : {"lazy", "sealed", "old-hash"}) {
    in_child([&] {
      for (int load = 0; load < 3; ++load) {  // the first is before pinwatch starts
        const Caller caller(name);
        EXPECT_EQ(caller.source_of("call_unmap"), PINWATCH_FROM_HOOK) << name;
        EXPECT_EQ(caller.source_of("call_through_data"), PINWATCH_FROM_HOOK) << name;
        EXPECT_TRUE(caller.symbol<int()>("pointers_agree")());
      }
      EXPECT_EQ(mode(), kRebound);
    });
  }
}

TEST(Rebinding, LeavesReadOnlyPagesSo) {
  in_child([] {
    const Caller caller("sealed");
    const auto writable_bytes = [&] {
      const Range extent = object_around(caller.symbol<void>("call_unmap")).extent;
      size_t bytes = 0;
      MappingReader reader;
      Mapping mapping;
      for (uintptr_t next = extent.start; next < extent.end && reader.find(next, mapping) == 0;
           next = mapping.range.end) {
        bytes += mapping.writable ? kPage : 0;
      }
      return bytes;
    };
    const size_t before = writable_bytes();
    EXPECT_EQ(caller.source_of("call_unmap"), PINWATCH_FROM_HOOK);
    EXPECT_EQ(writable_bytes(), before);
  });
}

TEST(Rebinding, ACallerThatIsNotReboundYetIsCaughtByTheKernel) {
  in_child([] {
    FakeCache cache;
    const Pages pages(1);
    const uint32_t key = cache.key(pages.at());
    Caller("lazy").symbol<int(void*, size_t)>("call_through_data")(pages.at(), kPage);
    EXPECT_NE(cache.key(pages.at()), key);
  });
}

// Such a caller could truncate a file, and the kernel would not tell.
TEST(Rebinding, FilesStayUncached) {
  in_child([] {
    const int file = memfd_create("test", 0);
    must(ftruncate(file, static_cast<off_t>(kPage)) == 0, "ftruncate");
    EXPECT_EQ(Lease(FakeCache(), Pages(1, MAP_SHARED, file).at(), 1)->kind, PINWATCH_KIND_UNCACHED);
  });
}

TEST(Rebinding, FreedPagesNeedRevalidation) {
  const auto rounds = [](auto mark) {
    FakeCache cache;
    const Caller caller("lazy");
    auto* call_free = caller.symbol<void(void*)>("call_free");
    void* block = small_block_of_a_later_heap();
    for (int round = 0; round < 13; ++round) {
      if (round == 3) mark();
      cache.key(block, 100);
      call_free(block);
      block = std::malloc(100);
    }
    mark();
  };
  EXPECT_EQ(count_system_calls(rounds), 10);
}

TEST(Rebinding, AnotherAllocatorKeepsItsFreeAndHitsProbe) {
  in_child([] {
    const Caller caller("own-allocator", RTLD_DEEPBIND);
    EXPECT_NE(mode() & PINWATCH_ALWAYS_PROBES, 0);
    int block = 0;
    caller.symbol<void(void*)>("call_free")(&block);
    EXPECT_EQ(*caller.symbol<int>("own_frees"), 1);
  });
  in_child([] {
    FakeCache cache;
    const Caller caller("own-allocator", RTLD_DEEPBIND);
    cache.key(Pages(1).at());
    EXPECT_EQ(mode(), PINWATCH_HAS_KERNEL | PINWATCH_REBOUND | PINWATCH_ALWAYS_PROBES);
  });
}

TEST(Rebinding, CountsOnlyBesideTheKernelSource) {
  with_sources("hooks", [] { EXPECT_EQ(mode(), 0); });
  in_child([] {
    FakeCache cache;
    syscall(SYS_close_range, 3, UINT_MAX, 0);
    EXPECT_EQ(Lease(cache, Pages(1).at(), 1)->kind, PINWATCH_KIND_UNCACHED);
  });
}

TEST(Rebinding, IsOffWithTheHooks) {
  with_sources("kernel",
               [] { EXPECT_EQ(Caller("lazy").source_of("call_unmap"), PINWATCH_FROM_KERNEL); });
}

TEST(Rebinding, WithoutMprotectHitsProbe) {
  in_child([] {
    refuse_with(SYS_mprotect, 1, static_cast<uint32_t>(kPage));
    EXPECT_EQ(mode(), PINWATCH_HAS_KERNEL | PINWATCH_ALWAYS_PROBES);
  });
}

TEST(Rebinding, GoesOnBesideLoadsAndUnloads) {
  in_child([] {
    FakeCache cache;
    const std::jthread misses([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) cache.key(Pages(1).at());
    });
    for (int round = 0; round < 1000; ++round) {
      const Caller caller(round % 2 == 0 ? "lazy" : "sealed");
      caller.symbol<void(void*)>("call_free")(std::malloc(1));
    }
    EXPECT_EQ(mode(), kRebound);
  });
}

TEST(Rebinding, AChildCanLoadThoughItsParentWasBusyWithMisses) {
  in_child([] {
    FakeCache cache;
    const std::jthread misses([&](const std::stop_token& stop) {
      const Pages pages(1, kAnonymous);
      munmap(pages.at(), kPage);
      for (pinwatch_lease lease; !stop.stop_requested();) {
        pinwatch_acquire(cache, pages.at(), 1, 0, &lease);
      }
    });
    for (int round = 0; round < 200 && !testing::Test::HasFailure(); ++round) {
      in_child([] { EXPECT_EQ(Caller("lazy").source_of("call_unmap"), PINWATCH_FROM_HOOK); });
    }
  });
}

TEST(Rebinding, AChildThatInheritsTheLoadersLockProbes) {
  in_child([] {
    static std::atomic<bool> holding{false};
    std::thread([] {
      dl_iterate_phdr(
          [](dl_phdr_info*, size_t, void*) {
            holding = true;
            return pause();
          },
          nullptr);
    }).detach();
    ASSERT_TRUE(eventually([] { return holding.load(); }));
    in_child([] {
      EXPECT_EQ(Lease(FakeCache(), Pages(1).at(), 1)->kind, PINWATCH_KIND_PINNED);
      EXPECT_EQ(mode(), PINWATCH_HAS_KERNEL | PINWATCH_ALWAYS_PROBES);
    });
  });
}

bool has_kernel_source() {
  const pid_t child = fork();
  if (child == 0) _exit(pinwatch_features() & PINWATCH_HAS_KERNEL);
  int status = 0;
  return waitpid(child, &status, 0) == child && status != 0;
}

}  // namespace
}  // namespace pinwatch::test

extern "C" [[gnu::visibility("default")]] int run(int argc, char** argv) {
  if (!pinwatch::test::has_kernel_source()) {
    std::puts("skipped: the kernel refuses userfaultfd");
    return 77;
  }
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
