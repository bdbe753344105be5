// One thing that the user is told.
#pragma once

#include <array>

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
  kUntraced,
  kFailedRegistration,
  kPinned,
  kRepeated,
  kLeaked,
  kRevoked,
  kUnmapped,
  kUnfollowed
};

constexpr Topic topic_of(trace::Gap gap) {
  const bool is_a_program = gap >= trace::Gap::kEnvironment && gap <= trace::Gap::kEveryProcess;
  return is_a_program ? Topic::kUntraced : Topic::kUnfollowed;
}

// As a file of suppressions has them.
inline constexpr auto kTopics = std::to_array<std::string_view>(
    {"in_flight", "write_after_free", "stale_key", "remote_access_error", "untraced",
     "failed_registration", "pinned", "repeated", "leak", "revoked", "unmapped", "unfollowed"});

struct Finding {
  Level level;
  std::string title;
  Stack guilty{};                                       // its call site heads the finding
  std::vector<std::pair<std::string, Stack>> stacks{};  // of the first time, each with its label
  std::string advice{};
  std::string ranks{};
};

// Where memory has lost its pages.
struct Loss {
  Stack stack;
  Allocator allocator = Allocator::kNone;  // that gave them back to the kernel

  static Loss of(const Event& invalidation);
};

// Live registrations, and where they were made.
struct Holder {
  uint64_t bytes = 0;
  uint64_t count = 0;
  Stack stack{};
};

// The events of one topic and call site.
struct Group {
  Event first;
  uint64_t count = 0;
  uint64_t bytes = 0;
  ProcessSet processes;
  std::pair<size_t, uint64_t> last_change;  // so that one unmap of many buffers counts once
  std::vector<std::pair<uint32_t, int64_t>> revoked;  // the first few rkeys, with their times
  std::vector<uint64_t> numbers;  // of the first few queues that were not followed

  // For repeated registrations.
  int64_t nanoseconds = 0;
  uint64_t after_a_loss = 0;
  Loss loss;              // the first of those
  uint32_t switches = 0;  // see Process

  // For failed registrations: what the first one's process held then, in all and at the largest
  // call sites.
  Holder pinned;
  std::vector<Holder> holders;
  uint64_t recovered = 0;  // the same bytes were registered later

  // For a remote access error, the revocation that caused it.
  std::optional<Event> revocation;
  const Process* revoked_in = nullptr;
  const Process* failed_in = nullptr;
};

// Such as "3 times in 2 processes".
std::string times(const Group& group);

// These give all but the ranks. With `must_be_traced`, a program that is not traced is an error.
Finding describe(Topic topic, const Group& group, bool must_be_traced);
Finding describe_failed_registration(const Group& group);
Finding describe_gap(const Group& group, bool must_be_traced);
Finding describe_peak(const Process& highest, size_t processes);

bool is_near_limit(const Process& process);

}  // namespace pinwatch::tool
