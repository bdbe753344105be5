// A middleware's own registration cache, kept right by the notifier alone.
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <map>
#include <pinwatch/pinwatch.hpp>

#include "examples/loopback/io_uring.h"

namespace {

class OwnCache {
 public:
  explicit OwnCache(loopback::Device& device) : device_(device) {}

  uint32_t key_for(std::span<char> buffer) {
    Entry& entry = entries_[{buffer.data(), buffer.size()}];
    if (entry.watch.valid()) return entry.key;
    // Watch first: a change between the two steps is then seen.
    entry.watch = {};
    try {
      entry.watch = notifier_.watch(buffer, ++cookies_);
    } catch (const std::system_error& error) {
      // With no watch the entry is never valid, so such memory is registered each time.
      if (error.code() != std::errc::operation_not_supported) throw;
    }
    ++registrations;
    return entry.key = device_.pin(buffer.data(), buffer.size());
  }

  int registrations = 0;

 private:
  struct Entry {
    pinwatch::Watch watch;
    uint32_t key = 0;
  };

  loopback::Device& device_;
  pinwatch::Notifier notifier_;
  uint64_t cookies_ = 0;
  std::map<std::pair<char*, size_t>, Entry> entries_;
};

}  // namespace

int main() try {
  constexpr size_t kBytes = 64 << 10;
  loopback::IoUring device;
  OwnCache cache(device);
  int wrong = 0;
  char letter = 'a';
  void* address = nullptr;
  for (int round = 0; round < 3; ++round) {
    address = mmap(address, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (address == MAP_FAILED) return 2;
    const std::span buffer(static_cast<char*>(address), kBytes);
    for (int send = 0; send < 4; ++send) {
      std::ranges::fill(buffer, ++letter);
      wrong += device.send(address, kBytes, cache.key_for(buffer)) != std::string(kBytes, letter)
                   ? 1
                   : 0;
    }
    munmap(address, kBytes);
  }
  std::printf("12 messages, %d registrations, %d wrong\n", cache.registrations, wrong);
  return wrong == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "own-cache: %s\n", error.what());
  return 2;
}
