// libpinwatch-ucp.so: shows the sanitizer the buffers that UCX holds for a transfer. It is a
// library of its own, so that no message of a program that is not being checked passes through it.
//
// A transfer is known by the request that UCX returns, from then until the program frees that. When
// its buffer is released, UCX is asked whether it has completed. So no argument is changed.
//
// UCX's headers differ from version to version. Each argument of these calls fits a word.
#include <span>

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

struct Buffer {
  Word start;
  Word count;
  std::optional<Word> datatype;  // nothing if the transfer cannot be followed
};

// The memory of a request that the caller brings can go without any call.
Buffer with_parameters(Word start, Word count, Word parameters) {
  const Parameters& given = *pointer_to<Parameters>(parameters);
  if ((given.has & Parameters::kHasRequest) != 0) return {start, count, std::nullopt};
  return {start, count, (given.has & Parameters::kHasDatatype) != 0 ? given.datatype : kBytes};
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

template <class... Words>
Word start_transfer(const char* name, const void* caller, Operation operation, Buffer buffer,
                    Words... arguments) {
  const Binding binding = binding_of(name, caller);
  if (binding.function == nullptr) return kUnsupported;
  const Word request = reinterpret_cast<Word (*)(Words...)>(binding.function)(arguments...);
  if (request != 0 && request < kFirstError && buffer.datatype && binding.check_status != nullptr) {
    record({.id = request,
            .holder = trace::Kind::kUcx,
            .operation = operation,
            .is_still_held = is_still_held,
            .context = binding.check_status},
           buffer.start, buffer.count, *buffer.datatype);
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

#define PINWATCH_START(operation, buffer, ...)                                               \
  return start_transfer(__func__, __builtin_return_address(0), Operation::operation, buffer, \
                        __VA_ARGS__)
#define PINWATCH_END(argument, is_request) \
  end_transfers(__func__, __builtin_return_address(0), argument, is_request)

extern "C" {

PINWATCH_EXPORT Word ucp_tag_send_nbx(Word to, Word buffer, Word count, Word tag, Word parameters) {
  PINWATCH_START(kSend, with_parameters(buffer, count, parameters), to, buffer, count, tag,
                 parameters);
}

PINWATCH_EXPORT Word ucp_tag_send_sync_nbx(Word to, Word buffer, Word count, Word tag,
                                           Word parameters) {
  PINWATCH_START(kSend, with_parameters(buffer, count, parameters), to, buffer, count, tag,
                 parameters);
}

PINWATCH_EXPORT Word ucp_tag_recv_nbx(Word worker, Word buffer, Word count, Word tag, Word mask,
                                      Word parameters) {
  PINWATCH_START(kReceive, with_parameters(buffer, count, parameters), worker, buffer, count, tag,
                 mask, parameters);
}

PINWATCH_EXPORT Word ucp_tag_msg_recv_nbx(Word worker, Word buffer, Word count, Word message,
                                          Word parameters) {
  PINWATCH_START(kReceive, with_parameters(buffer, count, parameters), worker, buffer, count,
                 message, parameters);
}

PINWATCH_EXPORT Word ucp_stream_send_nbx(Word to, Word buffer, Word count, Word parameters) {
  PINWATCH_START(kSend, with_parameters(buffer, count, parameters), to, buffer, count, parameters);
}

PINWATCH_EXPORT Word ucp_stream_recv_nbx(Word from, Word buffer, Word count, Word length,
                                         Word parameters) {
  PINWATCH_START(kReceive, with_parameters(buffer, count, parameters), from, buffer, count, length,
                 parameters);
}

PINWATCH_EXPORT Word ucp_am_send_nbx(Word to, Word id, Word header, Word header_length, Word buffer,
                                     Word count, Word parameters) {
  PINWATCH_START(kSend, with_parameters(buffer, count, parameters), to, id, header, header_length,
                 buffer, count, parameters);
}

PINWATCH_EXPORT Word ucp_am_recv_data_nbx(Word worker, Word data, Word buffer, Word count,
                                          Word parameters) {
  PINWATCH_START(kReceive, with_parameters(buffer, count, parameters), worker, data, buffer, count,
                 parameters);
}

PINWATCH_EXPORT Word ucp_put_nbx(Word to, Word buffer, Word count, Word address, Word rkey,
                                 Word parameters) {
  PINWATCH_START(kWrite, with_parameters(buffer, count, parameters), to, buffer, count, address,
                 rkey, parameters);
}

PINWATCH_EXPORT Word ucp_get_nbx(Word from, Word buffer, Word count, Word address, Word rkey,
                                 Word parameters) {
  PINWATCH_START(kRead, with_parameters(buffer, count, parameters), from, buffer, count, address,
                 rkey, parameters);
}

PINWATCH_EXPORT Word ucp_tag_send_nb(Word to, Word buffer, Word count, Word datatype, Word tag,
                                     Word callback) {
  PINWATCH_START(kSend, (Buffer{buffer, count, datatype}), to, buffer, count, datatype, tag,
                 callback);
}

PINWATCH_EXPORT Word ucp_tag_send_sync_nb(Word to, Word buffer, Word count, Word datatype, Word tag,
                                          Word callback) {
  PINWATCH_START(kSend, (Buffer{buffer, count, datatype}), to, buffer, count, datatype, tag,
                 callback);
}

PINWATCH_EXPORT Word ucp_tag_recv_nb(Word worker, Word buffer, Word count, Word datatype, Word tag,
                                     Word mask, Word callback) {
  PINWATCH_START(kReceive, (Buffer{buffer, count, datatype}), worker, buffer, count, datatype, tag,
                 mask, callback);
}

PINWATCH_EXPORT Word ucp_tag_msg_recv_nb(Word worker, Word buffer, Word count, Word datatype,
                                         Word message, Word callback) {
  PINWATCH_START(kReceive, (Buffer{buffer, count, datatype}), worker, buffer, count, datatype,
                 message, callback);
}

PINWATCH_EXPORT Word ucp_put_nb(Word to, Word buffer, Word count, Word address, Word rkey,
                                Word callback) {
  PINWATCH_START(kWrite, (Buffer{buffer, count, kBytes}), to, buffer, count, address, rkey,
                 callback);
}

PINWATCH_EXPORT Word ucp_get_nb(Word from, Word buffer, Word count, Word address, Word rkey,
                                Word callback) {
  PINWATCH_START(kRead, (Buffer{buffer, count, kBytes}), from, buffer, count, address, rkey,
                 callback);
}

PINWATCH_EXPORT void ucp_request_free(Word request) { PINWATCH_END(request, true); }
PINWATCH_EXPORT void ucp_request_release(Word request) { PINWATCH_END(request, true); }
PINWATCH_EXPORT void ucp_worker_destroy(Word worker) { PINWATCH_END(worker, false); }

}  // extern "C"

}  // namespace pinwatch::preload
