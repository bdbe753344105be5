#include "tools/selftest/gpu/matrix.h"

#include <memory>

#include "tools/selftest/gpu/memory.h"

namespace pinwatch::selftest::cuda {
namespace {

// Of the cell that is being played.
Handle context, owner, stream;

void lose_by(const std::string& name, uint64_t first, uint64_t second = 0) {
  setting.lose(name, first, second);
}

Loss by_address(const char* name) {
  return {name, [=](Address address) {
            lose_by(name, address);
            run("cuCtxSynchronize");
          }};
}
Loss by_owner(const char* name) {
  return {name, [=](Address) { lose_by(name, owner); }};
}

std::vector<Loss> with_the_context(std::vector<Loss> losses) {
  for (const char* name : {"cuDevicePrimaryCtxReset", "cuDevicePrimaryCtxReset_v2",
                           "cuDevicePrimaryCtxRelease", "cuDevicePrimaryCtxRelease_v2"}) {
    losses.push_back({name,
                      [=](Address) {
                        lose_by(name, static_cast<uint64_t>(ordinal));
                        use_primary_context();
                      },
                      true});
  }
  for (const char* name : {"cuCtxDestroy_v2", "cuCtxDetach"}) {
    losses.push_back({name,
                      [=](Address) {
                        lose_by(name, context);
                        get("cuCtxCreate_v2", 0, ordinal);
                      },
                      true});
  }
  return losses;
}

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
  run("cuCtxSynchronize");
  return address;
}

Address from_a_graph(Address address) {
  if (address == 0) {
    stream = get("cuStreamCreate", 0);
    owner = capture(stream, [&] { address = get("cuMemAllocAsync", kBlock, stream); });
  }
  launch(owner, stream);
  return address;
}

// pinwatch has not seen this memory yet, so a refusal is the driver's own.
Address allocate_first(const Way& way) try {
  return way.allocate(0);
} catch (const std::runtime_error& error) {
  throw CannotRun(error.what());
}

}  // namespace

std::vector<Way> ways() {
  const std::vector frees{by_address("cuMemFree_v2"), by_address("cuMemFreeAsync"),
                          by_address("cuMemFreeAsync_ptsz")};
  std::vector pool_losses = frees;
  pool_losses.push_back({"cuMemPoolTrimTo", [](Address address) {
                           lose_by("cuMemFreeAsync", address);
                           run("cuCtxSynchronize");
                           lose_by("cuMemPoolTrimTo", owner);
                         }});
  pool_losses.push_back({"cuMemPoolDestroy", [](Address address) {
                           lose_by("cuMemPoolDestroy", std::exchange(owner, 0));
                           lose_by("cuMemFreeAsync", address);
                           run("cuCtxSynchronize");
                         }});
  const auto unmap = [](const char* name, size_t first, size_t blocks) {
    return Loss{name, [=](Address address) {
                  lose_by("cuMemUnmap", address + first * kBlock, blocks * kBlock);
                }};
  };
  const Loss free_node{
      "a graph's node", [](Address address) {
        launch(capture(stream, [&] { setting.lose_unseen("cuMemFreeAsync", address, stream); }),
               stream);
        setting.lose_unseen("cuDeviceGraphMemTrim", static_cast<uint64_t>(ordinal),
                            0);  // as a launch of another graph may
      }};
  const Loss graph_trim{"cuDeviceGraphMemTrim", [](Address address) {
                          lose_by("cuMemFreeAsync", address);
                          run("cuCtxSynchronize");
                          lose_by("cuDeviceGraphMemTrim", static_cast<uint64_t>(ordinal));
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
         if (setting.imports.empty()) throw CannotRun("it needs a second process");
         return get("cuIpcOpenMemHandle_v2", setting.imports.at(previous != 0 ? 1 : 0), 1);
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

Outcome play(const Way& way, const Loss& loss, Reader& reader, pinwatch_cache* cache) {
  if (loss.name.starts_with("cuCtx")) context = get("cuCtxCreate_v2", 0, ordinal);
  const Address address = allocate_first(way);
  const auto for_each_block = [&](auto visit) {
    for (size_t offset = 0; offset < way.bytes; offset += kBlock) visit(address + offset);
  };
  pinwatch_lease lease{};
  const auto release = [](pinwatch_lease* held) { pinwatch_release(held); };
  const std::unique_ptr<pinwatch_lease, decltype(release)> last_lease(&lease, release);
  const auto acquire = [&] {
    release(&lease);
    errno = -pinwatch_acquire(cache, pointer_to(address), way.bytes, 0, &lease);
    must(errno == 0, "pinwatch_acquire");
    return lease.region->lkey;
  };

  for_each_block([](Address block) { write_word(block, 1); });
  const uint32_t plain_key = reader.pin(Range::clamped(address, way.bytes));
  const auto unpin = [&](Reader* pinned) { pinned->unpin(plain_key); };
  const std::unique_ptr<Reader, decltype(unpin)> plain_registration(&reader, unpin);
  const std::optional<uint32_t> first_word = reader.read(plain_key, address);
  if (first_word.value_or(1) != 1) {
    throw CannotRun("a plain registration does not reach this memory");
  }
  const uint32_t first_key = acquire();
  Outcome outcome{
      .was_cached = acquire() == first_key && pinwatch_why_not_cached(&lease) == nullptr,
      .was_read_back = first_word.has_value()};
  release(&lease);

  loss.lose(address);
  outcome.address_came_back = way.allocate(address) == address;
  if (!outcome.address_came_back) return outcome;
  for_each_block([](Address block) { write_word(block, 2); });
  const uint32_t key = acquire();
  for_each_block([&](Address block) {
    outcome.stale_with_pinwatch |= reader.read(key, block).value_or(key == first_key ? 1 : 2) != 2;
    outcome.stale_by_address |= reader.read(plain_key, block).value_or(1) != 2;
  });
  return outcome;
}

}  // namespace pinwatch::selftest::cuda
