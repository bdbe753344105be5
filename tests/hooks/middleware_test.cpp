// UCX, libfabric and Open MPI patch glibc's code to see unmaps. Each of them and pinwatch must go
// on seeing all, in either order. LD_LIBRARY_PATH chooses their versions.
#include <dlfcn.h>
#include <malloc.h>

#include <optional>

#include "tests/support/fabric_domain.h"
#include "tests/support/fake_device.h"
#include "tests/support/idle_verbs.h"
#include "tests/support/process.h"

namespace pinwatch::test {
namespace {

template <class Function>
Function* find(void* library, const char* name) {
  void* const function = library != nullptr ? dlsym(library, name) : nullptr;
  must(function != nullptr, name);
  return reinterpret_cast<Function*>(function);
}

// For the two that report each unmap to a callback.
struct Listener {
  static inline std::atomic<uintptr_t> wanted{0};
  static inline std::atomic<bool> has_heard{false};

  static void hear(const void* address, size_t bytes) {
    if (Range::clamped(address_of(address), bytes).overlaps(Range::clamped(wanted, 1))) {
      has_heard = true;
    }
  }
  static void watch(void* buffer) {
    wanted = address_of(buffer);
    has_heard = false;
  }
  static bool has_seen_its_loss(void* /*buffer*/) { return has_heard; }
};

struct Ucx : Listener {
  // Without its jumps in glibc it sees only the calls that go through a symbol.
  static bool sees_inside_glibc() { return mode().empty(); }
  static std::string_view mode() {
    const char* const given = std::getenv("UCX_MEM_MMAP_HOOK_MODE");
    return given != nullptr ? given : "";
  }
  static bool has_seen_its_loss(void* /*buffer*/) { return has_heard != (mode() == "none"); }

  Ucx() {
    constexpr int kUnmapped = 1 << 17;
    using Handler = void(int, const iovec*, void*);
    Handler* const on_unmap = [](int, const iovec* gone, void*) {
      hear(gone->iov_base, gone->iov_len);
    };
    auto* const subscribe = find<int(int, int, Handler*, void*)>(
        dlopen("libucs.so.0", RTLD_NOW | RTLD_GLOBAL), "ucm_set_event_handler");
    EXPECT_EQ(subscribe(kUnmapped, 0, on_unmap, nullptr) == 0, mode() != "none");
  }
};

struct OpenMpi : Listener {
  static bool sees_inside_glibc() { return true; }

  OpenMpi() {
    int count = 0;
    char** words = nullptr;
    must(find<int(int*, char***)>(library, "opal_init")(&count, &words) == 0, "opal_init");
    must(find<int(void*, int)>(library, "mca_base_framework_open")(framework, 0) == 0,
         "its patcher");
    using Handler = void(void*, size_t, void*, bool);
    find<int(Handler*, void*)>(library, "opal_mem_hooks_register_release")(
        [](void* address, size_t bytes, void*, bool) { hear(address, bytes); }, nullptr);
  }
  ~OpenMpi() { find<int(void*)>(library, "mca_base_framework_close")(framework); }

  // Open MPI 5 patches brk, and reports nothing from there even when it is alone.
  static bool sees_brk() {
    std::array<char, 256> version{};
    int length = 0;
    find<int(char*, int*)>(RTLD_NEXT, "MPI_Get_library_version")(version.data(), &length);
    return std::string_view(version.data()).starts_with("Open MPI v4");
  }

  void* library = dlopen("libmpi.so.40", RTLD_NOW | RTLD_GLOBAL);
  void* framework = find<void>(library, "opal_memory_base_framework");
};

// Its cache shows what it has seen.
class Libfabric {
 public:
  static bool sees_inside_glibc() { return true; }

  Libfabric() {
    setenv("FI_MR_CACHE_MONITOR", "memhooks", 1);
    must(domain_.emplace().is_open(), "opening libfabric's verbs provider");
  }

  void watch(void* buffer) {
    registers(buffer);
    EXPECT_FALSE(registers(buffer));
  }
  bool has_seen_its_loss(void* buffer) { return registers(buffer); }

 private:
  bool registers(void* buffer) {
    const uint64_t before = idle_verbs_registrations;
    fid_mr* region = nullptr;
    must(domain_->register_buffer(buffer, 1, region) == 0 && fi_close(&region->fid) == 0,
         "fi_mr_reg");
    return idle_verbs_registrations != before;
  }

  std::optional<FabricDomain> domain_;
};

template <class Peer>
void expect_each_loss_is_seen(const FakeCache& cache, std::optional<Peer>& peer) {
  const auto expect_seen = [&](const char* call, char* buffer, bool peer_can_see, auto lose) {
    ASSERT_EQ(cache.key(buffer), cache.key(buffer)) << call;
    const uint64_t before = cache.stats().invalidations;
    if (peer) peer->watch(buffer);
    lose();
    EXPECT_EQ(cache.stats().invalidations, before + 1) << call;
    EXPECT_TRUE(!peer || !peer_can_see || peer->has_seen_its_loss(buffer)) << call;
  };
  const Pages pages(4);
  expect_seen("munmap", pages.at(0), true, [&] { munmap(pages.at(0), kPage); });
  expect_seen("madvise", pages.at(1), true, [&] { madvise(pages.at(1), kPage, MADV_DONTNEED); });
  expect_seen("mremap", pages.at(3), true, [&] { mremap(pages.at(2), 2 * kPage, kPage, 0); });
  // Open MPI 4 leaves mmap alone.
  expect_seen("mmap", pages.at(2), !std::is_same_v<Peer, OpenMpi>,
              [&] { map(pages.at(2), kPage, kAnonymous | MAP_FIXED); });
  auto* block = static_cast<char*>(std::malloc(64 * kMiB));
  expect_seen("free", block, Peer::sees_inside_glibc(), [&] { std::free(block); });
  mallopt(M_MMAP_THRESHOLD, 16 * kMiB);
  block = static_cast<char*>(std::malloc(8 * kMiB));
  const bool misses_brk = std::is_same_v<Peer, OpenMpi> && !OpenMpi::sees_brk();
  expect_seen("a trim", block + 7 * kMiB, Peer::sees_inside_glibc() && !misses_brk,
              [&] { std::ignore = std::realloc(block, 1), malloc_trim(0); });
  EXPECT_EQ(sys::call(SYS_brk, 0), sys::word(sbrk(0)));
  EXPECT_EQ(pinwatch_features() & (PINWATCH_HAS_HOOKS | PINWATCH_ALWAYS_PROBES),
            PINWATCH_HAS_HOOKS);
}

// The parameters are the sources, and whether the middleware comes first.
class Middleware : public testing::TestWithParam<std::tuple<const char*, bool>> {
 protected:
  template <class Peer>
  static void live_with() {
    with_sources(std::get<0>(GetParam()), [] {
      std::optional<Peer> peer;
      if (std::get<1>(GetParam())) peer.emplace();
      const FakeCache cache;
      if (!peer) peer.emplace();
      expect_each_loss_is_seen(cache, peer);
      peer.reset();  // libfabric and Open MPI put the old bytes back
      expect_each_loss_is_seen(cache, peer);
    });
  }
};
INSTANTIATE_TEST_SUITE_P(, Middleware,
                         testing::Combine(testing::Values("both", "hooks"), testing::Bool()),
                         [](const auto& test) {
                           return std::string(std::get<0>(test.param)) +
                                  (std::get<1>(test.param) ? "_theirs_first" : "_ours_first");
                         });

TEST_P(Middleware, Ucx) { live_with<Ucx>(); }
TEST_P(Middleware, Libfabric) { live_with<Libfabric>(); }
TEST_P(Middleware, OpenMpi) { live_with<OpenMpi>(); }

}  // namespace
}  // namespace pinwatch::test
