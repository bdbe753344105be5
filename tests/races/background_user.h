// The part of the soak that registers in the background, with two rings as its domains.
#pragma once

#include <random>
#include <span>

#include "tests/engines/rig.h"
#include "tests/support/pinned_cache.h"

namespace pinwatch::test {

class BackgroundUsers {
 public:
  using Fail = void (*)(const char* what);

  BackgroundUsers(pinwatch_cache_options options, bool raw_is_safe, Fail fail)
      : rig_(0, 3, options, 8 * kPage), raw_is_safe_(raw_is_safe), fail_(fail) {
    for (loopback::IoUring& ring : rings_) {
      must(pinwatch_add_domain_io_uring(rig_, ring.descriptor()) >= 0, "adding a ring");
    }
  }

  // Any number of threads may call it at once.
  void round(std::mt19937_64& random) {
    const size_t bytes = 64 + random() % (size_t{1024} << random() % 9);
    const bool is_mapped = random() % 2 == 0;
    char* const buffer = is_mapped ? map(nullptr, bytes) : static_cast<char*>(std::malloc(bytes));
    const auto give_up = [&] {
      if (!is_mapped) return std::free(buffer);
      if (raw_is_safe_ && random() % 2 == 0) return raw_munmap(buffer, bytes);
      munmap(buffer, bytes);
    };
    if (random() % 3 == 0) {
      const uint64_t cookie = start({buffer, bytes}, kAll);
      spin_for(static_cast<sys::Nanos>(random() % 100000));
      give_up();
      // It completes if the allocator has kept the pages, and has not said that they were freed.
      pinwatch_completion late = wait(cookie);
      cancelled_ += late.status == -ECANCELED ? 1 : 0;
      return pinwatch_release(&late.lease.lease);
    }
    for (uint64_t pass = random() % 2; pass < 2; ++pass) {
      use({buffer, bytes}, random);
      if (is_mapped) madvise(buffer, kPage, MADV_DONTNEED);
    }
    give_up();
  }

  void conclude() {
    if (pinwatch_flush(rig_) != 0) fail_("pinwatch_flush");
    const pinwatch_stats stats = rig_.stats();
    std::printf(
        "in the background: %lu requests, %lu cancelled, %lu repeated, %lu pieces checked, %lu "
        "keys\n",
        cookies_.load(), cancelled_.load(), repeated_.load(), checked_.load(), stats.registrations);
    if (stats.regions != 0 || stats.registrations != stats.deregistrations) fail_("a key leaked");
    if (cancelled_ == 0 || checked_ == 0) fail_("nothing was tested in the background");
  }

 private:
  // Two requests for the buffer, and one for a part of it that waits.
  void use(std::span<char> buffer, std::mt19937_64& random) {
    const std::array cookies{start(buffer, 1 + random() % 3), start(buffer, kAll)};
    const size_t skipped = random() % (buffer.size() - 8);
    const Held part(rig_, &buffer[skipped], buffer.size() - skipped, 1 + random() % 3);
    check(part.status, part.lease);
    for (const uint64_t cookie : cookies) {
      pinwatch_completion done = wait(cookie);
      while (done.status == -EAGAIN) ++repeated_, done = wait(start(buffer, kAll));
      check(done.status, done.lease);
      pinwatch_release(&done.lease.lease);
    }
  }

  void check(int status, const pinwatch_multi_lease& lease) {
    if (status != 0) fail_(std::strerror(-status));
    const std::lock_guard guard(rings_lock_);
    for (const pinwatch_piece* piece = &lease.first; piece != nullptr; piece = piece->next) {
      for (size_t ring = 0; ring < rings_.size() && piece->length >= 8; ++ring) {
        if ((lease.domains >> ring & 1) == 0) continue;
        if (!arrives(rings_[ring], static_cast<char*>(piece->address), piece->length,
                     piece->keys[ring].lkey)) {
          fail_("a stale piece");
        }
        ++checked_;
      }
    }
  }

  uint64_t start(std::span<char> buffer, uint64_t domains) {
    const uint64_t cookie = ++cookies_;
    if (const int error = rig_.start(buffer.data(), buffer.size(), cookie, domains)) {
      fail_((std::string("pinwatch_start_acquire: ") + std::strerror(-error)).c_str());
    }
    return cookie;
  }

  // Any thread may read any completion, so the poll is short.
  pinwatch_completion wait(uint64_t cookie) {
    for (pollfd waiting{pinwatch_completion_fd(rig_), POLLIN, 0};; poll(&waiting, 1, 1)) {
      pinwatch_completion read{};
      const bool has_read = pinwatch_read_completions(rig_, &read, 1) == 1;
      const std::lock_guard guard(read_lock_);
      if (has_read) read_[read.cookie] = read;
      if (const auto own = read_.extract(cookie)) return own.mapped();
    }
  }

  std::array<loopback::IoUring, 2> rings_;
  Rig rig_;
  const bool raw_is_safe_;
  const Fail fail_;
  std::mutex rings_lock_;
  std::mutex read_lock_;
  std::map<uint64_t, pinwatch_completion> read_;
  std::atomic<uint64_t> cookies_{0};
  std::atomic<uint64_t> cancelled_{0};
  std::atomic<uint64_t> repeated_{0};
  std::atomic<uint64_t> checked_{0};
};

}  // namespace pinwatch::test
