// libpinwatch-ucp.so: shows the sanitizer the buffers that UCX holds for a transfer. It is a
// library of its own, so that no message of a program that is not being checked passes through it.
//
// A transfer is known by the request that UCX returns, from then until the program frees that. When
// its buffer is released, UCX is asked whether it has completed. So no argument is changed.
//
// A put or get by an _nbi call has no request. It is known by its endpoint, and lasts until the
// program begins a flush, a fence or a close.
//
// UCX's headers differ from version to version. Each argument of these calls fits a word, and none
// has more than seven, so each interposer passes seven words on.
#include <span>
#include <tuple>

#include "adapters/sanitizer/transfers.h"
#include "base/loader/loader.h"
#include "base/loader/search_order.h"

namespace pinwatch::preload {
namespace {

using trace::Operation;
using Word = uintptr_t;

constexpr Word kUnsupported = static_cast<Word>(-22);  // UCS_ERR_UNSUPPORTED
constexpr Word kFirstError = static_cast<Word>(-100);
constexpr int8_t kInProgress = 1;

// A datatype has its class in the low bits, and above them the size of a contiguous element.
constexpr unsigned kClassBits = 3;
constexpr Word kContiguous = 0;
constexpr Word kVector = 2;
constexpr Word kBytes = 1 << kClassBits;

// The start of ucp_request_param_t.
struct Parameters {
  static constexpr uint32_t kHasRequest = 1;
  static constexpr uint32_t kHasDatatype = 8;

  uint32_t has;
  uint32_t flags;
  void* request;
  void* callback;
  Word datatype;
};

using Arguments = std::array<Word, 7>;

// Where a function has its datatype.
enum Datatype : uint8_t { kInParameters, kAfterTheCount, kIsBytes, kIsBytesWithoutRequest };

struct Function {
  const char* name;
  Operation operation;
  size_t buffer;  // the index of that argument, which the count follows
  Datatype datatype;
  size_t parameters = 0;
};

// Nothing if the transfer cannot be followed: the memory of a request that the caller brings can go
// without any call.
std::optional<Word> datatype_of(const Function& function, const Arguments& arguments) {
  if (function.datatype >= kIsBytes) return kBytes;
  if (function.datatype == kAfterTheCount) return arguments[function.buffer + 2];
  const Parameters& given = *pointer_to<Parameters>(arguments[function.parameters]);
  if ((given.has & Parameters::kHasRequest) != 0) return std::nullopt;
  return (given.has & Parameters::kHasDatatype) != 0 ? given.datatype : kBytes;
}

PINWATCH_FORK_WIPED(sanitizer::Queue, transfers);        // by request
PINWATCH_FORK_WIPED(sanitizer::Queue, without_request);  // by endpoint

// What a call from one place in the program is bound to.
struct Binding {
  const void* caller;
  const char* name;
  uint64_t loads;  // UCX may have been closed and opened again since
  void* function;
  void* check_status;  // null if the transfers of this call are not followed
};
PINWATCH_THREAD_LOCAL std::array<Binding, 64> bindings{};

// Older versions run a request's callback, which may free the buffer, before they mark it complete.
bool is_recent(const link_map& scope) {
  unsigned major = 0;
  unsigned minor = 0;
  unsigned release = 0;
  auto* get_version = reinterpret_cast<void (*)(unsigned*, unsigned*, unsigned*)>(
      search_order::in_scope_of(scope, "ucp_get_version"));
  if (get_version != nullptr) get_version(&major, &minor, &release);
  return std::pair(major, minor) >= std::pair(1U, 13U);
}

Binding binding_of(const char* name, const void* caller) {
  Binding& known = bindings[(address_of(caller) * 0x9e3779b97f4a7c15 >> 32) % bindings.size()];
  const uint64_t loads = count_loads();
  if (known.caller == caller && known.name == name && known.loads == loads) return known;
  const SavedErrno saved;
  void* const function = search_order::definition_for(caller, name);
  const link_map* const scope = object_of(function);
  const bool is_followed = scope != nullptr && object_of(caller) != scope && is_recent(*scope);
  if (scope != nullptr && object_of(caller) != scope && !is_followed) {
    sanitizer::name_once<trace::Gap::kUcxTransfer>();
  }
  // A transfer that is still recorded after the program has closed UCX is checked too.
  if (is_followed) keep_loaded(*scope);
  void* const check_status =
      is_followed ? search_order::in_scope_of(*scope, "ucp_request_check_status") : nullptr;
  return known = {caller, name, loads, function, check_status};
}

bool is_still_held(sanitizer::Transfer& transfer) {
  const sanitizer::Request& request = transfer.request;
  return reinterpret_cast<int8_t (*)(Word)>(request.context)(request.id) == kInProgress;
}

void record(const sanitizer::Request& request, Word start, Word count, Word datatype) {
  const Word kind = datatype % (1 << kClassBits);
  if (kind != kContiguous && kind != kVector) sanitizer::name_once<trace::Gap::kUcxTransfer>();
  sanitizer::Post post;
  transfers.end_all_with(request.id);
  if (kind == kContiguous) {
    post.add(transfers, request, Range::clamped(start, count * (datatype >> kClassBits)));
  }
  for (const iovec& piece : std::span(pointer_to<iovec>(start), kind == kVector ? count : 0)) {
    post.add(transfers, request, Range::clamped(address_of(piece.iov_base), piece.iov_len));
  }
}

Word pass_on(const Binding& binding, const Arguments& arguments) {
  auto* const function =
      reinterpret_cast<Word (*)(Word, Word, Word, Word, Word, Word, Word)>(binding.function);
  return function != nullptr ? std::apply(function, arguments) : kUnsupported;
}

Word start_transfer(const Function& function, const void* caller, const Arguments& arguments) {
  const Binding binding = binding_of(function.name, caller);
  if (binding.check_status == nullptr) return pass_on(binding, arguments);
  const std::optional<Word> datatype = datatype_of(function, arguments);
  const Word request = pass_on(binding, arguments);
  if (function.datatype == kIsBytesWithoutRequest) {
    if (static_cast<int8_t>(request) != kInProgress) return request;
    sanitizer::Post().add(
        without_request,
        {.id = arguments[0], .holder = trace::Kind::kUcx, .operation = function.operation},
        Range::clamped(arguments[1], arguments[2]));
  } else if (request != 0 && request < kFirstError && datatype) {
    record({.id = request,
            .holder = trace::Kind::kUcx,
            .operation = function.operation,
            .is_still_held = is_still_held,
            .context = binding.check_status},
           arguments[function.buffer], arguments[function.buffer + 1], *datatype);
  }
  return request;
}

// What a call ends. We do not know which requests and endpoints are whose.
enum Ends : uint8_t { kRequest, kPutsOfEndpoint, kPutsOfWorker, kWorker };

Word end_transfers(const char* name, Ends ends, const void* caller, const Arguments& arguments) {
  const Binding binding = binding_of(name, caller);
  {
    const sanitizer::Locked locked;
    if (ends == kRequest) transfers.end_all_with(arguments[0]);
    if (ends == kPutsOfEndpoint) without_request.end_all_with(arguments[0]);
    if (ends >= kPutsOfWorker) without_request.end_all();
    if (ends == kWorker) transfers.end_all();
  }
  return pass_on(binding, arguments);
}

}  // namespace

#define PINWATCH_TRANSFER(name, ...)                                                             \
  [[gnu::no_sanitize_address]] PINWATCH_EXPORT Word name(Word a, Word b, Word c, Word d, Word e, \
                                                         Word f, Word g) {                       \
    return start_transfer({__func__, __VA_ARGS__}, __builtin_return_address(0),                  \
                          {a, b, c, d, e, f, g});                                                \
  }
#define PINWATCH_END(name, ends)                                                  \
  PINWATCH_EXPORT Word name(Word a, Word b, Word c) {                             \
    return end_transfers(__func__, ends, __builtin_return_address(0), {a, b, c}); \
  }

extern "C" {

PINWATCH_TRANSFER(ucp_tag_send_nbx, Operation::kSend, 1, kInParameters, 4)
PINWATCH_TRANSFER(ucp_tag_send_sync_nbx, Operation::kSend, 1, kInParameters, 4)
PINWATCH_TRANSFER(ucp_tag_recv_nbx, Operation::kReceive, 1, kInParameters, 5)
PINWATCH_TRANSFER(ucp_tag_msg_recv_nbx, Operation::kReceive, 1, kInParameters, 4)
PINWATCH_TRANSFER(ucp_stream_send_nbx, Operation::kSend, 1, kInParameters, 3)
PINWATCH_TRANSFER(ucp_stream_recv_nbx, Operation::kReceive, 1, kInParameters, 4)
PINWATCH_TRANSFER(ucp_am_send_nbx, Operation::kSend, 4, kInParameters, 6)
PINWATCH_TRANSFER(ucp_am_recv_data_nbx, Operation::kReceive, 2, kInParameters, 4)
PINWATCH_TRANSFER(ucp_put_nbx, Operation::kWrite, 1, kInParameters, 5)
PINWATCH_TRANSFER(ucp_get_nbx, Operation::kRead, 1, kInParameters, 5)
PINWATCH_TRANSFER(ucp_tag_send_nb, Operation::kSend, 1, kAfterTheCount)
PINWATCH_TRANSFER(ucp_tag_send_sync_nb, Operation::kSend, 1, kAfterTheCount)
PINWATCH_TRANSFER(ucp_tag_recv_nb, Operation::kReceive, 1, kAfterTheCount)
PINWATCH_TRANSFER(ucp_tag_msg_recv_nb, Operation::kReceive, 1, kAfterTheCount)
PINWATCH_TRANSFER(ucp_put_nb, Operation::kWrite, 1, kIsBytes)
PINWATCH_TRANSFER(ucp_get_nb, Operation::kRead, 1, kIsBytes)
PINWATCH_TRANSFER(ucp_put_nbi, Operation::kWrite, 1, kIsBytesWithoutRequest)
PINWATCH_TRANSFER(ucp_get_nbi, Operation::kRead, 1, kIsBytesWithoutRequest)

PINWATCH_END(ucp_request_free, kRequest)
PINWATCH_END(ucp_request_release, kRequest)
PINWATCH_END(ucp_ep_flush, kPutsOfEndpoint)
PINWATCH_END(ucp_ep_flush_nb, kPutsOfEndpoint)
PINWATCH_END(ucp_ep_flush_nbx, kPutsOfEndpoint)
PINWATCH_END(ucp_ep_close_nb, kPutsOfEndpoint)
PINWATCH_END(ucp_ep_close_nbx, kPutsOfEndpoint)
PINWATCH_END(ucp_ep_destroy, kPutsOfEndpoint)
PINWATCH_END(ucp_disconnect_nb, kPutsOfEndpoint)
PINWATCH_END(ucp_worker_fence, kPutsOfWorker)
PINWATCH_END(ucp_worker_flush, kPutsOfWorker)
PINWATCH_END(ucp_worker_flush_nb, kPutsOfWorker)
PINWATCH_END(ucp_worker_flush_nbx, kPutsOfWorker)
PINWATCH_END(ucp_worker_destroy, kWorker)

}  // extern "C"

}  // namespace pinwatch::preload
