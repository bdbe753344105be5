#include "notifier/glibc_heaps.h"

#include <gnu/libc-version.h>

#include <bit>

#include "base/proc_stat.h"
#include "base/program_break.h"

namespace pinwatch::notifier {
namespace {

// How each heap of a thread arena begins. The arena itself follows in its first heap.
struct HeapHeader {
  uintptr_t arena;
  uintptr_t previous_heap;
  size_t size;
  size_t accessible_size;
  size_t page_size;  // from glibc 2.35; before that, the arena begins here
};

// The kernel reads it, because nothing is mapped there if the layout is not the one that we know.
bool is_first_heap(Range heap, Range block) {
  HeapHeader header{};
  const iovec to{&header, sizeof(header)};
  const iovec from{heap.pointer(), sizeof(header)};
  if (sys::call(SYS_process_vm_readv, sys::thread_id(), &to, 1, &from, 1, 0) != sizeof(header)) {
    return false;
  }
  const bool is_short = header.arena == heap.start + offsetof(HeapHeader, page_size);
  const bool is_long =
      header.arena == heap.start + round_up(sizeof(header), alignof(max_align_t)) &&
      std::has_single_bit(header.page_size) && header.page_size >= page_size();
  return (is_short || is_long) && header.previous_heap == 0 &&
         header.size <= header.accessible_size && header.accessible_size <= heap.size() &&
         block.start < heap.start + header.size;
}

}  // namespace

void GlibcHeaps::start() {
  const uintptr_t start = ProcStat(AT_FDCWD, "/proc/thread-self").start_of_break();
  break_heap_ = {start, start};
  // With huge pages, the heaps of an arena have another size.
  const char* tunables = std::getenv("GLIBC_TUNABLES");
  const char* huge = tunables != nullptr ? std::strstr(tunables, "hugetlb=") : nullptr;
  knows_arenas_ = huge == nullptr || std::strtoul(std::strchr(huge, '=') + 1, nullptr, 0) < 2;
}

bool GlibcHeaps::trims_only_the_top() { return strverscmp(gnu_get_libc_version(), "2.44") < 0; }

Range GlibcHeaps::learn_heap_of(Range block) {
  const Range heap = Range::clamped(block.start, 1).aligned(kArenaHeap);
  if (!knows_arenas_ || examined_.contains(heap)) return {};
  examined_.add(heap);
  if (!is_first_heap(heap, block)) return {};
  first_heaps_.add(heap);
  return heap;
}

bool GlibcHeaps::have(Range pages) {
  const uintptr_t end = end_of_break_heap();
  if (break_heap_.start != 0 && Range{break_heap_.start, end}.contains(pages)) {
    break_heap_.end = std::max(break_heap_.end, end);
    return true;
  }
  return pages.aligned(kArenaHeap).size() == kArenaHeap && first_heaps_.contains(pages);
}

Range GlibcHeaps::heap_of(Range bytes) const {
  return first_heaps_.contains(bytes) ? bytes.aligned(kArenaHeap) : break_heap_;
}

}  // namespace pinwatch::notifier
