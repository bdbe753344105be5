// The interposed libibverbs functions. Imported regions never come here.

#include "adapters/preload.h"
#include "adapters/verbs/posts.h"
#include "adapters/verbs/registrations.h"
#include "adapters/verbs/work_queues.h"
#include "base/libibverbs.h"
#include "hooks/extensions.h"
#include "hooks/loaded_object.h"
#include "notifier/gpu.h"
#include "trace/trace.h"

// The header's macros choose between the functions that we define.
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

namespace pinwatch::preload {

// struct ibv_mr_init_attr, which older headers lack. Fields are only ever added at its end.
struct RegionAttributes {
  static constexpr uint64_t kHasIova = 1;
  static constexpr uint64_t kHasDescriptor = 4;

  size_t length;
  int access;
  uint64_t has;
  uint64_t iova;
  void* address;
  int descriptor;
  uint64_t offset;
};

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

MemoryRequest dmabuf_request(ibv_pd* pd, int descriptor, uint64_t offset, size_t length,
                             uint64_t iova, int access) {
  const std::optional<uintptr_t> start = notifier::gpu::address_of_dmabuf(descriptor);
  return {pd,
          pointer_to(start ? *start + offset : iova),
          length,
          iova,
          static_cast<unsigned>(access),
          true,
          start.has_value()};
}

// libibverbs builds some of these calls on others, and must get its own struct back.
template <auto& Ours, class... Arguments>
ibv_mr* register_by(const char* name, const void* caller, const MemoryRequest& request,
                    Arguments... arguments) {
  auto* function = find_next<Ours>(libibverbs::kLibrary, name);
  if (function == nullptr) return errno = EOPNOTSUPP, nullptr;
  const auto make = [&] { return function(arguments...); };
  if (object_of(caller) == object_of(function)) return make();
  note_that_verbs_are_seen();
  ibv_mr* region = nullptr;
  return with_errno([&] { return register_with(request, make, region); }) == 0 ? region : nullptr;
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

// These have names of our own, because only newer headers declare them.
PINWATCH_EXPORT ibv_mr* register_extended(ibv_pd* pd,
                                          RegionAttributes* attributes) asm("ibv_reg_mr_ex");
PINWATCH_EXPORT ibv_mr* register_buffer(ibv_pd* pd, void* buffer, void* address, size_t length,
                                        int access) asm("ibv_reg_buf_mr");
PINWATCH_EXPORT ibv_mr* register_dmabuf(ibv_pd* pd, uint64_t offset, size_t length, uint64_t iova,
                                        int descriptor, int access) asm("ibv_reg_dmabuf_mr");

ibv_mr* register_extended(ibv_pd* pd, RegionAttributes* attributes) {
  const bool is_dmabuf = (attributes->has & RegionAttributes::kHasDescriptor) != 0;
  const bool has_iova = (attributes->has & RegionAttributes::kHasIova) != 0;
  const uint64_t iova = has_iova ? attributes->iova : address_of(attributes->address);
  return register_by<register_extended>(
      "ibv_reg_mr_ex", __builtin_return_address(0),
      is_dmabuf ? dmabuf_request(pd, attributes->descriptor, attributes->offset, attributes->length,
                                 iova, attributes->access)
                : MemoryRequest{pd, attributes->address, attributes->length, iova,
                                static_cast<unsigned>(attributes->access)},
      pd, attributes);
}

ibv_mr* register_buffer(ibv_pd* pd, void* buffer, void* address, size_t length, int access) {
  return register_by<register_buffer>(
      "ibv_reg_buf_mr", __builtin_return_address(0),
      {pd, address, length, address_of(address), static_cast<unsigned>(access)}, pd, buffer,
      address, length, access);
}

ibv_mr* register_dmabuf(ibv_pd* pd, uint64_t offset, size_t length, uint64_t iova, int descriptor,
                        int access) {
  return register_by<register_dmabuf>("ibv_reg_dmabuf_mr", __builtin_return_address(0),
                                      dmabuf_request(pd, descriptor, offset, length, iova, access),
                                      pd, offset, length, iova, descriptor, access);
}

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
  if (extended != nullptr && trace::active()) follow_posts_of(*extended);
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
    work_queues::forget_all_of(*context);
    close_device(context);
  }
  return libibverbs::close_device.get()(context);
}

}  // extern "C"

}  // namespace pinwatch::preload
