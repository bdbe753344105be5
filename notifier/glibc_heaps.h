// The heaps of glibc's allocator that last as long as the process: that of the break, and the first
// of each thread arena. Two facts about them spare a hit its probe after free.
//
// 1. glibc gives their pages back under the arena's lock, and the call waits until the kernel
//    source has begun to deliver its event. Nobody can be given the address before that.
// 2. Except in malloc_trim, it gives back only pages above the heap's highest allocated block.
//
// An arena's later heaps are unmapped whole, and any thread can get their address at once.
#pragma once

#include "base/range_set.h"

namespace pinwatch::notifier {

// All bytes zero is its initial state. The registry's lock guards it.
class GlibcHeaps {
 public:
  // glibc gives each heap of a thread arena this much address space, aligned to its size.
  static constexpr size_t kArenaHeap = size_t{64} << 20;

  // Finds the break's heap, and whether thread arenas have the layout that we know.
  void start();
  // Whether the second fact is known to hold for the glibc that is running.
  static bool trims_only_the_top();

  // `block` is in a thread arena. Returns its heap if that is a lasting one and was not known.
  Range learn_heap_of(Range block);

  // Whether the pages lie in one lasting heap.
  bool have(Range pages);
  // The address space of that heap, for bytes that have passed that test at some time.
  [[nodiscard]] Range heap_of(Range bytes) const;

 private:
  bool knows_arenas_ = false;
  Range break_heap_;  // as far as it has been seen to reach
  RangeSet first_heaps_;
  RangeSet examined_;
};

}  // namespace pinwatch::notifier
