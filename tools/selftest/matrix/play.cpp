#include "tools/selftest/matrix/play.h"

#include <mutex>

#include "examples/loopback/plain_cache.h"
#include "tools/selftest/arrival.h"

namespace pinwatch::selftest {
namespace {

bool kernel_watches_any_file() { return sys::kernel_is_at_least(6, 7); }

// The table of limits in docs/guarantees.md, which has none for the module.
bool is_a_listed_limit(const Cell& cell, int features) {
  const bool hook_sees_it = (!cell.raw || cell.maps_again) && (features & PINWATCH_HAS_HOOKS) != 0;
  if (!cell.loses_pages || (features & PINWATCH_HAS_MODULE) != 0) return false;
  const bool kernel_sees_it = !cell.kernel_silent && (features & PINWATCH_HAS_KERNEL) != 0 &&
                              (!cell.has_file || kernel_watches_any_file());
  return !hook_sees_it && !kernel_sees_it;
}

pinwatch_cache_options options_for(bool takes_the_risk) {
  pinwatch_cache_options options = Cache::defaults();
  options.odp = PINWATCH_ODP_OFF;
  if (takes_the_risk) options.flags = PINWATCH_CACHE_DISK_FILES | PINWATCH_CACHE_SHARED_MEMORY;
  return options;
}

template <class Pin>
void pin_or_give_up(Pin pin) {
  try {
    pin();
  } catch (const std::system_error& error) {
    throw CannotRun("the kernel does not pin this memory: " + error.code().message());
  }
}

class Player {
 public:
  // Memory that others can discard may never be stale under the default options.
  Player(const Cell& cell, const Subject& subject, bool takes_the_risk)
      : cell_(cell),
        subject_(subject),
        may_be_kept_((pinwatch_features() & PINWATCH_HAS_MODULE) != 0 || takes_the_risk ||
                     !cell.others_can_discard),
        cache_(subject.open_cache(options_for(takes_the_risk))) {}

  Played run() {
    try {
      cell_.play({[this](char* buffer) { use(buffer); },
                  [this](char* buffer) { use_again(buffer); },
                  [this](char* buffer) { acquire(buffer).release(); },
                  [this](char* buffer) {
                    if (!cache_delivers(buffer)) raced_wrongly_ = true;
                  }});
    } catch (const CannotRun& reason) {
      note(Played::kNotPlayed, reason.what());
    }
    if (raced_wrongly_) note(Played::kWrong, kStale);
    cache_.close();
    return played_;
  }

 private:
  static constexpr const char* kStale = "pinwatch gave a stale key, and the old bytes arrived";

  void note(Played::Outcome outcome, const char* why) {
    if (outcome <= played_.outcome) return;
    played_.outcome = outcome;
    played_.why = why;
  }

  Lease acquire(char* buffer) {
    return cache_.acquire(std::span(buffer, kBufferBytes), PINWATCH_LOCAL_WRITE);
  }

  bool cache_delivers(char* buffer) {
    const Lease lease = acquire(buffer);
    const std::lock_guard guard(sending_);
    return arrives(*subject_.cached, buffer, kBufferBytes, lease->lkey);
  }

  void use(char* buffer) {
    first_ = buffer;
    pin_or_give_up([&] { plain_.key_for(buffer, kBufferBytes); });
    for (int turn = 0; turn < 2; ++turn) {
      if (!cache_delivers(buffer)) {
        note(Played::kWrong, "wrong bytes arrived before any page was lost");
      }
    }
    played_.was_cached = cache_.stats().hits != 0;
    played_.may_be_cached = may_be_kept_;
  }

  void use_again(char* buffer) {
    if (buffer != first_) throw CannotRun("the address did not come back");
    if (cell_.loses_pages &&
        arrives(*subject_.plain, buffer, kBufferBytes, plain_.key_for(buffer, kBufferBytes))) {
      note(Played::kNothingLost, "the plain cache did not go stale, so no page was lost");
    }
    pin_or_give_up([&] { subject_.plain->pin(buffer, kBufferBytes); });
    if (cache_delivers(buffer)) return;
    if (played_.was_cached && may_be_kept_ && is_a_listed_limit(cell_, pinwatch_features())) {
      note(Played::kStaleAsListed,
           "pinwatch gave a stale key, which is a listed limit of this monitoring mode");
    } else {
      note(Played::kWrong, kStale);
    }
  }

  const Cell& cell_;
  const Subject& subject_;
  bool may_be_kept_;
  Cache cache_;
  loopback::PlainCache plain_{*subject_.plain};
  char* first_ = nullptr;
  Played played_;
  std::mutex sending_;
  std::atomic<bool> raced_wrongly_{false};
};

}  // namespace

Played play(const Cell& cell, const Subject& subject, bool takes_the_risk) {
  return Player(cell, subject, takes_the_risk).run();
}

bool works_without_pinwatch(const Cell& cell, loopback::Device& device) try {
  const auto send = [&](char* buffer) {
    arrives(device, buffer, kBufferBytes, device.pin(buffer, kBufferBytes));
  };
  cell.play({send, send, send, send});
  return true;
} catch (const std::runtime_error&) {
  return false;
}

}  // namespace pinwatch::selftest
