// What PINWATCH_SUMMARY shows at exit. A child starts with none of it. All accesses are relaxed.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "base/export.h"

namespace pinwatch::summary {

enum class Adapter : uint8_t { kVerbs, kWindows, kUcx, kLibfabric, kOpenMpi, kUmmunotify };
enum class Count : uint8_t { kSavedRegistrations, kStaleEntries, kRevokedKeys };

struct Record {
  struct State {
    std::atomic<bool> has_worked;
    std::atomic<const char*> obstacle;  // the latest
  };
  std::array<State, static_cast<size_t>(Adapter::kUmmunotify) + 1> adapters;
  std::array<std::atomic<uint64_t>, static_cast<size_t>(Count::kRevokedKeys) + 1> counts;
};
PINWATCH_EXPORT Record& record();

// The adapter had work to do. `obstacle` says why it could not, or is null. Returns whether it
// could.
inline bool note(Adapter adapter, const char* obstacle) {
  Record::State& state = record().adapters.at(static_cast<size_t>(adapter));
  if (obstacle != nullptr) state.obstacle.store(obstacle, std::memory_order_relaxed);
  if (obstacle == nullptr) state.has_worked.store(true, std::memory_order_relaxed);
  return obstacle == nullptr;
}

// Safe in a hook.
inline void count(Count what) {
  record().counts.at(static_cast<size_t>(what)).fetch_add(1, std::memory_order_relaxed);
}

}  // namespace pinwatch::summary
