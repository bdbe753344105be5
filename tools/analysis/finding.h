// One thing that the user is told.
#pragma once

#include <array>
#include <set>

#include "tools/analysis/pinned.h"

namespace pinwatch::tool {

enum class Level : uint8_t { kError, kWarning, kNotice };

constexpr std::string_view name_of(Level level) {
  return std::array{"error", "warning", "notice"}.at(static_cast<size_t>(level));
}

// In the order in which they are shown.
enum class Topic : uint8_t {
  kInFlight,
  kWriteAfterFree,
  kStaleKey,
  kRemoteAccess,
  kPinned,
  kRepeated,
  kLeaked,
  kRevoked,
  kUnmapped
};

// As a file of suppressions has them.
inline constexpr auto kTopics = std::to_array<std::string_view>(
    {"in_flight", "write_after_free", "stale_key", "remote_access_error", "pinned", "repeated",
     "leak", "revoked", "unmapped"});

struct Finding {
  Level level;
  std::string title;
  Stack guilty{};                                       // its call site heads the finding
  std::vector<std::pair<std::string, Stack>> stacks{};  // of the first time, each with its label
  std::string advice{};
  std::set<int> ranks{};
};

// The events of one topic and call site.
struct Group {
  Event first;
  uint64_t count = 0;
  uint64_t bytes = 0;
  ProcessSet processes;
  int64_t nanoseconds = 0;                            // of repeated registrations
  uint64_t served_by_the_cache = 0;                   // the same
  std::vector<std::pair<uint32_t, int64_t>> revoked;  // the first few rkeys, with their times

  // For a remote access error, the revocation that caused it.
  std::optional<Event> revocation;
  const Process* revoked_in = nullptr;
  const Process* failed_in = nullptr;
};

// These give all but the ranks.
Finding describe(Topic topic, const Group& group, bool uses_jemalloc);
Finding describe_peak(const Process& highest, size_t processes);

bool is_near_limit(const Process& process);

}  // namespace pinwatch::tool
