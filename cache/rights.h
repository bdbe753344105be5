#pragma once

#include <pinwatch/pinwatch.h>

#include <cstdint>

namespace pinwatch::cache::rights {

inline constexpr uint32_t kRemote =
    PINWATCH_REMOTE_WRITE | PINWATCH_REMOTE_READ | PINWATCH_REMOTE_ATOMIC;
inline constexpr uint32_t kKnown =
    PINWATCH_LOCAL_WRITE | kRemote | PINWATCH_WINDOW_BIND | PINWATCH_RELAXED_ORDERING;

constexpr uint32_t with_implied(uint32_t access) {
  const bool writes = (access & (PINWATCH_REMOTE_WRITE | PINWATCH_REMOTE_ATOMIC)) != 0;
  return writes ? access | PINWATCH_LOCAL_WRITE : access;
}

// Local write is the one right that a region may have without being asked for it.
constexpr bool serve(uint32_t held, uint32_t asked) {
  return held == asked || held == (asked | PINWATCH_LOCAL_WRITE);
}

// So two regions can merge only if they agree in all the others.
constexpr bool can_merge(uint32_t one, uint32_t other) {
  return (one | PINWATCH_LOCAL_WRITE) == (other | PINWATCH_LOCAL_WRITE);
}

}  // namespace pinwatch::cache::rights
