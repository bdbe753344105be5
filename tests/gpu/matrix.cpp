// The staleness matrix for GPU memory: each way to allocate, against each way to lose that memory,
// by each route to the driver. A cell gets other memory at the same address, and looks at what a
// card would send through pinwatch's key, and through that of a cache that goes by the address
// alone.
#include <sys/socket.h>

#include <iostream>

#include "tests/gpu/card.h"
#include "tests/support/process.h"

namespace pinwatch::test::cuda {
namespace {

enum Route : uint8_t { kLinked, kDlsym, kGetProcAddress, kUnseen };
constexpr std::array kRoutes{"linked", "dlsym", "cuGetProcAddress", "unseen"};

// Each cell has a process of its own.
Route route;
Handle context, owner, stream;
std::vector<IpcHandle> exported;

void lose_by(const std::string& name, uint64_t first, uint64_t second = 0) {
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

struct Loss {
  std::string name;
  std::function<void(Address)> lose;
};

Loss by_address(const char* name) {
  return {name, [=](Address address) { lose_by(name, address), run("cuCtxSynchronize"); }};
}
Loss by_owner(const char* name) {
  return {name, [=](Address) { lose_by(name, owner); }};
}

std::vector<Loss> with_the_context(std::vector<Loss> losses) {
  for (const char* name : {"cuDevicePrimaryCtxReset", "cuDevicePrimaryCtxReset_v2",
                           "cuDevicePrimaryCtxRelease", "cuDevicePrimaryCtxRelease_v2"}) {
    losses.push_back({name, [=](Address) { lose_by(name, 0), use_primary_context(); }});
  }
  for (const char* name : {"cuCtxDestroy_v2", "cuCtxDetach"}) {
    losses.push_back({name, [=](Address) { lose_by(name, context), get("cuCtxCreate_v2", 0, 0); }});
  }
  return losses;
}

struct Way {
  std::string name;
  size_t bytes;
  std::function<Address(Address previous)> allocate;  // 0 the first time
  std::vector<Loss> losses;
};

Address mapped(Address previous, size_t blocks) {
  if (previous == 0) return map_blocks(blocks);
  for (Address block = previous; block < previous + blocks * kBlock; block += kBlock) {
    if (buffer_id(block) == kNoBuffer) map_at(block, create());
  }
  return previous;
}

Address from_own_pool(Address previous) {
  const PoolProperties properties;
  if (previous == 0 || owner == 0) owner = get("cuMemPoolCreate", &properties);
  const Address address = get("cuMemAllocFromPoolAsync", kBlock, owner, 0);
  return run("cuCtxSynchronize"), address;
}

Address from_a_graph(Address address) {
  if (address == 0) {
    stream = get("cuStreamCreate", 0);
    owner = capture(stream, [&] { address = get("cuMemAllocAsync", kBlock, stream); });
  }
  return launch(owner, stream), address;
}

std::vector<Way> ways() {
  const std::vector frees{by_address("cuMemFree_v2"), by_address("cuMemFreeAsync"),
                          by_address("cuMemFreeAsync_ptsz")};
  std::vector pool_losses = frees;
  pool_losses.push_back({"cuMemPoolTrimTo", [](Address address) {
                           lose_by("cuMemFreeAsync", address), run("cuCtxSynchronize");
                           lose_by("cuMemPoolTrimTo", owner);
                         }});
  pool_losses.push_back({"cuMemPoolDestroy", [](Address address) {
                           lose_by("cuMemPoolDestroy", std::exchange(owner, 0));
                           lose_by("cuMemFreeAsync", address), run("cuCtxSynchronize");
                         }});
  const auto unmap = [](const char* name, size_t first, size_t blocks) {
    return Loss{name, [=](Address address) {
                  lose_by("cuMemUnmap", address + first * kBlock, blocks * kBlock);
                }};
  };
  const Loss free_node{
      "a graph's node", [](Address address) {
        launch(capture(stream, [&] { call_unseen("cuMemFreeAsync", address, stream); }), stream);
        call_unseen("cuDeviceGraphMemTrim", 0);  // as a launch of another graph may
      }};
  const Loss graph_trim{"cuDeviceGraphMemTrim", [](Address address) {
                          lose_by("cuMemFreeAsync", address), run("cuCtxSynchronize");
                          lose_by("cuDeviceGraphMemTrim", 0);
                        }};
  return {
      {"cuMemAlloc", kBlock, [](Address) { return allocate(); }, with_the_context(frees)},
      {"cuMemAlloc of 256 B", 256, [](Address) { return allocate(256); }, with_the_context(frees)},
      {"cuMemAllocPitch", kBlock,
       [](Address) {
         size_t pitch = 0;
         return get("cuMemAllocPitch_v2", &pitch, 2048, 1024, 4);
       },
       with_the_context({frees[0]})},
      {"cuMemAllocManaged", kBlock, [](Address) { return get("cuMemAllocManaged", kBlock, 1); },
       with_the_context({frees[0]})},
      {"cuMemAllocHost", kBlock, [](Address) { return get("cuMemAllocHost_v2", kBlock); },
       with_the_context({by_address("cuMemFreeHost")})},
      {"cuMemAllocAsync", kBlock, [](Address) { return allocate_from_pool(); }, frees},
      {"cuMemAllocFromPoolAsync", kBlock, from_own_pool, pool_losses},
      {"a graph's node", kBlock, from_a_graph, {free_node, graph_trim}},
      {"cuMemMap",
       kBlock,
       [](Address previous) { return mapped(previous, 1); },
       {unmap("cuMemUnmap", 0, 1)}},
      {"cuMemMap, three times",
       3 * kBlock,
       [](Address previous) { return mapped(previous, 3); },
       {unmap("cuMemUnmap of the first", 0, 1), unmap("cuMemUnmap of the second", 1, 1),
        unmap("cuMemUnmap of the last", 2, 1), unmap("cuMemUnmap of all", 0, 3)}},
      {"cuIpcOpenMemHandle", kBlock,
       [](Address previous) {
         return get("cuIpcOpenMemHandle_v2", exported.at(previous != 0 ? 1 : 0), 1);
       },
       with_the_context({by_address("cuIpcCloseMemHandle")})},
      {"a module's variable", kBlock,
       [](Address) {
         return get("cuModuleGetGlobal_v2", 0, owner = get("cuModuleLoadData", kModule), "table");
       },
       with_the_context({by_owner("cuModuleUnload")})},
      {"a library's variable",
       kBlock,
       [](Address) {
         owner = get("cuLibraryLoadData", kModule, 0, 0, 0, 0, 0, 0);
         return get("cuLibraryGetGlobal", 0, owner, "table");
       },
       {by_owner("cuLibraryUnload")}},
  };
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
    must(read(ends[0], &exported.emplace_back(), sizeof(IpcHandle)) > 0, "read");
  }
}

struct Outcome {
  bool address_came_back;
  bool stale_with_pinwatch;
  bool stale_by_address;
};

Outcome run_cell(const Way& way, const Loss& loss) {
  if (way.name == "cuIpcOpenMemHandle") import_two_buffers();
  GpuCache cache;
  cache.has_odp = true;
  Card plain;
  must(has_gpu(), "cuInit");
  use_primary_context();
  if (route == kUnseen) bypass_the_hooks();
  if (loss.name.starts_with("cuCtx")) context = get("cuCtxCreate_v2", 0, 0);
  const Address address = way.allocate(0);
  const auto for_each_block = [&](auto visit) {
    for (size_t offset = 0; offset < way.bytes; offset += kBlock) visit(address + offset);
  };
  for_each_block([](Address block) { write_word(block, 1); });
  const uint32_t first_key = cache.key(address, way.bytes);
  EXPECT_EQ(cache.key(address, way.bytes), first_key) << "it is not cached";
  pinwatch_region by_address{};
  by_address.address = pointer_to(address);
  by_address.length = way.bytes;
  by_address.dmabuf_fd = -1;
  must(plain.add(by_address) == 0, "registering");

  EXPECT_EQ(is_intercepted(), route != kUnseen);
  loss.lose(address);
  if (way.allocate(address) != address) return {};
  for_each_block([](Address block) { write_word(block, 2); });
  const Lease lease(cache, pointer_to(address), way.bytes);
  Outcome outcome{
      .address_came_back = true, .stale_with_pinwatch = false, .stale_by_address = false};
  // Where the card cannot read, a key from before the loss is stale.
  for_each_block([&](Address block) {
    outcome.stale_with_pinwatch |=
        cache.read(lease->lkey, block).value_or(lease->lkey == first_key ? 1 : 2) != 2;
    outcome.stale_by_address |= plain.read(by_address.lkey, block).value_or(1) != 2;
  });
  plain.remove(by_address.lkey);
  return outcome;
}

TEST(Matrix, HasNoStaleCellWhereAPlainCacheIsStaleInAll) {
  auto* const shared = reinterpret_cast<Outcome*>(map(nullptr, kPage, MAP_SHARED | MAP_ANONYMOUS));
  auto* const has_driver = reinterpret_cast<bool*>(shared + 1);
  in_child([&] { *has_driver = has_gpu(); });
  if (!*has_driver) GTEST_SKIP() << "needs NVIDIA's driver and a GPU";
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
