// Blocks in each kind of heap that glibc has.
#pragma once

#include <cstdlib>

#include "tests/support/memory.h"

namespace pinwatch::test {

// From the second heap of a thread arena, which glibc may unmap whole. The first one is filled with
// blocks that are never freed. A thread that frees this block gets it again from its next malloc.
inline void* small_block_of_a_later_heap() {
  constexpr size_t kHeap = 64 * kMiB;
  void* block = nullptr;
  std::thread([&] {
    const uintptr_t first = round_down(address_of(std::malloc(100)), kHeap);
    for (const size_t bytes : {100 * kKiB, size_t{100}}) {
      while (round_down(address_of(block = std::malloc(bytes)), kHeap) == first) {
      }
    }
  }).join();
  return block;
}

}  // namespace pinwatch::test
