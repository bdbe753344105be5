// A set of a cache's domains, as a mask of 1 << number.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

namespace pinwatch::cache {

using DomainSet = uint64_t;

inline constexpr size_t kMostDomains = 64;
inline constexpr DomainSet kFirstDomain = 1;

constexpr DomainSet only(size_t domain) { return DomainSet{1} << domain; }
constexpr bool has_all(DomainSet set, DomainSet wanted) { return (wanted & ~set) == 0; }
// std::popcount is a call where the compiler cannot count on the instruction.
constexpr size_t count_of(DomainSet set) {
  return (set & (set - 1)) == 0 ? static_cast<size_t>(set != 0)
                                : static_cast<size_t>(std::popcount(set));
}
constexpr size_t lowest_of(DomainSet set) { return static_cast<size_t>(std::countr_zero(set)); }

template <class Visit>
void for_each_domain(DomainSet set, Visit visit) {
  for (; set != 0; set &= set - 1) visit(lowest_of(set));
}

}  // namespace pinwatch::cache
