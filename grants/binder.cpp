#include <mutex>

#include "base/device_trials.h"
#include "base/libibverbs.h"
#include "base/loopback_pair.h"
#include "grants/client.h"
#include "grants/windows.h"
#include "runtime/fork_pins.h"
#include "runtime/pin_budget.h"

namespace pinwatch::grants {

// The queue pair and the idle windows are given up when the program lacks room for something of its
// own, and before a fork. A window that is bound does not depend on the queue pair.
class Binder final : public worker::Task, Immovable {
 public:
  explicit Binder(cache::Cache& cache)
      : domain_(cache.first_device()->protection_domain), quarantine_(cache.quarantine()) {
    // Each window serves 128 registrations within the quarantine.
    constexpr size_t kMostWindows = 16384;
    const int of_the_card = libibverbs::attributes_of(domain_->context).orig_attr.max_mw;
    setup_.options.method = PINWATCH_METHOD_WINDOW_1;
    setup_.options.max_windows =
        std::min(cache::share_of_keys(static_cast<size_t>(of_the_card)), kMostWindows);
    setup_.options.max_grants = 64;  // so many clean windows stay open
    if (fault_ == nullptr) use_verbs(domain_, setup_.backend);
  }
  ~Binder() { arena_.unmap_all(); }

  const char* bind(Range bytes, uint32_t rights, FunctionRef<const pinwatch_region*()> pin,
                   Binding& binding) {
    if (fault_ != nullptr) return fault_;
    std::unique_lock guard(lock_);
    Window* window = nullptr;
    if (taken_ == kMostBound) return "too many registrations were live at once";
    if (!has_pair()) return kNoPair;
    if (windows_.take(window) != 0) return "no window with a fresh key was left";
    ++taken_;
    guard.unlock();  // a miss may ask us to make room
    const pinwatch_region* const region = pin();
    guard.lock();
    const bool can_try = region != nullptr && pair_.has_value();
    if (can_try && bind_through_pair(*window, *region, bytes, rights)) {
      window->region = region;
      binding = {this, window, window->key};
      return nullptr;
    }
    // After a failure only closing the window is sure to end a key that nobody was given.
    window->key = window->handle->rkey;
    if (!can_try || windows_.close(*window) != 0) give_back(*window);
    --taken_;
    return region != nullptr ? kNoPair : "the memory could not be cached";
  }

  // Closing costs a system call and the window. But the worker thread must post nothing, since a
  // provider may be set to take no locks, and our queue pair shares a doorbell with the program's.
  // Nor may it wait for the lock, whose holder may need a lock of malloc's that the unmap holds.
  int revoke(Window& window) {
    quarantine_.add(window.key);
    return windows_.close_on_device(window);
  }

  int unbind(Window& window) {
    const std::lock_guard guard(lock_);
    quarantine_.add(window.key);
    if (pair_ && window.handle != nullptr &&
        bind_through_pair(window, *window.region,
                          Range::clamped(address_of(window.region->address), 0), 0)) {
      give_back(window);
    } else if (const int error = windows_.close(window)) {
      return error;
    }
    --taken_;
    return 0;
  }

  int close() {
    const std::lock_guard guard(lock_);
    return taken_ != 0 ? -EBUSY : give_up_idle();
  }

  // Revocations must not wait behind a bind that takes its time.
  sys::Nanos run() override {
    if (!lock_.try_lock_for(10 * sys::kMillisecond)) return sys::now() + 10 * sys::kMillisecond;
    const std::lock_guard guard(lock_, std::adopt_lock);
    if (fork_pins::is_forking()) give_up_idle();
    windows_.unpark(sys::now());
    return windows_.next_unparking();
  }
  [[nodiscard]] bool runs_during_exit() const override { return true; }

  // The call that lacks room may be one that we make under the lock.
  void evict_reserves() override {
    if (lock_.is_held_by_this_thread() || !lock_.try_lock_for(100 * sys::kMillisecond)) return;
    const std::lock_guard guard(lock_, std::adopt_lock);
    if (pair_ || counts_.clean + counts_.parked != 0) pin_budget::count_deregistration();
    give_up_idle();
    pause();
  }

 private:
  // A bound window cannot give way to the program, and each idle one slows a fork.
  static constexpr size_t kMostBound = 1024;
  static constexpr const char* kNoPair = "pinwatch's queue pair had failed, or had to make room";

  void pause() {
    pair_.reset();
    paused_until_ = sys::now() + 10 * sys::kSecond;
  }

  bool has_pair() {
    if (pair_ || sys::now() < paused_until_ || fork_pins::is_forking()) return pair_.has_value();
    if (!pair_.emplace(domain_, 0)) pause();
    return pair_.has_value();
  }

  bool bind_through_pair(Window& window, const pinwatch_region& region, Range bytes,
                         uint32_t rights) {
    const bool is_done =
        pair_->bind(*window.handle, *static_cast<ibv_mr*>(region.handle), bytes, rights);
    window.key = window.handle->rkey;
    if (!is_done) pause();
    return is_done;
  }

  void give_back(Window& window) {
    const bool had_parked = counts_.parked != 0;
    windows_.give_back(window);
    if (!had_parked && counts_.parked != 0) worker::wake(*this);
  }

  int give_up_idle() {
    pair_.reset();
    return windows_.close_all();
  }

  ibv_pd* const domain_;
  const Quarantine& quarantine_;
  const char* const fault_ = device_trials::fault_of_windows(domain_->context);
  PoolSetup setup_;

  Lock<LockRank::kBinder> lock_;  // no hook takes it
  Arena arena_;
  pinwatch_pool_counters counts_{};
  Windows windows_{setup_, quarantine_, arena_, counts_};
  size_t taken_ = 0;
  std::optional<libibverbs::LoopbackPair> pair_;
  sys::Nanos paused_until_ = 0;
};

Binder* open_binder(pinwatch_cache& cache) {
  auto* const binder = new (std::nothrow) Binder(cache.get());
  if (binder != nullptr) worker::add(*binder);
  return binder;
}

int close_binder(Binder& binder) {
  if (const int error = binder.close()) return error;
  worker::remove(binder);
  delete &binder;
  return 0;
}

const char* bind(Binder& binder, Range bytes, uint32_t rights,
                 FunctionRef<const pinwatch_region*()> pin, Binding& binding) {
  return binder.bind(bytes, rights, pin, binding);
}

int revoke(Binding& binding) { return binding.binder->revoke(*binding.window); }

int unbind(Binding& binding) {
  const int error = binding.binder->unbind(*binding.window);
  if (error == 0) binding = {};
  return error;
}

}  // namespace pinwatch::grants
