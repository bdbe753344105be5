// A stack with the names of its frames, and which of them is the user's.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

namespace pinwatch::tool {

// Members that are not known are empty, or zero. Code that was compiled at run time has no module.
struct Frame {
  std::string module;
  uint64_t offset = 0;
  std::string function;
  std::string file;
  int line = 0;
};

// Cuts a name that no real one is as long as.
std::string bounded_name(std::string_view name);

enum class Allocator : uint8_t { kNone, kGlibc, kJemalloc, kMimalloc, kTcmalloc };

// It never changes, and its copies share their frames.
class Stack {
 public:
  Stack() = default;
  // Innermost first. It leaves out those in which libc starts a program or a thread.
  explicit Stack(std::vector<Frame> frames);

  [[nodiscard]] bool empty() const { return shared_ == nullptr; }
  [[nodiscard]] std::span<const Frame> frames() const;

  // The first frame of the user's own code, or else the nearest to that. Null if it is empty.
  [[nodiscard]] const Frame* call_site() const;
  // The same for all stacks that have one call site, also in other processes.
  [[nodiscard]] uint64_t site_number() const { return empty() ? 0 : shared_->site_number; }
  // Without the frames of an interpreter, if those of the interpreted program are there.
  [[nodiscard]] std::vector<Frame> from_call_site() const;

  // The function of the CUDA runtime through which memory was freed, or empty.
  [[nodiscard]] std::string_view runtime_call() const {
    return empty() ? std::string_view() : shared_->runtime_call;
  }

  // Whether a middleware made the call itself, for whatever user.
  [[nodiscard]] bool is_middlewares() const { return !empty() && shared_->is_middlewares; }

  // The innermost middleware before the call site, such as "UCX", or empty.
  [[nodiscard]] std::string_view middleware() const;
  [[nodiscard]] bool is_through_mpi() const;
  [[nodiscard]] bool is_through_ucp() const;
  // The one that has frames before the call site.
  [[nodiscard]] Allocator allocator() const;

  // For Suppressions, which keeps its answer here. The stack must not be empty.
  [[nodiscard]] std::optional<uint32_t>& suppressed_topics() const {
    return shared_->suppressed_topics;
  }

 private:
  struct Shared {
    std::vector<Frame> frames;
    size_t site = 0;
    uint64_t site_number = 0;
    std::string_view runtime_call;
    bool is_middlewares = false;
    std::optional<uint32_t> suppressed_topics;
  };
  std::shared_ptr<Shared> shared_;
};

// Remembers stacks by a number, until they take too much memory.
class StackCache {
 public:
  template <class Make>
  const Stack& get(uint64_t number, Make make) {
    if (const auto known = stacks_.find(number); known != stacks_.end()) return known->second;
    return add(number, make());
  }

 private:
  const Stack& add(uint64_t number, Stack stack);

  std::unordered_map<uint64_t, Stack> stacks_;
  size_t bytes_ = 0;
};

// Mixes a further value into a hash.
constexpr uint64_t mixed(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15;
  return hash ^ hash >> 29;
}
inline uint64_t mixed(uint64_t hash, std::string_view text) {
  uint64_t word = 0;
  if (text.size() < sizeof(word)) {
    for (const char byte : text) word = word << 8 | static_cast<unsigned char>(byte);
    return mixed(hash, word << 8 | text.size());
  }
  // Most of a trace passes through here, and std::hash takes twice as long.
  for (size_t start = 0; start < text.size(); start += sizeof(word)) {
    std::memcpy(&word, text.data() + std::min(start, text.size() - sizeof(word)), sizeof(word));
    hash = mixed(hash, word);
  }
  return mixed(hash, text.size());
}

}  // namespace pinwatch::tool
