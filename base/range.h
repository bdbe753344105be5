#pragma once

#include <sys/auxv.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>

namespace pinwatch {

// Tables index addresses in units of the smallest page that Linux has.
inline constexpr unsigned kUnitShift = 12;

// The kernel maps nothing above this unless a program asks for it.
inline constexpr uintptr_t kAddressLimit = uintptr_t{1} << 48;

#if defined(__x86_64__)
inline constexpr size_t kLargestPageSize = 4096;
constexpr size_t page_size() { return kLargestPageSize; }
constexpr uintptr_t untagged(uintptr_t address) { return address; }
#else
inline constexpr size_t kLargestPageSize = 65536;
inline size_t page_size() { return static_cast<size_t>(getpagesize()); }
// The processor ignores the top byte of an address, and so do munmap and the like.
constexpr uintptr_t untagged(uintptr_t address) { return address << 8 >> 8; }
#endif

inline uintptr_t address_of(const volatile void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer);
}

template <class T = void>
T* pointer_to(uintptr_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

constexpr uintptr_t round_down(uintptr_t value, size_t unit) { return value & ~(unit - 1); }

// Stops at the last multiple of `unit` where it would wrap.
constexpr uintptr_t round_up(uintptr_t value, size_t unit) {
  return round_down(value > UINTPTR_MAX - (unit - 1) ? UINTPTR_MAX : value + (unit - 1), unit);
}

// The half-open range [start, end) of addresses or file offsets.
struct Range {
  uintptr_t start = 0;
  uintptr_t end = 0;

  static constexpr Range everything() { return {0, UINTPTR_MAX}; }

  // Ends at the top of the address space where it would wrap.
  static constexpr Range clamped(uintptr_t start, size_t length) {
    return {start, length > UINTPTR_MAX - start ? UINTPTR_MAX : start + length};
  }

  // A caller's range. Nothing if it is empty, or wraps before or after rounding to pages.
  static std::optional<Range> checked(const void* address, size_t length) {
    const Range range = clamped(address_of(address), length);
    if (range.empty() || range.end > round_down(UINTPTR_MAX, page_size())) return std::nullopt;
    return range;
  }

  [[nodiscard]] constexpr bool empty() const { return start >= end; }
  [[nodiscard]] constexpr size_t size() const { return empty() ? 0 : end - start; }
  [[nodiscard]] void* pointer() const { return pointer_to(start); }

  [[nodiscard]] constexpr Range intersection(Range other) const {
    return {std::max(start, other.start), std::min(end, other.end)};
  }
  [[nodiscard]] constexpr bool overlaps(Range other) const { return !intersection(other).empty(); }
  [[nodiscard]] constexpr bool contains(Range other) const {
    return start <= other.start && other.end <= end;
  }
  [[nodiscard]] constexpr Range hull(Range other) const {
    if (empty()) return other;
    if (other.empty()) return *this;
    return {std::min(start, other.start), std::max(end, other.end)};
  }

  // The parts that lie before and after `other`, which must not be empty.
  [[nodiscard]] constexpr Range before(Range other) const {
    return {start, std::min(end, other.start)};
  }
  [[nodiscard]] constexpr Range after(Range other) const {
    return {std::max(start, other.end), end};
  }

  // The same bytes in a space where `from` is called `to`. They must not lie below `from`.
  [[nodiscard]] constexpr Range rebased(uintptr_t from, uintptr_t to) const {
    return clamped(to + (start - from), size());
  }

  [[nodiscard]] constexpr Range aligned(size_t unit) const {
    return empty() ? Range{} : Range{round_down(start, unit), round_up(end, unit)};
  }
  [[nodiscard]] Range pages() const { return aligned(page_size()); }

  // With one more byte at each end, so that it overlaps whatever lies right beside it.
  [[nodiscard]] constexpr Range with_edges() const {
    return {start - (start != 0 ? 1 : 0), end + (end != UINTPTR_MAX ? 1 : 0)};
  }

  // The numbers of the table units that the range touches.
  [[nodiscard]] constexpr Range units() const {
    return empty() ? Range{} : Range{start >> kUnitShift, ((end - 1) >> kUnitShift) + 1};
  }

  constexpr bool operator==(const Range&) const = default;
};

}  // namespace pinwatch
