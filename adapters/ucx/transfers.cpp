// libpinwatch-ucp.so: shows the sanitizer the buffers that UCX holds for a transfer. It is a
// library of its own, so that no message of a program that is not being checked passes through it.
//
// A transfer is known by the request that UCX returns, from then until the program frees that. When
// its buffer is released, UCX is asked whether it has completed. So no argument is changed.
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
enum Datatype : uint8_t { kInParameters, kAfterTheCount, kIsBytes };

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
  if (function.datatype == kIsBytes) return kBytes;
  if (function.datatype == kAfterTheCount) return arguments[function.buffer + 2];
  const Parameters& given = *pointer_to<Parameters>(arguments[function.parameters]);
  if ((given.has & Parameters::kHasRequest) != 0) return std::nullopt;
  return (given.has & Parameters::kHasDatatype) != 0 ? given.datatype : kBytes;
}

PINWATCH_FORK_WIPED(sanitizer::Queue, transfers);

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
  sanitizer::Post post;
  transfers.end_all_with(request.id);
  const Word kind = datatype % (1 << kClassBits);
  if (kind == kContiguous) {
    post.add(transfers, request, Range::clamped(start, count * (datatype >> kClassBits)));
  }
  for (const iovec& piece : std::span(pointer_to<iovec>(start), kind == kVector ? count : 0)) {
    post.add(transfers, request, Range::clamped(address_of(piece.iov_base), piece.iov_len));
  }
}

Word start_transfer(const Function& function, const void* caller, const Arguments& arguments) {
  const Binding binding = binding_of(function.name, caller);
  if (binding.function == nullptr) return kUnsupported;
  const std::optional<Word> datatype = datatype_of(function, arguments);
  const Word request = std::apply(
      reinterpret_cast<Word (*)(Word, Word, Word, Word, Word, Word, Word)>(binding.function),
      arguments);
  if (request != 0 && request < kFirstError && datatype && binding.check_status != nullptr) {
    record({.id = request,
            .holder = trace::Kind::kUcx,
            .operation = function.operation,
            .is_still_held = is_still_held,
            .context = binding.check_status},
           arguments[function.buffer], arguments[function.buffer + 1], *datatype);
  }
  return request;
}

// The requests of a worker go with it, and we do not know which are whose.
void end_transfers(const char* name, const void* caller, Word argument, bool is_request) {
  const Binding binding = binding_of(name, caller);
  {
    const sanitizer::Locked locked;
    is_request ? transfers.end_all_with(argument) : transfers.end_all();
  }
  if (binding.function != nullptr) reinterpret_cast<void (*)(Word)>(binding.function)(argument);
}

}  // namespace

#define PINWATCH_TRANSFER(name, ...)                                                             \
  [[gnu::no_sanitize_address]] PINWATCH_EXPORT Word name(Word a, Word b, Word c, Word d, Word e, \
                                                         Word f, Word g) {                       \
    return start_transfer({__func__, __VA_ARGS__}, __builtin_return_address(0),                  \
                          {a, b, c, d, e, f, g});                                                \
  }
#define PINWATCH_END(argument, is_request) \
  end_transfers(__func__, __builtin_return_address(0), argument, is_request)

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

PINWATCH_EXPORT void ucp_request_free(Word request) { PINWATCH_END(request, true); }
PINWATCH_EXPORT void ucp_request_release(Word request) { PINWATCH_END(request, true); }
PINWATCH_EXPORT void ucp_worker_destroy(Word worker) { PINWATCH_END(worker, false); }

}  // extern "C"

}  // namespace pinwatch::preload
