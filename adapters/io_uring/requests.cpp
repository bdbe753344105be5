// A program takes completions by inline functions. So we read the completion queue ourselves, at
// each submission and before an error is reported. An entry stays there after the program has taken
// it, until the kernel comes round again.
#include "adapters/io_uring/requests.h"

#include "adapters/preload.h"
#include "adapters/sanitizer/transfers.h"
#include "base/containers/index.h"
#include "base/linux/mappings.h"

namespace pinwatch::preload {
namespace {

using trace::Operation;

// Later flags may give the queues entries of mixed sizes.
constexpr unsigned kKnownFlags = (1U << 18) - 1;

struct Ring : sanitizer::Queue, IntervalNode<Ring> {
  const unsigned* tail = nullptr;
  const io_uring_cqe* completions = nullptr;
  unsigned entries = 0;
  unsigned stride = 1;
  unsigned seen = 0;

  [[nodiscard]] unsigned produced() const { return __atomic_load_n(tail, __ATOMIC_ACQUIRE); }

  // Requests that share their user_data cannot be told apart, and all end with the first.
  void read_completions() {
    const unsigned from = seen;
    for (const unsigned to = produced(); seen != to && size() != 0 && to - from <= entries;
         ++seen) {
      const io_uring_cqe& entry = completions[size_t{seen % entries} * stride];
      if ((entry.flags & IORING_CQE_F_MORE) == 0) end_all_with(entry.user_data);
    }
    if (produced() - from > entries) end_all();
    if (size() == 0) seen = produced();
  }
};

PINWATCH_FORK_WIPED(Table<Ring>, rings);  // by the address of their completions

// A program can unmap a ring without io_uring_queue_exit.
bool is_still_held(sanitizer::Transfer& transfer) {
  auto& ring = static_cast<Ring&>(*transfer.queue);
  const Range memory = Range::clamped(address_of(ring.completions),
                                      sizeof(io_uring_cqe) * ring.entries * ring.stride)
                           .hull(Range::clamped(address_of(ring.tail), sizeof(*ring.tail)))
                           .pages();
  if (!is_mapped(memory)) return false;
  ring.read_completions();
  return transfer.queue != nullptr;
}

std::optional<Operation> use_of_fixed_buffer(const io_uring_sqe& entry) {
  if (entry.opcode == IORING_OP_READ_FIXED) return Operation::kRead;
  if (entry.opcode == IORING_OP_WRITE_FIXED) return Operation::kWrite;
  const bool sends =
      entry.opcode == IORING_OP_SEND_ZC && (entry.ioprio & IORING_RECVSEND_FIXED_BUF) != 0;
  return sends ? std::optional(Operation::kSend) : std::nullopt;
}

// Null if there is no memory. It needs the lock.
Ring* record_of(const io_uring& theirs) {
  Ring* ring = rings.find(address_of(theirs.cq.cqes));
  if (ring == nullptr) ring = rings.add(address_of(theirs.cq.cqes), sanitizer::arena());
  if (ring == nullptr) return nullptr;
  ring->tail = theirs.cq.ktail;
  ring->completions = theirs.cq.cqes;
  ring->entries = *theirs.cq.kring_entries;
  ring->stride = (theirs.flags & IORING_SETUP_CQE32) != 0 ? 2 : 1;
  return ring;
}

}  // namespace

void before_submit(const io_uring& ring) {
  if (!sanitizes()) return;
  if ((ring.flags & ~kKnownFlags) != 0) {
    return sanitizer::name_once<trace::Gap::kRing>(static_cast<uint64_t>(ring.ring_fd));
  }
  sanitizer::Post post;
  Ring* const record = record_of(ring);
  if (record != nullptr) record->read_completions();
  const size_t stride = (ring.flags & IORING_SETUP_SQE128) != 0 ? 2 : 1;
  bool may_be_silent = false;  // a link that fails can take the completions of the next ones along
  for (unsigned index = ring.sq.sqe_head; index != ring.sq.sqe_tail; ++index) {
    const io_uring_sqe& entry = ring.sq.sqes[(index & *ring.sq.kring_mask) * stride];
    may_be_silent |= (entry.flags & IOSQE_CQE_SKIP_SUCCESS) != 0;
    if (const std::optional<Operation> operation = use_of_fixed_buffer(entry)) {
      post.add(may_be_silent ? nullptr : record,
               {.id = entry.user_data,
                .holder = trace::Kind::kIoUring,
                .operation = *operation,
                .serial = sanitizer::next_serial(),
                .is_still_held = is_still_held},
               Range::clamped(entry.addr, entry.len), static_cast<uintptr_t>(ring.ring_fd),
               entry.buf_index);
    }
    may_be_silent &= (entry.flags & (IOSQE_IO_LINK | IOSQE_IO_HARDLINK)) != 0;
  }
}

void forget_requests_of(const io_uring& ring) {
  if (!sanitizes()) return;
  const sanitizer::Locked locked;
  if (Ring* record = rings.find(address_of(ring.cq.cqes))) {
    record->end_all();
    rings.erase(*record);
  }
}

}  // namespace pinwatch::preload
