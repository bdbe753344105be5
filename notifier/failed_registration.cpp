#include "notifier/failed_registration.h"

#include "base/linux/nvidia.h"
#include "base/linux/proc_bytes.h"
#include "base/scoped.h"
#include "notifier/gpu/driver.h"
#include "notifier/mapping_info.h"
#include "runtime/pin_budget.h"
#include "trace/trace.h"

namespace pinwatch::notifier {
namespace {

using trace::Fault;

Fault fault_of(trace::Registration& shown, bool is_for_writing) {
  if (driver::is_gpu_memory(shown.range.start)) shown.memory = PINWATCH_MEMORY_CUDA;
  if (shown.kind == trace::Kind::kDmaBuf) return Fault::kNone;
  if (shown.is_on_gpu()) return has_peer_memory_module() ? Fault::kNone : Fault::kNoPeerMemory;
  const MappingInfo memory = MappingInfo::of(shown.range.pages());
  if (!memory.all_mapped) return Fault::kUnmapped;
  if (memory.device_memory) return Fault::kNoAccess;
  if (is_for_writing && memory.read_only) return Fault::kReadOnly;
  return is_for_writing && memory.shared && memory.is_on_a_disk() ? Fault::kDiskFile : Fault::kNone;
}

}  // namespace

void report(const FailedRegistration& failure, std::span<const iovec> buffers) {
  if (!trace::active() || trace::is_inner_registration()) return;
  const CallerState caller;
  const Descriptor status = Descriptor::open("/proc/thread-self/status", O_RDONLY);
  trace::Facts facts{.type = trace::Type::kFailedRegistration,
                     .thread = sys::thread_id(),
                     .registration = {.range = {}, .kind = failure.kind},
                     .refusal = {.error = -failure.error,
                                 .memlock = pin_budget::enforced_memlock(),
                                 .pinned = proc_bytes(status, "VmPin:"),
                                 .max_keys = failure.max_keys}};
  for (const iovec& buffer : buffers) {
    const Range bytes = Range::clamped(address_of(buffer.iov_base), buffer.iov_len);
    facts.count += bytes.size();
    if (bytes.empty() || facts.refusal.fault != Fault::kNone) continue;
    trace::Registration shown{.range = bytes, .kind = failure.kind};
    facts.refusal.fault = fault_of(shown, failure.is_for_writing);
    if (!facts.range.empty() && facts.refusal.fault == Fault::kNone) continue;
    facts.range = bytes;
    facts.registration = shown;
  }
  trace::write({facts, {.own = trace::current_stack()}});
}

}  // namespace pinwatch::notifier
