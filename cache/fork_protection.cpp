#include "cache/fork_protection.h"

#include "base/arena.h"
#include "base/mappings.h"
#include "base/saved_errno.h"
#include "cache/libibverbs.h"

namespace pinwatch::cache::fork_protection {
namespace {

using libibverbs::kLibrary;

constinit LazyFunction<int(void*, size_t)> protect{kLibrary, "ibv_dontfork_range"};
constinit LazyFunction<int(void*, size_t)> unprotect{kLibrary, "ibv_dofork_range"};
constinit LazyFunction<decltype(ibv_is_fork_initialized)> status{kLibrary,
                                                                 "ibv_is_fork_initialized"};

// Not a guarded static: that is a lock, and would be held around calls of the loader.
template <bool (*Ask)()>
bool remembered() {
  static constinit std::atomic<int> known{-1};
  if (known.load(std::memory_order_relaxed) < 0) {
    const SavedErrno saved;
    known.store(Ask() ? 1 : 0, std::memory_order_relaxed);
  }
  return known.load(std::memory_order_relaxed) == 1;
}

// ibv_is_fork_initialized may say "unneeded" while protection is on. So the library is asked to
// protect one of two pages, which splits their mapping if it does anything. Any doubt counts as on.
bool splits_a_mapping() {
  if (protect.get() == nullptr || unprotect.get() == nullptr) return false;
  void* const pages = map_private(2 * page_size());
  if (pages == nullptr) return true;
  bool split = true;
  if (protect.get()(pages, page_size()) == 0) {
    Mapping first;
    split = MappingReader().find(address_of(pages), first) != 0 ||
            first.range.end == address_of(pages) + page_size();
    unprotect.get()(pages, page_size());
  }
  unmap_private(pages, 2 * page_size());
  return split;
}

bool says_unneeded() { return status.get() != nullptr && status.get()() == IBV_FORK_UNNEEDED; }

}  // namespace

bool is_on() { return remembered<splits_a_mapping>(); }

bool is_unneeded() { return remembered<says_unneeded>(); }

}  // namespace pinwatch::cache::fork_protection
