// The checks on io_uring's fixed buffers.
#include "tools/selftest/arrival.h"
#include "tools/selftest/cannot_run.h"
#include "tools/selftest/checks/keys.h"
#include "tools/selftest/checks/stale_hits.h"
#include "tools/selftest/checks/times.h"
#include "tools/selftest/targets.h"

namespace pinwatch::selftest {

#ifdef LOOPBACK_HAS_IO_URING
namespace {

Result check_transfer() try {
  loopback::IoUring ring;
  const Pages page(1);
  require(arrives(ring, page.at(), kPage, ring.pin(page.at(), kPage)),
          "wrong bytes arrived without pinwatch");
  return {Verdict::kPassed, "bytes arrive through a fixed buffer"};
} catch (const std::system_error& error) {
  throw CannotRun(std::string("the kernel refuses io_uring, or is older than Linux 5.13: ") +
                  error.what());
}

Result check_indices() {
  loopback::IoUring ring;
  const auto write = [&](char* target, uint32_t index, std::string_view bytes) {
    try {
      ring.receive(target, bytes, index);
      return true;
    } catch (const std::system_error& error) {
      if (error.code() != std::errc::bad_address) throw;
      return false;
    }
  };
  return check_keys({PINWATCH_LOCAL_WRITE, &pinwatch_region::lkey, write},
                    [&] { return Cache::over_io_uring(ring.descriptor()); });
}

}  // namespace

void check_io_uring(DeviceRun& run) {
  if (run.check(DeviceRun::kTransfer, check_transfer).verdict != Verdict::kPassed) return;
  check_stale_hits(run, open_io_uring);
  run.check("keys", check_indices);
  run.check("times", [] { return measure_times(on_host_memory(open_io_uring())); });
}
#else
void check_io_uring(DeviceRun& run) {
  run.record({Verdict::kSkipped, "the selftest was built without liburing", DeviceRun::kTransfer});
}
#endif

}  // namespace pinwatch::selftest
