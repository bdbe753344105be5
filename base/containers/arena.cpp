#include "base/containers/arena.h"

#include <sys/mman.h>

#include <atomic>

#include "base/leak_checker.h"
#include "base/linux/sys.h"

namespace pinwatch {
namespace {

constexpr size_t kCacheLine = 64;
// With 4 KiB pages. Where pages are larger, nothing here fills a huge one, and asking does no harm.
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kSmallestChunk = size_t{64} << 10;
constexpr size_t kLargestChunk = size_t{4} << 20;

}  // namespace

uintptr_t next_hint(size_t bytes) {
  constexpr size_t kDistance = size_t{64} << 30;
  constexpr size_t kWindow = size_t{16} << 30;
  static constinit std::atomic<size_t> used{0};  // relaxed
  const uintptr_t here = round_down(address_of(&used), kLargestPageSize);
  if (here < 2 * kDistance) return 0;
  const size_t alignment = bytes % kHugePage == 0 ? kHugePage : page_size();
  const size_t offset = used.fetch_add(bytes + alignment - page_size(), std::memory_order_relaxed);
  return round_up(here - kDistance + offset % kWindow, alignment);
}

bool wipe_on_fork(void* pages, size_t bytes) {
  return sys::call(SYS_madvise, pages, bytes, MADV_WIPEONFORK) == 0;
}

void* map_private(size_t bytes, size_t inherited) {
  const long result = sys::call(SYS_mmap, next_hint(round_up(bytes, page_size())), bytes,
                                PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (result < 0) return nullptr;
  void* pages = pointer_to(static_cast<uintptr_t>(result));
  // Large ones are sparse.
  if (bytes > kLargestChunk) sys::call(SYS_madvise, pages, bytes, MADV_NOHUGEPAGE);
  if (wipe_on_fork(pages, bytes - inherited)) return pages;
  unmap_private(pages, bytes);
  return nullptr;
}

void* map_dense(size_t bytes) {
  void* pages = map_private(bytes);
  if (pages != nullptr && bytes >= kHugePage) sys::call(SYS_madvise, pages, bytes, MADV_HUGEPAGE);
  return pages;
}

void unmap_private(void* pages, size_t bytes) { sys::call(SYS_munmap, pages, bytes); }

void* Arena::allocate(size_t bytes) {
  bytes = round_up(bytes, kCacheLine);
  if (unused_.size() < bytes) {
    const size_t grown =
        chunks_ == nullptr ? kSmallestChunk : std::min(2 * chunks_->bytes, kLargestChunk);
    const size_t size = std::max(grown, round_up(bytes + kCacheLine, page_size()));
    const size_t inherited = in_child_ == InChild::kInherited ? size : 0;
    // Huge pages begin once the arena has 4 MiB, so that one is a small part of it.
    void* pages =
        size == kLargestChunk && inherited == 0 ? map_dense(size) : map_private(size, inherited);
    if (pages == nullptr) return nullptr;
    if (inherited != 0) leak_checker::add_root(pages, size);
    __atomic_store_n(&chunks_, new (pages) Chunk{chunks_, size}, __ATOMIC_RELEASE);
    unused_ = Range::clamped(address_of(pages) + kCacheLine, size - kCacheLine);
  }
  void* block = unused_.pointer();
  unused_.start += bytes;
  return block;
}

bool Arena::contains(const void* pointer) const {
  for (const Chunk* chunk = __atomic_load_n(&chunks_, __ATOMIC_ACQUIRE); chunk != nullptr;
       chunk = chunk->next) {
    if (address_of(pointer) - address_of(chunk) < chunk->bytes) return true;
  }
  return false;
}

void Arena::unmap_all() {
  while (chunks_ != nullptr) {
    Chunk* chunk = chunks_;
    chunks_ = chunk->next;
    unmap_private(chunk, chunk->bytes);
  }
  *this = Arena(in_child_);
}

}  // namespace pinwatch
