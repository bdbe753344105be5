// A program that registers a buffer with remote rights for each use, on the simulated device that
// has windows. With BENCH_BINDS_ITSELF it runs without the preload, and makes only the two binds
// that the preload would make. The difference between the two times is the preload's own.
#include "examples/loopback/link.h"
#include "tests/bench/contest.h"
#include "tests/generated/device.h"

namespace pinwatch::bench {
namespace {

constexpr size_t kBytes = 64 * kKiB;

ibv_mr* reg(unsigned access) {
  static const Pages pages(8 * kMiB / kPage, test::kAnonymous | MAP_POPULATE);
  static ibv_pd* const domain = test::device::open_domain();
  ibv_mr* const region = ibv_reg_mr(domain, pages.at(16), kBytes, IBV_ACCESS_LOCAL_WRITE | access);
  if (region == nullptr) cannot_run("ibv_reg_mr failed");
  return region;
}

void register_again(State& state) {
  for (int round = 0; round < 2; ++round) ibv_dereg_mr(reg(IBV_ACCESS_REMOTE_WRITE));
  const size_t before = test::device::kernel_registrations();
  for ([[maybe_unused]] auto step : state) ibv_dereg_mr(reg(IBV_ACCESS_REMOTE_WRITE));
  if (test::device::kernel_registrations() != before) state.SkipWithError("it got no window");
}

void bind_twice(State& state) {
  static ibv_mr* const region = reg(IBV_ACCESS_MW_BIND);
  static ibv_mw* const window = ibv_alloc_mw(region->pd, IBV_MW_TYPE_1);
  static const loopback::Link link(region->pd);
  const auto bind = [](size_t bytes) {
    ibv_mw_bind request{
        0, IBV_SEND_SIGNALED, {region, address_of(region->addr), bytes, IBV_ACCESS_REMOTE_WRITE}};
    ibv_wc completion{};
    if (ibv_bind_mw(link.near.pair.get(), window, &request) != 0 ||
        ibv_poll_cq(link.near.completions.get(), 1, &completion) != 1 ||
        completion.status != IBV_WC_SUCCESS) {
      cannot_run("a bind failed");
    }
  };
  for ([[maybe_unused]] auto step : state) {
    bind(kBytes);
    bind(0);
  }
}

}  // namespace
}  // namespace pinwatch::bench

extern "C" int run(int argc, char** argv) {
  namespace bench = pinwatch::bench;
  const bool binds_itself = std::getenv("BENCH_BINDS_ITSELF") != nullptr;
  bench::add("window", binds_itself ? bench::bind_twice : bench::register_again);
  return bench::run_added(argc, argv);
}
