#include "trace/trace.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include "base/linux/descriptor.h"
#include "trace/internal.h"

namespace pinwatch::trace {
namespace {

constinit KeptDescriptor status_file;
constinit std::atomic<Status*> status{nullptr};  // offer_status() pairs with own_status()

}  // namespace

void offer_status() {
  // Beyond this limit even an anonymous file raises SIGXFSZ.
  rlimit largest{};
  sys::call(SYS_prlimit64, 0, RLIMIT_FSIZE, nullptr, &largest);
  if (largest.rlim_cur < sizeof(Status)) return;
  Descriptor made(
      sys::status(SYS_memfd_create, Status::kFileName, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (sys::call(SYS_fchmod, made.get(), 0600) != 0 ||
      sys::call(SYS_ftruncate, made.get(), sizeof(Status)) != 0 ||
      sys::call(SYS_fcntl, made.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
    return;
  }
  // Under mlockall, accessible pages would all be made resident at once.
  const long address =
      sys::call(SYS_mmap, nullptr, sizeof(Status), PROT_NONE, MAP_SHARED, made.get(), 0);
  if (address < 0) return;
  sys::call(SYS_munlock, address, sizeof(Status));
  sys::call(SYS_madvise, address, sizeof(Status), MADV_DONTDUMP);
  if (sys::call(SYS_mprotect, address, sizeof(Status), PROT_READ | PROT_WRITE) != 0) {
    sys::call(SYS_munmap, address, sizeof(Status));
    return;
  }
  auto& offered = *pointer_to<Status>(static_cast<uintptr_t>(address));
  offered.process = sys::process_id();
  offered.rank = own_rank();
  offered.ring_is_free = !active();
  offered.magic = Ring::kMagic;
  if (offered.ring_is_free) use(&offered.ring);
  status.store(&offered);
  status_file.keep(std::move(made));
}

// The mapping stays, since the child of a raw clone may have threads by now.
void drop_status() {
  const Status* inherited = status.exchange(nullptr);
  if (inherited != nullptr && &ring() == &inherited->ring) use(nullptr);
  status_file.close_if_ours();
}

Status* own_status() { return status.load(); }

}  // namespace pinwatch::trace
