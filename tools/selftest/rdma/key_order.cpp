// The order in which the driver uses an rkey again, and that pinwatch's quarantine holds against
// it.
#include <set>

#include "tools/selftest/memory.h"
#include "tools/selftest/rdma/rdma.h"

namespace pinwatch::selftest::rdma {
namespace {

using Keys = std::vector<uint32_t>;

constexpr size_t kBatch = 4;
constexpr size_t kRounds = 600;  // some drivers count in a key's low byte, which wraps at 256
constexpr size_t kRemaps = 32;
constexpr size_t kLargerPages =
    8;  // mlx5 has one pool of keys for up to 4 pages, and the next for 8

// Registers the bytes several times, and deregisters in the same order.
Keys draw(const loopback::Verbs& device, const Pages& pages, size_t bytes, size_t count) {
  std::vector<loopback::Owned<ibv_mr>> regions;
  Keys keys;
  while (keys.size() < count) {
    keys.push_back(regions
                       .emplace_back(device.register_buffer(
                           pages.at(), bytes, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE))
                       ->rkey);
  }
  for (auto& region : regions) region.reset();
  return keys;
}

// How many registrations later a key comes back at the soonest, or 0 if none does.
size_t shortest_distance(const loopback::Verbs& device, const Pages& pages) {
  std::map<uint32_t, size_t> last_drawn;
  size_t shortest = 0;
  for (size_t round = 0; round < kRounds && shortest != 1; ++round) {
    const uint32_t key = draw(device, pages, kPage, 1)[0];
    if (last_drawn.contains(key)) {
      shortest = std::min(shortest != 0 ? shortest : kRounds, round - last_drawn[key]);
    }
    last_drawn[key] = round;
  }
  return shortest;
}

Result observe_driver(const loopback::Verbs& device) {
  const Pages pages(kLargerPages);
  const size_t distance = shortest_distance(device, pages);
  if (distance == 0) {
    return {Verdict::kPassed,
            "the driver gave no rkey twice in " + std::to_string(kRounds) + " registrations"};
  }
  if (distance > 1) {
    return {Verdict::kPassed,
            "the driver gave an rkey again after " + std::to_string(distance) + " registrations"};
  }
  const Keys first = draw(device, pages, kPage, kBatch);
  const Keys second = draw(device, pages, kPage, kBatch);
  std::string detail = "the driver gives a freed rkey again at once";
  if (std::equal(first.rbegin(), first.rend(), second.begin())) detail += ", last in first out";
  if (first == second) detail += ", in a fixed order";
  const uint32_t larger = draw(device, pages, pages.bytes(), 1)[0];
  if (std::ranges::count(second, larger) == 0) detail += ", to a region of the same size";
  return {Verdict::kPassed, detail};
}

// A cache that has only repeated keys left may refuse, but must not hand one out.
Result check_quarantine(const loopback::Verbs& device) {
  constexpr uint64_t kLongerThanTheCheck = 3'600'000;
  const Pages page(1);
  pinwatch_cache_options options = Cache::defaults();
  options.quarantine_ms = kLongerThanTheCheck;
  options.odp = PINWATCH_ODP_OFF;
  Cache cache(device.domain(), options);
  std::set<uint32_t> keys;
  while (keys.size() < kRemaps) {
    std::error_code error;
    Lease lease = cache.try_acquire(std::span(page.at(), kPage), PINWATCH_REMOTE_WRITE, error);
    if (keys.size() > 1 && (error.value() == ENOKEY || error == std::errc::not_enough_memory)) {
      break;
    }
    loopback::check(error.value(), "pinwatch_acquire");
    require(keys.insert(lease->rkey).second,
            "pinwatch gave an rkey again while it was in quarantine");
    lease.release();
    map(page.at(), kPage, kAnonymous | MAP_FIXED);
    cache.fence();
  }
  return {Verdict::kPassed, "pinwatch gave " + std::to_string(keys.size()) +
                                " different rkeys for as many remaps of a page" +
                                (keys.size() < kRemaps ? ", and then ran out of keys" : "")};
}

}  // namespace

Result check_key_order(loopback::Verbs& device) {
  const std::vector<Result> cases{attempt("driver", [&] { return observe_driver(device); }),
                                  attempt("quarantine", [&] { return check_quarantine(device); })};
  Result check = sum_up(cases, cases[0].detail + "; " + cases[1].detail);
  // The first case only observes.
  if (check.verdict == Verdict::kPassed) check.verdict = cases[1].verdict;
  return check;
}

}  // namespace pinwatch::selftest::rdma
