// The windows that no grant has: clean ones, and parked ones that have no key outside quarantine. A
// parked window stays open, so that the driver cannot give its index to a new one.
#pragma once

#include <infiniband/verbs.h>
#include <pinwatch/grants.h>

#include "base/containers/arena.h"
#include "base/containers/list.h"
#include "cache/handle.h"

namespace pinwatch::grants {

using cache::as_error;
using cache::Quarantine;

// What a pool was opened with, checked and with the defaults filled in.
struct PoolSetup {
  pinwatch_pool_options options{};
  pinwatch_window_backend backend{};
  size_t max_unused_bytes = 0;
};

void use_verbs(ibv_pd* domain, pinwatch_window_backend& backend);

struct Window {
  ibv_mw* handle = nullptr;
  uint32_t key = 0;  // of the latest bind that was asked for
  uint64_t binds = 0;
  const pinwatch_region* region = nullptr;  // that a Binder has bound it over
  sys::Nanos parked_until = 0;
  ListLink<Window> link;
};

// Under the pool's lock.
class Windows {
 public:
  Windows(const PoolSetup& setup, const Quarantine& quarantine, Arena& arena,
          pinwatch_pool_counters& counts)
      : setup_(setup), quarantine_(quarantine), arena_(arena), counts_(counts) {}

  // Gives one whose `key` is the next to bind it under. -ENOKEY: all that can be had are parked or
  // in use.
  int take(Window*& window);
  // The device has confirmed that it is not bound.
  void give_back(Window& window);
  // The owner of a window that is taken may call this without the lock. close() must still follow.
  int close_on_device(Window& window) const;
  int close(Window& window);
  int close_all();

  // Whether it could not be bound again at once.
  [[nodiscard]] bool is_spent(const Window& window) const { return !next_key(window); }

  void unpark(sys::Nanos now);
  [[nodiscard]] sys::Nanos next_unparking() const {
    return parked_.empty() ? sys::kNever : parked_.first()->parked_until;
  }

 private:
  using Idle = List<Window, &Window::link>;

  [[nodiscard]] bool is_type_2() const { return setup_.options.method == PINWATCH_METHOD_WINDOW_2; }
  [[nodiscard]] bool is_worn_out(const Window& window) const;
  [[nodiscard]] std::optional<uint32_t> next_key(const Window& window) const;
  int open(Window*& window);
  void park(Window& window);

  const PoolSetup& setup_;
  const Quarantine& quarantine_;
  Arena& arena_;
  pinwatch_pool_counters& counts_;
  Pool<Window> pool_{};
  Idle clean_;
  Idle parked_;  // in the order of their time
};

}  // namespace pinwatch::grants
