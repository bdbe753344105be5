#include "base/linux/mapping_probes.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include <cerrno>
#include <charconv>

#include "base/containers/arena.h"

namespace pinwatch::mapping_probes {
namespace {

constinit std::atomic<bool> work{false};

// A page of the main thread's stack, which lies above the mappings that matter.
uintptr_t stack_page() { return round_down(getauxval(AT_RANDOM), page_size()); }

// mremap is asked to grow the pages in place across the stack. That cannot succeed, and the kernel
// refuses it with EFAULT before anything else if the pages are not all in one mapping.
bool is_in_one_mapping(Range pages) {
  if (pages.start == 0 || pages.end > stack_page()) return false;
  const long result = sys::call(SYS_mremap, pages.start, pages.size(), stack_page(), 0);
  return result == -ENOMEM || result == -EAGAIN;
}

// The greatest number of pages up to `most` for which `holds` is true. It is for zero.
template <class Holds>
size_t greatest(size_t most, size_t guess, Holds holds) {
  if (most == 0 || !holds(1)) return 0;
  const size_t base = guess > 1 && guess <= most && holds(guess) ? guess : 1;
  size_t good = base;
  size_t bad = base + 1;
  for (; bad <= most && holds(bad); bad = base + 8 * (bad - base)) good = bad;
  for (bad = std::min(bad, most + 1); good + 1 < bad;) {
    const size_t middle = good + (bad - good) / 2;
    (holds(middle) ? good : bad) = middle;
  }
  return good;
}

// New pages mostly merge with the same large mapping as the last ones, so its ends are tried first.
std::optional<Range> search(Range pages) {
  static constinit std::atomic<uintptr_t> last_start{0};  // relaxed
  static constinit std::atomic<uintptr_t> last_end{0};    // relaxed
  if (!is_in_one_mapping(pages)) return std::nullopt;
  const size_t page = page_size();
  const size_t below = greatest(pages.start / page,
                                (pages.start - last_start.load(std::memory_order_relaxed)) / page,
                                [&](size_t count) {
                                  return is_in_one_mapping({pages.start - count * page, pages.end});
                                });
  const size_t above =
      greatest((stack_page() - pages.end) / page,
               (last_end.load(std::memory_order_relaxed) - pages.end) / page, [&](size_t count) {
                 return is_in_one_mapping({pages.start, pages.end + count * page});
               });
  const Range whole{pages.start - below * page, pages.end + above * page};
  if (below != 0) last_start.store(whole.start, std::memory_order_relaxed);
  if (above != 0) last_end.store(whole.end, std::memory_order_relaxed);
  return whole.end < stack_page() ? std::optional(whole) : std::nullopt;
}

bool is_one_whole_mapping(Range pages) {
  return is_in_one_mapping(pages) && !is_in_one_mapping({pages.start - page_size(), pages.end}) &&
         !is_in_one_mapping({pages.start, pages.end + page_size()});
}

// Returns -ENOENT unless a mapping with exactly these ends has a file.
long look_up_file(Range mapping) {
  constexpr std::string_view kFolder = "/proc/self/map_files/";
  std::array<char, 64> path{};
  char* end = std::ranges::copy(kFolder, path.data()).out;
  end = std::to_chars(end, end + 16, mapping.start, 16).ptr;
  *end++ = '-';
  std::to_chars(end, end + 16, mapping.end, 16);
  struct stat status {};
  return sys::call(SYS_newfstatat, AT_FDCWD, path.data(), &status, AT_SYMLINK_NOFOLLOW);
}

// A yes also shows that /proc/self has this process's memory, which ends with the main thread.
bool is_private_page(uintptr_t page) {
  constexpr uint64_t kPresent = uint64_t{1} << 63;
  constexpr uint64_t kShared = uint64_t{1} << 61;
  uint64_t entry = 0;
  sys::call(SYS_pread64, Descriptor::open("/proc/self/pagemap", O_RDONLY).get(), &entry,
            sizeof(entry), page / page_size() * sizeof(entry));
  return (entry & (kPresent | kShared)) == kPresent;
}

// The ends are checked again, because the lookup also fails if another thread has moved one.
std::optional<Mapping> search_anonymous(Range pages) {
  const std::optional<Range> whole = search(pages);
  if (!whole || look_up_file(*whole) != -ENOENT || !is_one_whole_mapping(*whole) ||
      !sys::fault_in_for_writing(pages.start) || !is_private_page(pages.start)) {
    return std::nullopt;
  }
  return Mapping{.range = *whole, .readable = true, .writable = true};
}

// The kernel logs a warning for a request beyond RLIMIT_DATA. Before Linux 5.16 it also counts the
// request as committed for a moment, which under strict overcommit could fail another process.
bool refusals_are_harmless() {
  char overcommit = '2';
  sys::call(SYS_read, Descriptor::open("/proc/sys/vm/overcommit_memory", O_RDONLY).get(),
            &overcommit, 1);
  return sys::limit_of(RLIMIT_DATA) == SIZE_MAX &&
         (overcommit != '2' || sys::kernel_is_at_least(5, 16));
}

}  // namespace

// The pages are one that is read-only, three that are anonymous, and a shared one, which has a
// file.
void self_test() {
  const size_t page = page_size();
  void* const memory = refusals_are_harmless() ? map_private(5 * page, 5 * page) : nullptr;
  if (memory == nullptr) return work.store(false);
  const auto pages = [&](size_t first, size_t count) {
    return Range::clamped(address_of(memory) + first * page, count * page);
  };
  sys::call(SYS_mprotect, memory, page, PROT_READ);
  sys::call(SYS_mmap, pages(4, 1).start, page, PROT_READ | PROT_WRITE,
            MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  work.store(search_anonymous(pages(2, 1)).value_or(Mapping{}).range == pages(1, 3) &&
             !search_anonymous(pages(0, 1)) && look_up_file(pages(4, 1)) == 0);
  unmap_private(memory, 5 * page);
}

std::optional<Range> mapping_around(Range pages) {
  return work.load() ? search(pages) : std::nullopt;
}

std::optional<Mapping> anonymous_mapping_around(Range pages) {
  return work.load() ? search_anonymous(pages) : std::nullopt;
}

}  // namespace pinwatch::mapping_probes
