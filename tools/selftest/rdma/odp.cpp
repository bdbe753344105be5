// On-demand paging, which is the fallback for memory that pinwatch cannot watch.
#include "base/device_trials.h"
#include "tools/selftest/arrival.h"
#include "tools/selftest/cannot_run.h"
#include "tools/selftest/rdma/rdma.h"

namespace pinwatch::selftest::rdma {
namespace {

// Bytes go out and come in at an offset that no page has, before and after a remap. Returns the
// kind of region that has carried them.
uint32_t transfer_across_a_remap(loopback::Verbs& device) {
  const Pages pages(3);
  const std::span buffer(pages.at() + 100, 2 * kPage + 1001);
  Cache cache(device.domain());
  uint32_t kind = 0;
  for (const char* when : {"before a remap", "after a remap"}) {
    const Lease lease = cache.acquire(buffer, PINWATCH_REMOTE_WRITE);
    kind = lease->kind;
    require(arrives(device, buffer.data(), buffer.size(), lease->lkey),
            std::string(kind == PINWATCH_KIND_ODP ? "pinwatch fell back to ODP, and " : "") +
                "wrong bytes arrived " + when);
    peer_on(device).must_arrive(buffer.data() + kPage, lease->rkey);
    map(pages.at(), pages.bytes(), kAnonymous | MAP_FIXED);
  }
  return kind;
}

Result check_fallback(loopback::Verbs& device) {
  using device_trials::Result::kPassed;
  using device_trials::Result::kWrongBytes;
  const bool falls_back = transfer_across_a_remap(device) == PINWATCH_KIND_ODP;
  const std::string otherwise =
      "; memory that it cannot watch is registered at each use, and arrives right";
  if (!device.has_odp()) {
    return {Verdict::kPassed, "the device has no ODP, so pinwatch uses none" + otherwise};
  }
  const device_trials::Result trial = device_trials::odp(device.domain()->context->device);
  if (trial == kWrongBytes) {
    require(!falls_back, "the device's ODP moves wrong bytes, and pinwatch falls back to it");
    return {
        Verdict::kDefect,
        "the device's ODP moves wrong bytes, and pinwatch does not fall back to it" + otherwise};
  }
  if (falls_back) {
    return {Verdict::kPassed,
            "pinwatch falls back to the device's ODP, and the right bytes arrive after a remap"};
  }
  return {Verdict::kPassed, std::string(trial == kPassed ? "the device's ODP lacks an operation"
                                                         : "the device's ODP cannot be tried") +
                                ", so pinwatch does not fall back to it" + otherwise};
}

// The lease stays held, so it is the paging that must refuse, and no deregistration.
Result check_late_write(const loopback::Verbs& device) {
  const Pages page(1);
  pinwatch_cache_options options = Cache::defaults();
  options.odp = PINWATCH_ODP_PREFER;
  Cache cache(device.domain(), options);
  const Lease lease = cache.acquire(std::span(page.at(), kPage), PINWATCH_REMOTE_WRITE);
  if (lease->kind != PINWATCH_KIND_ODP) {
    throw CannotRun("the device gives no ODP region for a remote write");
  }
  const Peer peer = peer_on(device);
  peer.must_arrive(page.at(), lease->rkey);
  munmap(page.at(), kPage);
  peer.must_be_refused(page.at(), lease->rkey);
  return {};
}

}  // namespace

Result check_odp(loopback::Verbs& device) {
  setenv("PINWATCH_SOURCES", "none", 1);  // so that all memory gets the fallback
  std::vector<Result> cases{attempt("fallback", [&] { return check_fallback(device); })};
  if (device.has_odp()) {
    cases.push_back(attempt("late_write", [&] { return check_late_write(device); }));
  }
  return sum_up(cases, cases[0].detail);
}

}  // namespace pinwatch::selftest::rdma
