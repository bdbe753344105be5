#pragma once

#include <pinwatch/pinwatch.h>

#include <atomic>
#include <cerrno>

#include "base/range.h"
#include "cache/domains/domain_set.h"

namespace pinwatch::cache {

// What an acquire asks for, after its arguments have been checked.
struct Request {
  Range bytes;
  uint32_t asked = 0;   // the rights as the caller gave them
  uint32_t access = 0;  // those, and the rights that they imply
  uint64_t flags = 0;
  void* argument = nullptr;
  pinwatch_memory memory = PINWATCH_MEMORY_HOST;  // these four are as the caller has given them
  int device = 0;
  int dmabuf = -1;
  uint64_t dmabuf_offset = 0;
  DomainSet domains = kFirstDomain;
  DomainSet refused = 0;            // becomes the domain whose backend fails
  uint64_t additions = UINT64_MAX;  // Domains::additions() when the request was made
  // Set for the request of a Job, whose keys any thread may make.
  const std::atomic<uint8_t>* cancelled = nullptr;
  bool takes_any_domains = false;  // the caller does without domains that are removed meanwhile
  bool is_chunk = false;
  bool in_background = false;     // so the program may free the bytes before they have keys
  bool is_exact = false;          // no region will do that has other pages
  bool is_in_statistics = false;  // as a miss

  [[nodiscard]] bool bypasses_cache() const { return (flags & PINWATCH_BYPASS_CACHE) != 0; }
  [[nodiscard]] bool is_owned() const { return (flags & PINWATCH_WHILE_LEASED) != 0; }
  [[nodiscard]] bool describes_memory() const {
    return memory != PINWATCH_MEMORY_HOST || dmabuf >= 0;
  }
  [[nodiscard]] bool is_of_a_job() const { return cancelled != nullptr; }
  [[nodiscard]] bool is_cancelled() const { return is_of_a_job() && cancelled->load() != 0; }
  // Zero if the request may register.
  [[nodiscard]] int error_of_a_miss() const {
    if ((flags & PINWATCH_LOOKUP_ONLY) != 0) return -ENOENT;
    return (flags & PINWATCH_NO_WAIT) != 0 ? -EAGAIN : 0;
  }
  [[nodiscard]] bool is_content_with(DomainSet part) const {
    return part != 0 && (part == domains || takes_any_domains);
  }
  bool narrow_to(DomainSet part) {
    const bool is_content = is_content_with(part);
    domains = part;
    return is_content;
  }
};

}  // namespace pinwatch::cache
