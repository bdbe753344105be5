// The staleness matrix for GPU memory: each way to allocate, against each way to lose that memory.
// A cell gets other memory at the same address, and looks at what a card sends through pinwatch's
// key, and through that of a cache that goes by the address alone.
#pragma once

#include <pinwatch/pinwatch.h>

#include <functional>
#include <vector>

#include "tools/selftest/gpu/reader.h"

namespace pinwatch::selftest::cuda {

struct Loss {
  std::string name;
  std::function<void(Address)> lose;
  bool ends_the_context = false;
};

struct Way {
  std::string name;
  size_t bytes;
  std::function<Address(Address previous)> allocate;  // 0 the first time
  std::vector<Loss> losses;
};

// How the cells of this process reach the driver.
struct Setting {
  using Call = void(const std::string& name, uint64_t first, uint64_t second);
  static void by_dlsym(const std::string& name, uint64_t first, uint64_t second) {
    run(name.c_str(), first, second);
  }

  Call* lose = by_dlsym;
  Call* lose_unseen = by_dlsym;    // for what the driver would do by itself
  std::vector<IpcHandle> imports;  // two buffers of another process
};
inline Setting setting;

std::vector<Way> ways();

struct Outcome {
  bool was_cached = false;
  bool address_came_back = false;
  // Otherwise the reader cannot see this memory, and a key from before the loss counts as stale.
  bool was_read_back = false;
  bool stale_with_pinwatch = false;
  bool stale_by_address = false;
};

// The cache registers with the reader. The primary context must be current.
Outcome play(const Way& way, const Loss& loss, Reader& reader, pinwatch_cache* cache);

}  // namespace pinwatch::selftest::cuda
