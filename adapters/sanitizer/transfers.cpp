#include "adapters/sanitizer/transfers.h"

#include "adapters/preload.h"
#include "adapters/sanitizer/keys.h"
#include "adapters/sanitizer/quarantine.h"
#include "base/containers/index.h"
#include "notifier/notifier.h"
#include "trace/trace.h"

namespace pinwatch::sanitizer {
namespace {

struct State {
  Pool<Transfer> pool{};
  IntervalTree<Transfer> watched;
  Index<Transfer, ByNumber> by_id;
};
PINWATCH_FORK_WIPED(State, state);

bool is_found_by_id(const Request& request) { return request.holder != trace::Kind::kVerbs; }
// Many transfers may have one id, such as a null context, and must not be looked through for
// another queue's.
uint64_t number_of(const Queue* queue, uint64_t id) {
  return (id + address_of(queue)) % UINT64_MAX;
}

void stop_watching(Transfer& transfer) {
  if (!std::exchange(transfer.is_watched, false)) return;
  state.watched.remove(transfer);
  if (Key* key = std::exchange(transfer.local_key, nullptr)) key->transfers.remove(transfer);
}

trace::Event error_for(const Transfer& transfer) {
  const Key* key = transfer.local_key;
  const trace::Registration unknown{.range = transfer.bytes, .kind = transfer.request.holder};
  return {{.type = trace::Type::kInFlight,
           .operation = transfer.request.operation,
           .range = transfer.bytes,
           .registration = key != nullptr ? key->shown : unknown},
          {.own = transfer.posted_at,
           .registered_at = key != nullptr ? key->registered_at : trace::Stack::kNone}};
}

// A transfer into a freed block is found by the quarantine's own check.
std::optional<trace::Event> stale_use(const Key& key, const Request& request, Range bytes) {
  const bool reads_the_buffer =
      request.operation == trace::Operation::kSend || request.operation == trace::Operation::kWrite;
  const auto freed_at = reads_the_buffer ? quarantine::where_freed(bytes) : std::nullopt;
  if (!freed_at) return key.guard->stale_use(bytes);
  return trace::Event{{.type = trace::Type::kStaleKey,
                       .cause = PINWATCH_FREED,
                       .source = PINWATCH_FROM_HOOK,
                       .range = bytes,
                       .registration = key.shown},
                      {.released_at = *freed_at}};
}

// `next` gives a transfer that is still watched, or null. The oldest request is the one to report,
// but a middleware's comes before the work requests that serve it.
template <class Next>
std::optional<trace::Event> release_each(Next next) {
  std::optional<trace::Event> error;
  std::pair<bool, uint64_t> best{true, UINT64_MAX};
  while (Transfer* transfer = next()) {
    const Request& request = transfer->request;
    const std::pair order(request.holder == trace::Kind::kVerbs, request.serial);
    if (order < best && (request.is_still_held == nullptr || request.is_still_held(*transfer))) {
      best = order;
      error = error_for(*transfer);
    }
    stop_watching(*transfer);
  }
  return error;
}

}  // namespace

void Queue::end(Transfer& transfer) {
  stop_watching(transfer);
  if (is_found_by_id(transfer.request)) state.by_id.remove(transfer);
  transfers_.remove(transfer);
  --size_;
  transfer.queue = nullptr;
  state.pool.give_back(&transfer);
}

void Queue::end_all() {
  end_while([](const Transfer&) { return true; });
}

void Queue::end_between(uint64_t first, uint64_t last) {
  for (Transfer* next = transfers_.last(); next != nullptr && next->request.serial >= first;) {
    Transfer& transfer = *std::exchange(next, Transfers::previous(*next));
    if (transfer.request.serial <= last) end(transfer);
  }
}

void Queue::end_all_with(uint64_t id) {
  const auto matches = [&](const Transfer& other) {
    return other.queue == this && other.request.id == id;
  };
  while (Transfer* transfer = state.by_id.find(number_of(this, id), matches)) end(*transfer);
}

void Queue::end_all_of(const void* context) {
  transfers_.for_each([&](Transfer& transfer) {
    if (transfer.request.context == context) end(transfer);
  });
}

void Queue::end_oldest_with(uint64_t id) {
  Transfer* next = find([&](const Transfer& other) { return other.request.id == id; });
  const uint64_t serial = next != nullptr ? next->request.serial : 0;
  while (next != nullptr && next->request.serial == serial) {
    end(*std::exchange(next, Transfers::next(*next)));
  }
}

Post::Post(Buffers buffers) {
  if (buffers == Buffers::kSome && preload::settings().check_keys) {
    const CallerState caller;
    notifier::wait_for_events();
    if (preload::sanitizes()) stack_ = trace::current_stack();
  }
  locked_.emplace();
}

Post::~Post() {
  locked_.reset();
  if (followed_ != 0) trace::followed(holder_, followed_);
  if (!stale_use_) return;
  stale_use_->facts.thread = sys::thread_id();
  stale_use_->stacks.own = trace::current_stack();
  trace::write(*stale_use_);
}

void Post::add(Queue* queue, const Request& request, Range named, uintptr_t owner, uint32_t lkey) {
  Key* key = find_key(owner, lkey);
  if (key != nullptr && named.start < key->iova) key = nullptr;  // the device will refuse it
  const Range bytes = key != nullptr ? named.rebased(key->iova, key->shown.range.start) : named;
  if (key != nullptr && key->guard != nullptr && !stale_use_) {
    stale_use_ = stale_use(*key, request, bytes);
    if (stale_use_) stale_use_->stacks.registered_at = key->registered_at;
  }
  if (queue != nullptr) add(*queue, request, bytes, key);
}

// Without memory for the record, the transfer goes unchecked.
void Post::add(Queue& queue, const Request& request, Range bytes, Key* key) {
  Transfer* transfer = state.pool.take(arena());
  if (transfer == nullptr) return;
  transfer->request = request;
  transfer->bytes = bytes;
  transfer->posted_at = stack_;
  transfer->queue = &queue;
  queue.transfers_.append(*transfer);
  ++queue.size_;
  if (is_found_by_id(request)) state.by_id.insert(*transfer, number_of(&queue, request.id));
  if (bytes.empty() || !preload::sanitizes()) return;
  holder_ = request.holder;
  if (std::exchange(last_serial_, request.serial) != request.serial) ++followed_;
  const Range host_bytes = key != nullptr && key->host_bytes().empty() ? Range{} : bytes;
  transfer->is_watched = true;
  transfer->IntervalNode<Transfer>::key = host_bytes;
  state.watched.insert(*transfer);
  note_interest(host_bytes);
  transfer->local_key = key;
  if (key != nullptr) key->transfers.append(*transfer);
}

std::optional<trace::Event> release_transfers_in(Range bytes) {
  return release_each([&] { return state.watched.first(bytes); });
}

std::optional<trace::Event> release_transfers_of(Key& key) {
  return release_each([&] { return key.transfers.first(); });
}

void report_release(std::optional<trace::Event> error, uint32_t cause) {
  if (!error) return;
  const trace::Origin origin = trace::capture();
  error->facts.thread = origin.thread;
  error->facts.cause = cause;
  error->facts.source = PINWATCH_FROM_HOOK;
  error->stacks.released_at = origin.stack;
  trace::write(*error);
}

}  // namespace pinwatch::sanitizer
