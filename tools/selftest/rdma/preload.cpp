// Plain calls of ibv_reg_mr under the preload, as an unmodified program makes them.
#include <dlfcn.h>

#include "tools/selftest/arrival.h"
#include "tools/selftest/cannot_run.h"
#include "tools/selftest/rdma/rdma.h"
#include "tools/selftest/targets.h"

namespace pinwatch::selftest {
namespace {

// With no folder in the name, the loader finds it where it has found libpinwatch.
constexpr const char* kPreload = "libpinwatch-preload.so";
constexpr unsigned kRemote = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
constexpr int kRounds = 4;  // the first goes to libibverbs, and the second makes the cached region

void replace(const Pages& page) { map(page.at(), kPage, kAnonymous | MAP_FIXED); }

Result check_local_keys(loopback::Verbs& device) {
  const Pages page(1);
  for (int round = 0; round < 2 * kRounds; ++round) {
    if (round == kRounds) replace(page);
    const auto region = device.register_buffer(page.at(), kPage, IBV_ACCESS_LOCAL_WRITE);
    require(arrives(device, page.at(), kPage, region->lkey),
            "ibv_reg_mr gave a stale key, and the old bytes arrived");
  }
  return {};
}

Result check_remote_keys(const loopback::Verbs& device) {
  const Pages page(1);
  const Peer peer = rdma::peer_on(device);
  bool has_a_window = false;
  ibv_mr previous{};
  for (int round = 0; round < 2 * kRounds; ++round) {
    if (round == kRounds) replace(page);
    auto region = device.register_buffer(page.at(), kPage, kRemote);
    has_a_window = region->lkey == previous.lkey && region->rkey != previous.rkey;
    previous = *region;
    peer.must_arrive(page.at(), previous.rkey);
    region.reset();
    peer.must_be_refused(page.at(), previous.rkey);
  }
  return {Verdict::kPassed, has_a_window
                                ? "it keeps the pin, and binds a window for each rkey"
                                : "it binds no windows here, so each rkey costs a registration"};
}

// The key is revoked by another thread, which munmap waits for only so long.
Result check_revocation(const loopback::Verbs& device) {
  if ((pinwatch_features() & (PINWATCH_HAS_HOOKS | PINWATCH_HAS_KERNEL)) == 0) {
    throw CannotRun("this process has no event source");
  }
  const Pages page(1);
  const Peer peer = rdma::peer_on(device);
  const auto region = device.register_buffer(page.at(), kPage, kRemote);
  const uint32_t rkey = region->rkey;
  peer.must_arrive(page.at(), rkey);
  munmap(page.at(), kPage);
  require(
      sys::poll_until(2 * sys::kSecond, [&] { return !peer.write(page.at(), rkey, "too late"); }),
      "a key still works after its memory was unmapped");
  return {};
}

}  // namespace

void rdma::start_under_the_preload(const std::string& name) {
  // These settings give up what is checked here.
  for (const char* variable :
       {"PINWATCH_LINGER", "PINWATCH_PROTECT", "PINWATCH_SANITIZE", "PINWATCH_CHECK_KEYS"}) {
    unsetenv(variable);
  }
  const char* const others = std::getenv("LD_PRELOAD");
  setenv("LD_PRELOAD", (kPreload + (others != nullptr ? ':' + std::string(others) : "")).c_str(),
         1);
  execl("/proc/self/exe", "selftest", "--under-the-preload", name.c_str(), nullptr);
  throw CannotRun(std::string("the selftest cannot start itself again: ") + std::strerror(errno));
}

Result check_under_the_preload(const std::string& name) {
  if (dlopen(kPreload, RTLD_LAZY | RTLD_NOLOAD) == nullptr) {
    throw CannotRun(std::string("the loader has not found ") + kPreload);
  }
  const auto device = rdma::open(name);
  const std::vector<Result> cases{
      attempt("local_keys", [&] { return check_local_keys(*device); }),
      attempt("remote_keys", [&] { return check_remote_keys(*device); }),
      attempt("revocation", [&] { return check_revocation(*device); })};
  return sum_up(
      cases, "ibv_reg_mr is right after a remap, and an rkey ends with its region or its memory; " +
                 cases[1].detail);
}

}  // namespace pinwatch::selftest
