// Plays each cell of the matrix for GPU memory by each route to the driver.
#include <sys/socket.h>

#include <iostream>

#include "tests/gpu/card.h"
#include "tests/support/process.h"
#include "tools/selftest/gpu/matrix.h"

namespace pinwatch::test::cuda {
namespace {

enum Route : uint8_t { kLinked, kDlsym, kGetProcAddress, kUnseen };
constexpr std::array kRoutes{"linked", "dlsym", "cuGetProcAddress", "unseen"};

// Each cell has a process of its own.
Route route;

void call_by_route(const std::string& name, uint64_t first, uint64_t second) {
  int result = 0;
  if (route == kLinked) {
    result = call_in(dlopen(LINKED_PLUGIN, RTLD_LAZY), "call_linked", name.c_str(), first, second);
  } else if (route == kGetProcAddress) {
    const std::string stem = name.substr(0, name.find('_'));
    const bool is_old = stem == name && name.starts_with("cuDevicePrimary");  // as cudart asks
    int (*function)(uint64_t, uint64_t) = nullptr;
    run("cuGetProcAddress_v2", stem.c_str(), &function, is_old ? 7000 : 12000,
        name.ends_with("_ptsz") ? kPerThreadStream : 0, 0);
    result = function(first, second);
  } else {
    result = route == kDlsym ? call(name.c_str(), first, second)
                             : call_unseen(name.c_str(), first, second);
  }
  ASSERT_EQ(result, kSuccess) << name;
}

// The other process stays until this one ends.
void import_two_buffers() {
  std::array<int, 2> ends{};
  must(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()) == 0, "socketpair");
  if (fork() == 0) {
    close(ends[0]);
    must(has_gpu(), "cuInit");
    use_primary_context();
    for (int buffer = 0; buffer < 2; ++buffer) {
      const auto handle = get<IpcHandle>("cuIpcGetMemHandle", allocate());
      must(write(ends[1], &handle, sizeof(handle)) > 0, "write");
    }
    _exit(static_cast<int>(read(ends[1], ends.data(), 1)));
  }
  close(ends[1]);
  for (int buffer = 0; buffer < 2; ++buffer) {
    must(read(ends[0], &setting.imports.emplace_back(), sizeof(IpcHandle)) > 0, "read");
  }
}

Outcome run_cell(const Way& way, const Loss& loss) {
  if (way.name == "cuIpcOpenMemHandle") import_two_buffers();
  GpuCache cache;
  cache.has_odp = true;
  must(has_gpu(), "cuInit");
  use_primary_context();
  if (route == kUnseen) bypass_the_hooks();
  EXPECT_EQ(is_intercepted(), route != kUnseen);
  const Outcome outcome = play(way, loss, cache, cache);
  EXPECT_TRUE(outcome.was_cached);
  return outcome;
}

TEST(Matrix, HasNoStaleCellWhereAPlainCacheIsStaleInAll) {
  auto* const shared = reinterpret_cast<Outcome*>(map(nullptr, kPage, MAP_SHARED | MAP_ANONYMOUS));
  auto* const has_driver = reinterpret_cast<bool*>(shared + 1);
  in_child([&] { *has_driver = has_gpu(); });
  if (!*has_driver) GTEST_SKIP() << "needs NVIDIA's driver and a GPU";
  setting.lose = call_by_route;
  setting.lose_unseen = [](const std::string& name, uint64_t first, uint64_t second) {
    call_unseen(name.c_str(), first, second);
  };
  size_t cells = 0;
  size_t elsewhere = 0;
  for (const Way& way : ways()) {
    for (const Loss& loss : way.losses) {
      for (const Route each : {kLinked, kDlsym, kGetProcAddress, kUnseen}) {
        SCOPED_TRACE(way.name + ", lost by " + loss.name + ", " + kRoutes.at(each));
        route = each;
        *shared = {};
        in_child([&] {
          setenv("PINWATCH_GPU", "cuda", 1);
          *shared = run_cell(way, loss);
          EXPECT_TRUE(shared->address_came_back || fake_cuda::controls() == nullptr);
        });
        EXPECT_FALSE(shared->stale_with_pinwatch);
        EXPECT_EQ(shared->stale_by_address, shared->address_came_back);
        ++(shared->address_came_back ? cells : elsewhere);
      }
    }
  }
  EXPECT_GT(cells, elsewhere);
  std::cout << cells << " cells ran. In " << elsewhere << " more the address did not come back.\n";
}

}  // namespace
}  // namespace pinwatch::test::cuda
