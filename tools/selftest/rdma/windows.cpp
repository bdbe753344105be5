// The device's own type 1 memory windows, over which the preload hands out keys.
#include "base/device_trials.h"
#include "base/loopback_pair.h"
#include "tools/selftest/cannot_run.h"
#include "tools/selftest/memory.h"
#include "tools/selftest/rdma/rdma.h"

namespace pinwatch::selftest::rdma {
namespace {

using loopback::Owned;

Owned<ibv_mw> open_window(const loopback::Verbs& device) {
  Owned<ibv_mw> window(ibv_alloc_mw(device.domain(), IBV_MW_TYPE_1), ibv_dealloc_mw);
  if (window == nullptr) {
    throw CannotRun(std::string("the device gives no type 1 window: ") + std::strerror(errno));
  }
  return window;
}

// A device without windows may refuse a region for them, with an error that says less.
void require_windows(const loopback::Verbs& device) { open_window(device).reset(); }

// A region with no remote right, and a window that is bound as the preload binds it.
class Window {
 public:
  Window(const loopback::Verbs& device, void* address, size_t bytes)
      : region_(
            device.register_buffer(address, bytes, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND)),
        window_(open_window(device)),
        pair_(device.domain(), 0) {
    if (!pair_) throw CannotRun("there is no queue pair to bind a window through");
  }

  // With no bytes, it takes the window back.
  uint32_t bind(Range bytes) {
    require(pair_.bind(*window_, *region_, bytes, bytes.empty() ? 0 : IBV_ACCESS_REMOTE_WRITE),
            "a bind failed");
    return window_->rkey;
  }

 private:
  Owned<ibv_mr> region_;  // it must outlive the window
  Owned<ibv_mw> window_;
  libibverbs::LoopbackPair pair_;
};

Result run_trial(const loopback::Verbs& device) {
  switch (device_trials::windows(device.domain()->context->device)) {
    case device_trials::Result::kPassed:
      return {};
    case device_trials::Result::kWrongBytes:
      return {Verdict::kDefect,
              "a window of this device loses bytes or keeps an old key, so the preload binds none"};
    default:
      throw CannotRun("the trial of windows could not be run, so the preload binds none");
  }
}

Result try_bounds(const loopback::Verbs& device) {
  constexpr size_t kInside = 256;
  const Pages page(1);
  Window window(device, page.at(), kPage);
  const uint32_t rkey = window.bind(Range::clamped(address_of(page.at()), kInside));
  const Peer peer = peer_on(device);
  peer.must_arrive(page.at(), rkey);
  if (!peer.write(page.at() + kInside, rkey, "outside")) return {};
  return {Verdict::kDefect,
          "windows work, but the device does not enforce their bounds, so a window's key reaches "
          "all of its region"};
}

}  // namespace

Result check_windows(loopback::Verbs& device) {
  require_windows(device);
  std::vector<Result> cases{attempt("trial", [&] { return run_trial(device); })};
  if (cases[0].verdict == Verdict::kPassed) {
    cases.push_back(attempt("bounds", [&] { return try_bounds(device); }));
  }
  return sum_up(
      cases, "a window's key works inside its bounds only, and ends when the window is taken back");
}

std::function<void()> prepare_bind(const loopback::Verbs& device, void* address, size_t bytes) {
  require_windows(device);
  return [window = std::make_shared<Window>(device, address, bytes), start = address_of(address),
          bytes] {
    window->bind(Range::clamped(start, bytes));
    window->bind(Range::clamped(start, 0));
  };
}

}  // namespace pinwatch::selftest::rdma
