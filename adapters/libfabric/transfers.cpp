// A transfer lasts from its call until the program reads a completion with its context, or sees a
// counter move. It is followed only if one of those is certain to come. A counter does not say
// which transfers it has counted, and may trigger others, so each move ends all that are counted.
//
// A provider's tables serve all its objects, also those that another provider opens for its own
// use. So only the objects that the program opened itself have a record here.
#include "adapters/libfabric/transfers.h"

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include <span>
#include <tuple>

#include "adapters/detours.h"
#include "adapters/preload.h"
#include "adapters/sanitizer/transfers.h"
#include "base/containers/index.h"
#include "notifier/mapping_info.h"

namespace pinwatch::preload {
namespace {

using sanitizer::Locked;
using trace::Operation;

// A fabric, a domain, a completion queue, a counter or an endpoint.
struct Object : IntervalNode<Object> {
  // Of a completion queue. A transfer's context is the endpoint that began it.
  sanitizer::Queue transfers;
  size_t entry_bytes = 0;

  uint64_t count = 0;  // of a counter, as the program has last seen it

  // Of an endpoint.
  struct Direction {
    const fid* completions = nullptr;
    uint64_t usual_flags = 0;
    bool is_selective = false;
  };
  Direction sends;
  Direction receives;
  uint64_t counted = 0;     // the flags of the operations that a counter is bound to
  bool is_followed = true;  // we see all of its queues and counters
  bool is_named = false;    // as having a transfer that is not followed
};
PINWATCH_FORK_WIPED(Table<Object>, objects);

// The transfers that have no completion of their own. A later one may stand for theirs.
struct OnlyCounted {
  sanitizer::Queue sends;  // and reads and writes
  sanitizer::Queue receives;
  uint64_t serial_of_last_move = 0;
};
PINWATCH_FORK_WIPED(OnlyCounted, only_counted);

PINWATCH_THREAD_LOCAL bool is_opening_a_fabric = false;

// It needs the lock.
Object* find(const void* object) { return objects.find(address_of(object)); }

bool is_known(const void* object) {
  const Locked locked;
  return find(object) != nullptr;
}

// Returns false, and changes nothing, if the table is read-only.
template <class Around, class... Functions>
bool divert(Functions*&... places) {
  const auto is_writable = [](const void* place) {
    const auto memory = notifier::MappingInfo::of(Range::clamped(address_of(place), 1).pages());
    return !memory.unknown && !memory.read_only;
  };
  if (!is_writable(&std::get<0>(std::tie(places...)))) return false;
  (divert_through<Around>(places), ...);
  return true;
}

struct Close {
  int operator()(auto* close, fid* theirs) const {
    {
      const Locked locked;
      if (Object* object = find(theirs)) {
        object->transfers.end_all();
        only_counted.sends.end_all_of(theirs);
        only_counted.receives.end_all_of(theirs);
        for (const fid* bound : {object->sends.completions, object->receives.completions}) {
          if (Object* queue = find(bound)) queue->transfers.end_all_of(theirs);
        }
        objects.erase(*object);
      }
    }
    return close(theirs);
  }
};

template <class Fill>
bool add(fid& theirs, Fill fill) {
  const SavedErrno saved;
  if (!divert<Close>(theirs.ops->close)) return false;
  const Locked locked;
  Object* const object = objects.add(address_of(&theirs), sanitizer::arena());
  if (object != nullptr) fill(*object);
  return object != nullptr;
}

// ---- Transfers

struct Call {
  std::span<const iovec> pieces;
  void* context;
  std::optional<uint64_t> flags;  // nothing for the endpoint's usual ones
};

void* last_of(auto... arguments) {
  return std::get<sizeof...(arguments) - 1>(std::tuple(arguments...));
}

bool no_counter_has_moved(sanitizer::Transfer& transfer) {
  return transfer.request.serial > only_counted.serial_of_last_move;
}

// In the order of trace::Operation.
constexpr std::array<uint64_t, 4> kFlagOfOperation{FI_SEND, FI_RECV, FI_WRITE, FI_READ};

template <Operation kOperation>
struct Start {
  // fi_send and its like, whose last argument is the context.
  ssize_t operator()(auto* original, fid_ep* endpoint, auto* buffer, size_t length,
                     void* description, auto... rest) const {
    const iovec piece{pointer_to(address_of(buffer)), length};
    return follow(endpoint, {{&piece, 1}, last_of(rest...), std::nullopt},
                  [&] { return original(endpoint, buffer, length, description, rest...); });
  }

  // fi_sendv and its like.
  ssize_t operator()(auto* original, fid_ep* endpoint, const iovec* pieces, void** descriptions,
                     size_t count, auto... rest) const {
    return follow(endpoint, {{pieces, count}, last_of(rest...), std::nullopt},
                  [&] { return original(endpoint, pieces, descriptions, count, rest...); });
  }

  // fi_sendmsg and its like.
  ssize_t operator()(auto* original, fid_ep* endpoint, const auto* message, uint64_t flags) const {
    return follow(endpoint, {{message->msg_iov, message->iov_count}, message->context, flags},
                  [&] { return original(endpoint, message, flags); });
  }

  static ssize_t follow(fid_ep* endpoint, const Call& call, FunctionRef<ssize_t()> start) {
    const bool has_bytes = std::ranges::any_of(call.pieces, &iovec::iov_len);
    const Recorded recorded = has_bytes && is_known(endpoint) ? record(endpoint, call) : Recorded{};
    if (recorded.is_first_gap) trace::unfollowed(trace::Gap::kEndpoint);
    const ssize_t error = start();
    if (recorded.queue == nullptr) return error;
    if (error == 0) {
      trace::followed(trace::Kind::kLibfabric, 1);
    } else {
      const Locked locked;
      recorded.queue->end_between(recorded.serial, recorded.serial);
    }
    return error;
  }

  struct Recorded {
    sanitizer::Queue* queue = nullptr;  // it cannot be closed before the endpoint
    uint64_t serial = 0;
    bool is_first_gap = false;
  };

  static Recorded record(fid_ep* endpoint, const Call& call) {
    sanitizer::Post post;
    Object* const object = find(endpoint);
    if (object == nullptr) return {};
    const Object::Direction& direction =
        kOperation == Operation::kReceive ? object->receives : object->sends;
    const uint64_t flags = call.flags.value_or(direction.usual_flags);
    if ((flags & (FI_INJECT | FI_PEEK | FI_DISCARD)) != 0) return {};
    const bool is_counted =
        (object->counted & kFlagOfOperation[static_cast<size_t>(kOperation)]) != 0;
    Object* const completions = find(direction.completions);
    const bool completes =
        completions != nullptr && (!direction.is_selective || (flags & FI_COMPLETION) != 0);
    if (!object->is_followed || (!completes && !is_counted)) {
      return {.is_first_gap = !std::exchange(object->is_named, true)};
    }
    auto& uncompleted =
        kOperation == Operation::kReceive ? only_counted.receives : only_counted.sends;
    sanitizer::Queue& queue = completes ? completions->transfers : uncompleted;
    const sanitizer::Request request{
        .id = address_of(call.context),
        .holder = trace::Kind::kLibfabric,
        .operation = kOperation,
        .serial = sanitizer::next_serial(),
        .is_still_held = object->counted != 0 ? no_counter_has_moved : nullptr,
        .context = endpoint};
    for (const iovec& piece : call.pieces) {
      post.add(queue, request, Range::clamped(address_of(piece.iov_base), piece.iov_len));
    }
    post.count_nothing();
    return {&queue, request.serial};
  }
};

void follow_messages(auto* table) {
  if (table == nullptr) return;
  divert<Start<Operation::kReceive>>(table->recv, table->recvv, table->recvmsg);
  divert<Start<Operation::kSend>>(table->send, table->sendv, table->sendmsg, table->senddata);
}

// A provider may choose its tables as late as when the endpoint is enabled.
void follow_transfers_of(fid_ep& endpoint) {
  const SavedErrno saved;
  follow_messages(endpoint.msg);
  follow_messages(endpoint.tagged);
  if (fi_ops_rma* table = endpoint.rma) {
    divert<Start<Operation::kRead>>(table->read, table->readv, table->readmsg);
    divert<Start<Operation::kWrite>>(table->write, table->writev, table->writemsg,
                                     table->writedata);
  }
}

// Every format of entry starts with the context, and so does that of an error. Transfers that share
// a context cannot be told apart, and all end with the first.
struct Read {
  ssize_t operator()(auto* read, fid_cq* theirs, auto* entries, auto... rest) const {
    const ssize_t count = read(theirs, entries, rest...);
    if (count <= 0) return count;
    const Locked locked;
    Object* queue = find(theirs);
    const size_t read_entries =
        std::is_void_v<std::remove_pointer_t<decltype(entries)>> ? static_cast<size_t>(count) : 1;
    for (size_t index = 0; queue != nullptr && index < read_entries; ++index) {
      const uintptr_t entry = address_of(entries) + index * queue->entry_bytes;
      queue->transfers.end_all_with(address_of(pointer_to<fi_cq_entry>(entry)->op_context));
      const bool is_a_receive = queue->entry_bytes >= sizeof(fi_cq_msg_entry) &&
                                (pointer_to<fi_cq_msg_entry>(entry)->flags & FI_RECV) != 0;
      only_counted.receives.end_all();
      if (!is_a_receive) only_counted.sends.end_all();
    }
    return count;
  }
};

// Nothing stands for a value that is not known.
void note_count(const fid_cntr* theirs, std::optional<uint64_t> value) {
  const Locked locked;
  Object* const counter = find(theirs);
  if (counter == nullptr || value == counter->count) return;
  counter->count = value.value_or(UINT64_MAX);
  only_counted.serial_of_last_move = sanitizer::next_serial();
  only_counted.sends.end_all();
  only_counted.receives.end_all();
}

struct ReadCount {
  uint64_t operator()(auto* read, fid_cntr* theirs) const {
    const uint64_t value = read(theirs);
    note_count(theirs, value);
    return value;
  }
};

// fi_cntr_wait, fi_cntr_set, fi_cntr_add and fi_cntr_readerr.
struct MayMoveCount {
  auto operator()(auto* original, fid_cntr* theirs, auto... rest) const {
    const auto result = original(theirs, rest...);
    const bool is_news =
        sizeof...(rest) == 0 ? result != 0 : std::cmp_not_equal(result, -FI_ETIMEDOUT);
    if (is_news) note_count(theirs, std::nullopt);
    return result;
  }
};

// ---- Opening and binding

struct Bind {
  int operator()(auto* bind, fid* theirs, fid* bound, uint64_t flags) const {
    const int error = bind(theirs, bound, flags);
    const Locked locked;
    Object* endpoint = error == 0 ? find(theirs) : nullptr;
    if (endpoint == nullptr) return error;
    if (bound->fclass == FI_CLASS_CNTR) endpoint->counted |= flags;
    endpoint->is_followed &=
        find(bound) != nullptr || (bound->fclass != FI_CLASS_CNTR && bound->fclass != FI_CLASS_CQ);
    for (auto [direction, its_flags] :
         {std::pair<Object::Direction*, uint64_t>(&endpoint->sends, FI_SEND | FI_READ | FI_WRITE),
          {&endpoint->receives, FI_RECV}}) {
      if ((flags & its_flags) == 0 || bound->fclass != FI_CLASS_CQ) continue;
      direction->completions = bound;
      direction->is_selective = (flags & FI_SELECTIVE_COMPLETION) != 0;
    }
    return 0;
  }
};

struct Control {
  int operator()(auto* control, fid* theirs, int command, void* argument) const {
    const int error = control(theirs, command, argument);
    if (error != 0 || theirs->fclass != FI_CLASS_EP || !is_known(theirs)) return error;
    if (command == FI_ENABLE) follow_transfers_of(*reinterpret_cast<fid_ep*>(theirs));
    if (command != FI_SETOPSFLAG) return 0;
    const uint64_t flags = *static_cast<const uint64_t*>(argument);
    const Locked locked;
    if (Object* endpoint = find(theirs)) {
      ((flags & FI_TRANSMIT) != 0 ? endpoint->sends : endpoint->receives).usual_flags = flags;
    }
    return 0;
  }
};

void follow(fid_domain& domain, const fi_info* /*info*/);

void follow(fid_ep& endpoint, const fi_info* info) {
  if (endpoint.fid.fclass == FI_CLASS_SEP || info->tx_attr == nullptr || info->rx_attr == nullptr ||
      !divert<Bind>(endpoint.fid.ops->bind) || !divert<Control>(endpoint.fid.ops->control)) {
    return trace::unfollowed(trace::Gap::kEndpoint);
  }
  follow_transfers_of(endpoint);
  add(endpoint.fid, [&](Object& object) {
    object.sends.usual_flags = info->tx_attr->op_flags;
    object.receives.usual_flags = info->rx_attr->op_flags;
  });
}

void follow(fid_cq& queue, const fi_cq_attr* attributes) {
  constexpr std::array<size_t, 5> kEntryBytes{0, sizeof(fi_cq_entry), sizeof(fi_cq_msg_entry),
                                              sizeof(fi_cq_data_entry), sizeof(fi_cq_tagged_entry)};
  const auto format = static_cast<size_t>(attributes->format);
  fi_ops_cq& table = *queue.ops;
  if (format != FI_CQ_FORMAT_UNSPEC && format < kEntryBytes.size() &&
      divert<Read>(table.read, table.readfrom, table.readerr, table.sread, table.sreadfrom)) {
    add(queue.fid, [&](Object& object) { object.entry_bytes = kEntryBytes[format]; });
  }
}

// A shared receive context.
void follow(fid_ep& /*shared*/, const fi_rx_attr* /*attributes*/) {
  trace::unfollowed(trace::Gap::kEndpoint);
}

void follow(fid_cntr& counter, const fi_cntr_attr* /*attributes*/) {
  fi_ops_cntr& table = *counter.ops;
  if (divert<ReadCount>(table.read) &&
      divert<MayMoveCount>(table.readerr, table.set, table.add, table.wait)) {
    add(counter.fid, [](Object&) {});
  }
}

struct Open {
  int operator()(auto* open, auto* parent, auto* attributes, auto** opened, void* context) const {
    const int error = open(parent, attributes, opened, context);
    if (error == 0 && is_known(parent)) follow(**opened, attributes);
    return error;
  }
};

void follow(fid_domain& domain, const fi_info* /*info*/) {
  fi_ops_domain& table = *domain.ops;
  if (!divert<Open>(table.cq_open, table.cntr_open, table.endpoint, table.scalable_ep,
                    table.srx_ctx) ||
      !add(domain.fid, [](Object&) {})) {
    trace::unfollowed(trace::Gap::kEndpoint);
  }
}

}  // namespace

int open_and_follow(FunctionRef<int()> open, fid_fabric** fabric) {
  const bool is_nested = std::exchange(is_opening_a_fabric, true);
  const int error = open();
  is_opening_a_fabric = is_nested;
  if (error != 0 || is_nested || !sanitizes()) return error;
  if (!divert<Open>((*fabric)->ops->domain) || !add((*fabric)->fid, [](Object&) {})) {
    trace::unfollowed(trace::Gap::kEndpoint);
  }
  return 0;
}

}  // namespace pinwatch::preload
