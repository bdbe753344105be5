#pragma once

#include <pinwatch/pinwatch.h>

#include <cstddef>
#include <cstdint>

namespace pinwatch::cache::rights {

inline constexpr uint32_t kRemote =
    PINWATCH_REMOTE_WRITE | PINWATCH_REMOTE_READ | PINWATCH_REMOTE_ATOMIC;
inline constexpr uint32_t kKnown = PINWATCH_LOCAL_WRITE | kRemote | PINWATCH_RELAXED_ORDERING;

constexpr uint32_t with_implied(uint32_t access) {
  const bool writes = (access & (PINWATCH_REMOTE_WRITE | PINWATCH_REMOTE_ATOMIC)) != 0;
  return writes ? access | PINWATCH_LOCAL_WRITE : access;
}

// Local write is the one right that a region may have without being asked for it.
constexpr bool serve(uint32_t held, uint32_t asked) {
  return held == asked || held == (asked | PINWATCH_LOCAL_WRITE);
}

// So regions fall into classes by their other rights, and those of two classes never meet.
inline constexpr size_t kClasses = 16;

// One multiplication gathers bits 1, 2, 3 and 20. Unknown rights give some class too.
constexpr size_t class_of(uint32_t access) { return (access * ((1U << 27) | (1U << 11))) >> 28; }

static_assert(class_of(PINWATCH_LOCAL_WRITE) == 0 && class_of(kRemote) == 7 &&
              class_of(PINWATCH_RELAXED_ORDERING) == 8 && class_of(kKnown) == 15);

}  // namespace pinwatch::cache::rights
