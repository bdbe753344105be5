// The state of the fake driver, which has two GPUs. Each physical block is a memfd, and device
// addresses are inaccessible to the CPU, as they are with the real one.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "base/linux/descriptor.h"
#include "tests/gpu/driver.h"
#include "tests/gpu/fake/controls.h"
#include "tests/support/memory.h"

namespace pinwatch::test::fake_cuda {

using cuda::Address;
using cuda::Handle;

inline constexpr size_t kGranule = 2 * kMiB;
inline constexpr size_t kTotalBytes = 1024 * kMiB;

struct Block {
  explicit Block(size_t size, Descriptor imported = Descriptor());
  explicit Block(Range on_host);
  ~Block();

  size_t bytes;
  uint64_t id;
  bool is_counted = false;
  bool rdma_capable = true;
  int device = 0;
  Descriptor file;
  char* view;
};
using SharedBlock = std::shared_ptr<Block>;

struct Buffer {
  enum Kind : uint8_t { kPlain, kPool, kGraph, kMapped, kImported, kGlobal, kManaged, kHost };
  Range range;
  Kind kind;
  SharedBlock block;
  Address block_start;
  uint64_t id;
  Handle context;  // with which it goes, if any
  Handle owner;    // its pool or module
  bool sync_memops = false;
};

struct Context {
  int device = 0;
  bool active = true;
  int references = 0;
  unsigned flags = 0;
};

struct Pin {
  struct Part {
    SharedBlock block;
    Range offsets;
  };
  std::vector<Part> parts;
  size_t bytes = 0;
};

using Work = std::vector<std::function<void()>>;

struct Gpu {
  std::mutex mutex;
  int initialised_in = 0;
  size_t used_bytes = 0;
  size_t pinned_bytes = 0;
  uint64_t last_number = 100;  // of ids and handles; the primary contexts are 1 and 2
  Range addresses;
  std::map<Address, size_t> reserved;
  std::map<Address, Buffer> buffers;
  std::map<Address, uint64_t> former_ids;
  std::map<Handle, Context> contexts{{1, {0, false}}, {2, {1, false}}};
  std::map<Handle, SharedBlock> handles;
  std::map<Handle, Work> graphs;
  std::map<uint64_t, Pin> dmabufs;  // by inode
  std::vector<SharedBlock> in_pools, in_graphs;
  Work queued;
  std::optional<Work> capture;

  Address reserve(size_t bytes);
  Buffer* find(Address address);
  // Null if the GPU is full.
  SharedBlock new_block(size_t bytes, int device);
  Buffer& add(Range range, Buffer::Kind kind, SharedBlock block, Handle context, Handle owner = 0);
  void remove(Address start);
  void remove_if(const std::function<bool(const Buffer&)>& goes);
  std::optional<Pin> hold(Range range);
  size_t free_bytes();
};

Gpu& gpu();
extern "C" [[gnu::visibility("default")]] Controls fake_cuda_controls;
inline thread_local uint64_t calls = 0;
inline thread_local uint64_t questions = 0;

}  // namespace pinwatch::test::fake_cuda
