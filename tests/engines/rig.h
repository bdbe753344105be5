// A cache over several simulated cards, with small chunks.
#pragma once

#include <poll.h>

#include <deque>
#include <vector>

#include "tests/support/fake_device.h"

namespace pinwatch::test {

inline constexpr size_t kChunkPages = 16;
inline const size_t kChunk = kChunkPages * kPage;
inline constexpr uint64_t kAll = PINWATCH_ALL_DOMAINS;

// Whole chunks, from the start of one.
class Chunks {
 public:
  explicit Chunks(size_t count) : pages_((count + 1) * kChunkPages), count_(count) {}

  [[nodiscard]] char* at(size_t chunk = 0) const {
    return pointer_to<char>(round_up(address_of(pages_.at()), kChunk)) + chunk * kChunk;
  }
  [[nodiscard]] size_t bytes() const { return count_ * kChunk; }
  [[nodiscard]] Range range() const { return Range::clamped(address_of(at()), bytes()); }

 private:
  Pages pages_;
  size_t count_;
};

// The outcome of a request, which it releases.
class Held {
 public:
  Held(pinwatch_cache* cache, const void* address, size_t bytes, uint64_t domains = kAll,
       uint64_t flags = 0, uint32_t access = 0) {
    const pinwatch_acquire_options options = with_flags(flags);
    std::memset(&lease, 0xff, sizeof(lease));
    status = pinwatch_acquire_multi(cache, address, bytes, access, domains, &options, &lease);
  }

  // Waits for the next completion.
  explicit Held(pinwatch_cache* cache) {
    pollfd waiting{pinwatch_completion_fd(cache), POLLIN, 0};
    while (poll(&waiting, 1, 60000) < 0) must(errno == EINTR, "poll");
    pinwatch_completion read{};
    must(pinwatch_read_completions(cache, &read, 1) == 1, "reading a completion");
    cookie = read.cookie, status = read.status, lease = read.lease;
  }

  ~Held() { release(); }
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;

  void release() { pinwatch_release(&lease.lease); }

  [[nodiscard]] std::vector<pinwatch_piece> pieces() const {
    std::vector<pinwatch_piece> all;
    for (const auto* piece = status == 0 ? &lease.first : nullptr; piece != nullptr;
         piece = piece->next) {
      all.push_back(*piece);
    }
    return all;
  }

  // One for each piece. A simulated card never uses a key again, so the same key means a hit.
  [[nodiscard]] std::vector<uint32_t> keys(size_t domain = 0) const {
    std::vector<uint32_t> all;
    for (const pinwatch_piece& piece : pieces()) all.push_back(piece.keys[domain].lkey);
    return all;
  }

  uint64_t cookie = 0;
  int status = 0;
  pinwatch_multi_lease lease{};
};

// Holds up the threads that call pass(), until it is opened.
class Stop {
 public:
  int pass() {
    ++arrived_;
    return eventually([&] { return open_.load(); }) ? 0 : -ETIMEDOUT;
  }
  [[nodiscard]] bool is_reached_by(int threads) const {
    return eventually([&] { return arrived_ >= threads; });
  }
  [[nodiscard]] int arrived() const { return arrived_; }
  void open() { open_ = true; }

 private:
  std::atomic<int> arrived_{0};
  std::atomic<bool> open_{false};
};

class Rig {
 public:
  explicit Rig(size_t count, uint64_t threads = 2,
               const pinwatch_cache_options& options = default_options(),
               size_t chunk_bytes = kChunk) {
    const pinwatch_chunk_options chunks{sizeof(chunks), chunk_bytes, threads};
    errno = -pinwatch_cache_open_empty(&options, &chunks, &cache_);
    must(errno == 0, "pinwatch_cache_open_empty");
    while (cards.size() < count) must(add() >= 0, "pinwatch_add_domain");
  }
  ~Rig() { EXPECT_EQ(cache_ != nullptr ? close() : 0, 0); }
  Rig(const Rig&) = delete;
  Rig& operator=(const Rig&) = delete;

  operator pinwatch_cache*() const { return cache_; }  // NOLINT(google-explicit-constructor)

  int add() {
    const pinwatch_backend backend = cards.emplace_back().backend();
    return pinwatch_add_domain(cache_, &backend);
  }

  int close() {
    const int error = pinwatch_cache_close(cache_);
    if (error == 0) cache_ = nullptr;
    return error;
  }

  [[nodiscard]] int start(const void* address, size_t bytes, uint64_t cookie = 0,
                          uint64_t domains = kAll) const {
    return pinwatch_start_acquire(cache_, address, bytes, 0, domains, nullptr, cookie);
  }

  // The number of keys that each card has.
  std::vector<size_t> live() {
    std::vector<size_t> counts;
    for (FakeDevice& card : cards) counts.push_back(card.live());
    return counts;
  }
  [[nodiscard]] pinwatch_stats stats() const { return stats_of(cache_); }

  std::deque<FakeDevice> cards;

 private:
  pinwatch_cache* cache_ = nullptr;
};

using Counts = std::vector<size_t>;

}  // namespace pinwatch::test
