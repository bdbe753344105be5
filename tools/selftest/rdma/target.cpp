// The order of the checks on an RDMA device, and what each needs of the earlier ones.
#include "tools/selftest/checks/stale_hits.h"
#include "tools/selftest/checks/times.h"
#include "tools/selftest/rdma/rdma.h"
#include "tools/selftest/targets.h"

namespace pinwatch::selftest {
namespace {

Result check_rkeys(loopback::Verbs& device) {
  return check_keys(rdma::peer_on(device), [&] { return Cache(device.domain()); });
}

Result check_times(const std::string& name) {
  const auto device = rdma::open(name);
  Timed timed = on_host_memory(subject_of(device));
  timed.prepare_bind = [&](Range bytes) {
    return rdma::prepare_bind(*device, bytes.pointer(), bytes.size());
  };
  return measure_times(timed);
}

void check_port(DeviceRun& run, const std::string& port) {
  const auto on_device = [&](Result (*check)(loopback::Verbs&)) -> Work {
    return [&port, check] { return check(*rdma::open(port)); };
  };
  check_stale_hits(run, [&] { return subject_of(rdma::open(port)); });
  const Result refusal = run.isolated("", on_device(rdma::check_refusal));
  const auto check_if_keys_end = [&](const char* name, const Work& work) {
    if (refusal.verdict == Verdict::kPassed) {
      run.check(name, work);
    } else {
      run.record({refusal.verdict, refusal.detail, name});
    }
  };
  check_if_keys_end("keys", on_device(check_rkeys));
  check_if_keys_end("windows", on_device(rdma::check_windows));
  check_if_keys_end("grants", on_device(rdma::check_grants));
  check_if_keys_end("preload", [&]() -> Result { rdma::start_under_the_preload(port); });
  run.check("odp", on_device(rdma::check_odp));
  run.check("key_order", on_device(rdma::check_key_order));
}

}  // namespace

void check_rdma_device(DeviceRun& run, const std::string& name) {
  const Result transfer =
      run.check(DeviceRun::kTransfer, [&] { return rdma::check_transfer(name); });
  if (transfer.verdict == Verdict::kPassed) {
    check_port(run, name.substr(0, name.find(':')) + ':' + transfer.facts.at("port"));
  }
  // A registration and a hit need a device that opens, and no port that works.
  if (!transfer.facts.empty()) run.check("times", [&] { return check_times(name); });
}

}  // namespace pinwatch::selftest
