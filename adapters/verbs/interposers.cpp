// The interposed libibverbs functions. dma-buf and imported regions never come here.

#include "adapters/preload.h"
#include "adapters/verbs/queues.h"
#include "adapters/verbs/registrations.h"
#include "base/libibverbs.h"
#include "hooks/extensions.h"
#include "hooks/loaded_object.h"

// The header's macros choose between the functions that we define.
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

namespace pinwatch::preload {
namespace {

// Runs `work`, which gives a negative errno value, and reports as libibverbs does.
template <class Work>
int with_errno(Work work) {
  const int previous = errno;
  const int error = -work();
  errno = error != 0 ? error : previous;
  return error;
}

ibv_mr* register_or_null(const MemoryRequest& request) {
  if (ibv_mr* cached = register_from_cache(request)) return cached;
  note_that_verbs_are_seen();
  ibv_mr* region = nullptr;
  return with_errno([&] { return register_memory(request, region); }) == 0 ? region : nullptr;
}

// For programs that open libibverbs themselves and look each function up in it, as NCCL does. An
// older version of a function takes other structs, and is left alone.
void* stand_in(const char* name, void* found) {
  void* ours = hooks::LoadedObject(own_object()).definition(name);
  const bool is_current =
      ours != nullptr && found == LazyFunction<void>(libibverbs::kLibrary, name).get();
  return is_current ? ours : found;
}

[[gnu::constructor]] void load() { hooks::stand_in = stand_in; }

}  // namespace

extern "C" {

PINWATCH_EXPORT ibv_device** ibv_get_device_list(int* num_devices) {
  note_that_verbs_are_seen();
  auto* function = libibverbs::get_device_list.get();
  if (function != nullptr) return function(num_devices);
  errno = ENOSYS;
  return nullptr;
}

PINWATCH_EXPORT ibv_mr* ibv_reg_mr(ibv_pd* pd, void* addr, size_t length, int access) {
  return register_or_null({pd, addr, length, address_of(addr), static_cast<unsigned>(access)});
}

PINWATCH_EXPORT ibv_mr* ibv_reg_mr_iova(ibv_pd* pd, void* addr, size_t length, uint64_t iova,
                                        int access) {
  return register_or_null({pd, addr, length, iova, static_cast<unsigned>(access)});
}

PINWATCH_EXPORT ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* addr, size_t length, uint64_t iova,
                                         unsigned access) {
  return register_or_null({pd, addr, length, iova, access});
}

PINWATCH_EXPORT int ibv_rereg_mr(ibv_mr* mr, int flags, ibv_pd* pd, void* addr, size_t length,
                                 int access) {
  return reregister_memory(mr, flags,
                           {pd, addr, length, address_of(addr), static_cast<unsigned>(access)});
}

PINWATCH_EXPORT int ibv_dereg_mr(ibv_mr* mr) {
  if (deregister_to_cache(mr)) return 0;
  return with_errno([&] { return deregister_memory(mr); });
}

PINWATCH_EXPORT ibv_qp_ex* ibv_qp_to_qp_ex(ibv_qp* qp) {
  ibv_qp_ex* extended = libibverbs::qp_to_qp_ex.get()(qp);
  if (extended != nullptr && settings().check_keys) check_posts_of(*extended);
  return extended;
}

PINWATCH_EXPORT int ibv_dealloc_pd(ibv_pd* pd) {
  const int error = with_errno([&] { return close_domain(pd); });
  return error != 0 ? error : libibverbs::dealloc_pd.get()(pd);
}

PINWATCH_EXPORT void ibv_unimport_pd(ibv_pd* pd) {
  with_errno([&] { return close_domain(pd); });
  libibverbs::unimport_pd.get()(pd);
}

PINWATCH_EXPORT int ibv_close_device(ibv_context* context) {
  {
    const SavedErrno saved;
    close_device(context);
  }
  return libibverbs::close_device.get()(context);
}

}  // extern "C"

}  // namespace pinwatch::preload
