// The interposed libibverbs functions.

#include "adapters/preload.h"
#include "adapters/verbs/copies.h"
#include "adapters/verbs/domains.h"
#include "adapters/verbs/posts.h"
#include "adapters/verbs/registrations.h"
#include "adapters/verbs/work_queues.h"
#include "base/libibverbs.h"
#include "notifier/gpu/gpu.h"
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

// Only a domain of the system's copy has a cache, so a hit need not ask whose call it is.
template <auto& Ours, class... Arguments>
ibv_mr* register_or_null(const char* name, const void* caller, const MemoryRequest& request,
                         Arguments... arguments) {
  if (ibv_mr* cached = register_from_cache(request)) return cached;
  if (auto* theirs = unserved<Ours>(name, device_of(request.domain), caller)) {
    return theirs(arguments...);
  }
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
  if (auto* theirs = unserved<Ours>(name, device_of(request.domain), caller)) {
    return theirs(arguments...);
  }
  auto* function = next_verb<Ours>(name);
  if (function == nullptr) return unsupported();
  const auto make = [&] { return function(arguments...); };
  if (object_of(caller) == object_of(function)) return make();
  ibv_mr* region = nullptr;
  return with_errno([&] { return register_with(request, make, region); }) == 0 ? region : nullptr;
}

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
  if (auto* theirs = PINWATCH_UNSERVED(ibv_get_device_list, nullptr)) return theirs(num_devices);
  auto* function = PINWATCH_NEXT_VERB(ibv_get_device_list);
  if (function != nullptr) return function(num_devices);
  errno = ENOSYS;
  return nullptr;
}

PINWATCH_EXPORT ibv_mr* ibv_reg_mr(ibv_pd* pd, void* addr, size_t length, int access) {
  return register_or_null<ibv_reg_mr>(
      "ibv_reg_mr", __builtin_return_address(0),
      {pd, addr, length, address_of(addr), static_cast<unsigned>(access)}, pd, addr, length,
      access);
}

PINWATCH_EXPORT ibv_mr* ibv_reg_mr_iova(ibv_pd* pd, void* addr, size_t length, uint64_t iova,
                                        int access) {
  return register_or_null<ibv_reg_mr_iova>("ibv_reg_mr_iova", __builtin_return_address(0),
                                           {pd, addr, length, iova, static_cast<unsigned>(access)},
                                           pd, addr, length, iova, access);
}

PINWATCH_EXPORT ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* addr, size_t length, uint64_t iova,
                                         unsigned access) {
  return register_or_null<ibv_reg_mr_iova2>("ibv_reg_mr_iova2", __builtin_return_address(0),
                                            {pd, addr, length, iova, access}, pd, addr, length,
                                            iova, access);
}

PINWATCH_EXPORT int ibv_rereg_mr(ibv_mr* mr, int flags, ibv_pd* pd, void* addr, size_t length,
                                 int access) {
  if (auto* theirs = PINWATCH_UNSERVED(ibv_rereg_mr, mr)) {
    return theirs(mr, flags, pd, addr, length, access);
  }
  return reregister_memory(mr, flags,
                           {pd, addr, length, address_of(addr), static_cast<unsigned>(access)});
}

PINWATCH_EXPORT int ibv_dereg_mr(ibv_mr* mr) {
  if (deregister_to_cache(mr)) return 0;
  if (auto* theirs = PINWATCH_UNSERVED(ibv_dereg_mr, mr)) return theirs(mr);
  return with_errno([&] { return deregister_memory(mr); });
}

PINWATCH_EXPORT void ibv_unimport_mr(ibv_mr* mr) {
  if (auto* theirs = PINWATCH_UNSERVED(ibv_unimport_mr, mr)) return theirs(mr);
  const SavedErrno saved;
  unimport_memory(mr);
}

PINWATCH_EXPORT ibv_qp_ex* ibv_qp_to_qp_ex(ibv_qp* qp) {
  if (auto* theirs = PINWATCH_UNSERVED(ibv_qp_to_qp_ex, qp)) return theirs(qp);
  ibv_qp_ex* extended = PINWATCH_NEXT_VERB(ibv_qp_to_qp_ex)(qp);
  if (extended != nullptr && trace::active()) follow_posts_of(*extended);
  return extended;
}

PINWATCH_EXPORT ibv_pd* ibv_alloc_pd(ibv_context* context) {
  if (auto* theirs = PINWATCH_UNSERVED(ibv_alloc_pd, context)) return theirs(context);
  ibv_pd* const made = until_it_fits([&] { return PINWATCH_NEXT_VERB(ibv_alloc_pd)(context); },
                                     is_missing_for_lack_of_room);
  if (made != nullptr) domains::note_allocated(made);
  return made;
}

PINWATCH_EXPORT int ibv_dealloc_pd(ibv_pd* pd) {
  if (auto* theirs = PINWATCH_UNSERVED(ibv_dealloc_pd, pd)) return theirs(pd);
  if (has_interrupted_a_call() && domains::find(pd) != nullptr) return 0;
  const int error = with_errno([&] { return close_domain(pd); });
  return error != 0 ? error : libibverbs::dealloc_pd.get()(pd);
}

PINWATCH_EXPORT void ibv_unimport_pd(ibv_pd* pd) {
  if (auto* theirs = PINWATCH_UNSERVED(ibv_unimport_pd, pd)) return theirs(pd);
  with_errno([&] { return close_domain(pd); });
  libibverbs::unimport_pd.get()(pd);
}

PINWATCH_EXPORT int ibv_close_device(ibv_context* context) {
  if (auto* theirs = PINWATCH_UNSERVED(ibv_close_device, context)) return theirs(context);
  if (has_interrupted_a_call()) return 0;
  {
    const SavedErrno saved;
    work_queues::forget_all_of(*context);
    end_user_memory_of(*context);
    close_device(context);
  }
  return libibverbs::close_device.get()(context);
}

}  // extern "C"

}  // namespace pinwatch::preload
