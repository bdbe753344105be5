#include "trace/trace.h"

#include <sys/mman.h>

#include "base/containers/arena.h"
#include "base/linux/descriptor.h"
#include "trace/internal.h"

namespace pinwatch::trace {
namespace {

constinit KeptDescriptor status_file;
constinit std::atomic<Status*> status{nullptr};  // offer_status() pairs with own_status()
constinit std::atomic<Status*> whole_status{nullptr};

// The ring's tables take 31 MiB, so they are mapped only once a tool has come.
constexpr size_t kHeadBytes = offsetof(Status, ring) + offsetof(Ring, modules);

}  // namespace

void offer_status(int32_t rank) {
  // Beyond this limit even an anonymous file raises SIGXFSZ.
  if (sys::limit_of(RLIMIT_FSIZE) < sizeof(Status)) return;
  Descriptor made(
      sys::status(SYS_memfd_create, Status::kFileName, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (sys::call(SYS_fchmod, made.get(), 0600) != 0 ||
      sys::call(SYS_ftruncate, made.get(), sizeof(Status)) != 0 ||
      sys::call(SYS_fcntl, made.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
    return;
  }
  const long address = sys::call(SYS_mmap, next_hint(page_size()), kHeadBytes,
                                 PROT_READ | PROT_WRITE, MAP_SHARED, made.get(), 0);
  if (address < 0) return;
  sys::call(SYS_madvise, address, kHeadBytes, MADV_DONTDUMP);
  auto& offered = *pointer_to<Status>(static_cast<uintptr_t>(address));
  offered.process = sys::process_id();
  offered.rank = rank;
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
  whole_status.store(nullptr);
  status_file.close_if_ours();
}

// mremap maps a shared file a second time without its descriptor, which the reader thread lacks. If
// the first mapping were locked, all of the second would be made resident.
Ring* with_tables(Ring& ring) {
  Status* const head = own_status();
  if (head == nullptr || &ring != &head->ring) return &ring;
  if (Status* none = nullptr; whole_status.load() == nullptr) {
    const long place = sys::call(SYS_mmap, next_hint(round_up(sizeof(Status), page_size())),
                                 sizeof(Status), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (place < 0) return nullptr;
    sys::call(SYS_munlock, head, kHeadBytes);
    if (sys::call(SYS_mremap, head, 0, sizeof(Status), MREMAP_MAYMOVE | MREMAP_FIXED, place) < 0 ||
        !whole_status.compare_exchange_strong(none,
                                              pointer_to<Status>(static_cast<uintptr_t>(place)))) {
      sys::call(SYS_munmap, place, sizeof(Status));
    }
  }
  Status* const whole = whole_status.load();
  return whole != nullptr ? &whole->ring : nullptr;
}

Status* own_status() { return status.load(); }

}  // namespace pinwatch::trace
