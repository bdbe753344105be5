// The watches and the cache against a plain model, on random operations. The model gives each page
// a version, which goes up whenever the page is lost.
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <list>

#include "tests/support/fake_device.h"
#include "tests/support/notifier.h"
#include "tests/support/process.h"
#include "tests/support/random.h"

namespace pinwatch::test {
namespace {

class Memory {
 public:
  static constexpr size_t kPages = 24;

  [[nodiscard]] Range some_bytes() const {
    const Range bytes =
        Range::clamped(pages_.range().start + below(pages_.bytes()), 1 + below(5 * kPage));
    return bytes.intersection(pages_.range());
  }

  // By a hook or by a raw call, if this process could see that.
  Range lose_some(bool may_unmap) {
    const Range lost = some_bytes().pages();
    const bool raw = (pinwatch_features() & PINWATCH_HAS_KERNEL) != 0 && below(2) == 0;
    const bool unmap = may_unmap && below(2) == 0;
    const long number = unmap ? SYS_munmap : SYS_madvise;
    RC_ASSERT((raw ? sys::call(number, lost.start, lost.size(), MADV_DONTNEED)
                   : syscall(number, lost.start, lost.size(), MADV_DONTNEED)) == 0);
    if (unmap) map_again(lost.pointer(), lost.size());
    ++now_;
    for (uintptr_t page = lost.start; page < lost.end; page += kPage) lost_at_[page] = now_;
    return lost;
  }

  [[nodiscard]] uint64_t now() const { return now_; }

  [[nodiscard]] bool kept_since(Range bytes, uint64_t time) const {
    return std::all_of(lost_at_.lower_bound(bytes.pages().start), lost_at_.lower_bound(bytes.end),
                       [&](const auto& page) { return page.second <= time; });
  }

 private:
  Pages pages_{kPages};
  std::map<uintptr_t, uint64_t> lost_at_;
  uint64_t now_ = 0;
};

class WatchModel {
 public:
  void step() {
    const uint64_t cookie = below(8);
    switch (below(4)) {
      case 0:
        return watch(cookie);
      case 1:
        RC_ASSERT(pinwatch_unwatch(notifier_, cookie) ==
                  (watches_.erase(cookie) != 0 ? 0 : -ENOENT));
        return;
      case 2:
        return lose();
      default:
        return read();
    }
  }

 private:
  struct Watched {
    Range bytes;
    uint64_t since;
    Range unread;
  };

  void watch(uint64_t cookie) {
    const Range bytes = memory_.some_bytes();
    const bool is_new = watches_.try_emplace(cookie, Watched{bytes, memory_.now(), {}}).second;
    RC_ASSERT(pinwatch_watch(notifier_, bytes.pointer(), bytes.size(), cookie) ==
              (is_new ? 0 : -EEXIST));
  }

  // Only discards: what is mapped in place of unmapped bytes may go unwatched.
  void lose() {
    const uint64_t generation = pinwatch_generation(notifier_);
    const Range lost = memory_.lose_some(false);
    bool hit = false;
    for (auto& [cookie, watched] : watches_) {
      if (lost.overlaps(watched.bytes)) {
        watched.unread = watched.unread.hull(lost.intersection(watched.bytes));
      }
      hit |= lost.overlaps(watched.bytes);
      RC_ASSERT((pinwatch_valid(notifier_, cookie) == 1) ==
                memory_.kept_since(watched.bytes, watched.since));
    }
    RC_ASSERT((pinwatch_generation(notifier_) != generation) == hit);
  }

  void read() {
    for (const pinwatch_event& event : notifier_.read()) {
      RC_ASSERT(
          (std::exchange(watches_.at(event.cookie).unread, {}) == Range{event.start, event.end}));
    }
    for (const auto& entry : watches_) RC_ASSERT(entry.second.unread.empty());
  }

  Memory memory_;
  Notifier notifier_;
  std::map<uint64_t, Watched> watches_;
};

class CacheModel {
 public:
  explicit CacheModel(const pinwatch_cache_options& options) : options_(options), cache_(options) {
    cache_.before_register = [this](const pinwatch_region& region) {
      registered_.push_back({extent_of(region), region.access, memory_.now()});
      return 0;
    };
  }

  void step() {
    const size_t choice = below(10);
    if (choice < 4) acquire();
    if (choice >= 4 && choice < 7 && !leases_.empty()) {
      leases_.erase(std::next(leases_.begin(), static_cast<long>(below(leases_.size()))));
    }
    if (choice == 7 || choice == 8) memory_.lose_some(true);
    if (choice == 9) fence();
    for (const Lease& lease : leases_) RC_ASSERT(cache_.is_live(lease->lkey));
  }

 private:
  struct Registered {
    Range extent;
    uint32_t access;
    uint64_t since;
  };

  [[nodiscard]] bool is_fresh(uint32_t key) const {
    return memory_.kept_since(registered_.at(key - 1).extent, registered_.at(key - 1).since);
  }

  void acquire() {
    const Range bytes = memory_.some_bytes();
    const auto access =
        static_cast<uint32_t>(below(2) * PINWATCH_LOCAL_WRITE + below(2) * PINWATCH_REMOTE_READ);
    const Lease& lease = leases_.emplace_back(cache_, bytes.pointer(), bytes.size(), access);
    RC_ASSERT(lease.extent().contains(bytes));
    RC_ASSERT(lease->access == access || lease->access == (access | PINWATCH_LOCAL_WRITE));
    RC_ASSERT(is_fresh(lease->lkey));
    const size_t registrations = registered_.size();
    RC_ASSERT(is_fresh(cache_.key(bytes.pointer(), bytes.size(), access)));
    RC_ASSERT(registered_.size() == registrations);
  }

  // Afterwards what no lease holds is fresh, and there only if the limits allow it.
  void fence() {
    RC_ASSERT(pinwatch_fence(cache_) == 0);
    size_t bytes = 0;
    size_t idle = 0;
    for (uint32_t key = 1; key <= registered_.size(); ++key) {
      if (!cache_.is_live(key)) continue;
      bytes += registered_[key - 1].extent.size();
      if (std::any_of(leases_.begin(), leases_.end(),
                      [&](const Lease& lease) { return lease->lkey == key; })) {
        continue;
      }
      RC_ASSERT(is_fresh(key));
      idle += registered_[key - 1].extent.size();
    }
    RC_ASSERT(idle == 0U ||
              (cache_.live() <= options_.max_regions && bytes <= options_.max_pinned_bytes));
    const pinwatch_stats stats = cache_.stats();
    RC_ASSERT(stats.regions == cache_.live());
    RC_ASSERT(stats.pinned_bytes == bytes);
    RC_ASSERT(stats.idle_pinned_bytes == idle);
  }

  Memory memory_;
  std::vector<Registered> registered_;  // by key, less one
  pinwatch_cache_options options_;
  FakeCache cache_;
  std::list<Lease> leases_;
};

RC_GTEST_PROP(Model, Watches, ()) {
  WatchModel model;
  for (size_t step = below(200); step > 0; --step) model.step();
}

RC_GTEST_PROP(Model, Cache, ()) {
  auto options = default_options();
  options.max_regions = 1 + below(10);
  options.max_pinned_bytes = (6 + below(60)) * kPage;
  options.alignment = kPage << below(3);
  CacheModel model(options);
  for (size_t step = below(200); step > 0; --step) model.step();
}

}  // namespace
}  // namespace pinwatch::test
