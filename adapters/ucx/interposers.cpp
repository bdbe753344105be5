// Sends UCX the unmap events that its own hooks miss, for the memory in its registration caches.
#include <array>
#include <bit>
#include <cstring>

#include "adapters/ucx/library.h"

namespace pinwatch::preload {
namespace {

constexpr int kUnsupported = -22;  // UCS_ERR_UNSUPPORTED

// What we know of one of its caches. An entry is replaced when its address is used again.
struct KnownCache {
  std::atomic<void*> cache{nullptr};  // ucs_rcache_create() pairs with ucs_rcache_get()
  std::atomic<UcxLibrary*> library{nullptr};
  std::atomic<size_t> alignment{0};
  std::atomic<bool> is_followed{false};
};
constinit std::array<KnownCache, 4096> known_caches;

// The cache's entry, which has no library if it is new. Null if the table is full.
KnownCache* entry_of(void* cache) {
  const size_t first = address_of(cache) / alignof(std::max_align_t);
  for (size_t step = 0; step < known_caches.size(); ++step) {
    KnownCache& entry = known_caches[(first + step) % known_caches.size()];
    void* known = entry.cache.load();
    if (known == nullptr && entry.cache.compare_exchange_strong(known, cache)) return &entry;
    if (known == cache) return &entry;
  }
  return nullptr;
}

struct Parameters {
  int events = 0;
  size_t alignment = 0;
};

// ucs_rcache_params_t starts with a size. In older versions two alignments come next, and then the
// events. In newer ones the events come at once, and then a pointer, which is no power of two.
Parameters read_parameters(const void* theirs) {
  std::array<size_t, 4> words{};
  std::memcpy(words.data(), theirs, sizeof(words));
  const bool is_older = std::has_single_bit(words[2]);
  return {.events = static_cast<int>(words[is_older ? 3 : 1]),
          .alignment = is_older ? words[1] : 0};
}

// The argument after the length is a protection in older versions, and an alignment in newer ones.
Range will_register(Range bytes, size_t of_cache, uintptr_t fourth) {
  const size_t alignment = of_cache != 0 ? of_cache : static_cast<uint32_t>(fourth);
  return alignment > page_size() && std::has_single_bit(alignment) ? bytes.aligned(alignment)
                                                                   : bytes;
}

}  // namespace

extern "C" {

// A cache that wants no unmap events, such as that of XPMEM, holds another process's addresses.
PINWATCH_EXPORT int ucs_rcache_create(const void* parameters, const char* name, void* statistics,
                                      void** cache) {
  UcxLibrary* library = UcxLibrary::used_by(__builtin_return_address(0));
  if (library == nullptr) return kUnsupported;
  const Parameters wanted = read_parameters(parameters);
  const bool is_followed = (wanted.events & UcxLibrary::kUnmappedEvent) != 0 && library->attach();
  const int status = library->create_cache(parameters, name, statistics, cache);
  if (KnownCache* entry = status == 0 ? entry_of(*cache) : nullptr) {
    entry->library.store(library);
    entry->alignment.store(wanted.alignment);
    entry->is_followed.store(is_followed);
  }
  return status;
}

// With an older version the seventh argument is whatever lies on the stack, and is not used.
[[gnu::no_sanitize_address]] PINWATCH_EXPORT int ucs_rcache_get(void* cache, void* address,
                                                                size_t length, uintptr_t fourth,
                                                                uintptr_t fifth, uintptr_t sixth,
                                                                uintptr_t seventh) {
  const KnownCache* known = entry_of(cache);
  UcxLibrary* library = known != nullptr ? known->library.load() : nullptr;
  const bool is_known = library != nullptr;
  if (!is_known) library = UcxLibrary::used_by(__builtin_return_address(0));
  if (library == nullptr) return kUnsupported;
  const auto call = [&] {
    return library->get_region(cache, address, length, fourth, fifth, sixth, seventh);
  };
  const std::optional<Range> bytes = Range::checked(address, length);
  if (!bytes || !(is_known ? known->is_followed.load() : library->attach())) return call();
  const auto lookup = library->prepare_lookup(
      will_register(*bytes, is_known ? known->alignment.load() : 0, fourth));
  const int status = call();
  library->finish_lookup(lookup);
  return status;
}

}  // extern "C"

}  // namespace pinwatch::preload
