#include "tests/adapters/copies/verbs.h"

#include <mutex>

namespace {

// As libibverbs, this may be called by several threads at once. A cache's worker is one of them.
std::recursive_mutex mutex;
Record record;
std::set<const void*> made;
uint32_t last_key = 0;

void note(const char* call, const void* object) {
  const std::scoped_lock lock(mutex);
  record.calls.insert(call);
  record.strangers += made.contains(object) ? 0 : 1;
}

template <class Object>
Object* keep(Object* object) {
  const std::scoped_lock lock(mutex);
  made.insert(object);
  return object;
}

template <class Object>
Object* make(const char* call, const void* parent, ibv_context* device) {
  note(call, parent);
  auto* object = keep(new Object{});
  object->context = device;
  return object;
}

ibv_mr* make_region(const char* call, ibv_pd* pd) {
  const std::scoped_lock lock(mutex);
  auto* region = make<ibv_mr>(call, pd, pd->context);
  region->pd = pd;
  record.keys.insert(region->lkey = region->rkey = ++last_key);
  return region;
}

int end(const char* call, const void* object) {
  const std::scoped_lock lock(mutex);
  note(call, object);
  made.erase(object);
  return 0;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

Record* verbs_record() { return &record; }

// As in libibverbs, an older version has the same name.
void* older() { return nullptr; }
asm(".symver older, ibv_get_device_list@IBVERBS_1.6");
asm(".symver older, ibv_open_device@IBVERBS_1.6");
asm(".symver older, ibv_reg_mr@IBVERBS_1.6");

ibv_device** ibv_get_device_list(int* /*count*/) {
  static ibv_device device;
  static ibv_device* list[2] = {keep(&device), nullptr};  // NOLINT(modernize-avoid-c-arrays)
  note(__func__, &device);
  return list;
}

ibv_context* ibv_open_device(ibv_device* device) {
  note(__func__, device);
  auto* table = new verbs_context{};
  table->sz = sizeof(*table);
  table->context.abi_compat = __VERBS_ABI_IS_EXTENDED;
  table->create_cq_ex = [](ibv_context*, ibv_cq_init_attr_ex*) -> ibv_cq_ex* { return nullptr; };
  return keep(&table->context);
}

ibv_pd* ibv_alloc_pd(ibv_context* context) { return make<ibv_pd>(__func__, context, context); }

ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* /*address*/, size_t /*length*/, uint64_t /*iova*/,
                         unsigned /*access*/) {
  return make_region(__func__, pd);
}

// As in libibverbs, these two end in a jump that goes through the loader.
ibv_mr* ibv_reg_mr(ibv_pd* pd, void* addr, size_t length, int access) {
  note(__func__, pd);
  return ibv_reg_mr_iova2(pd, addr, length, reinterpret_cast<uintptr_t>(addr),
                          static_cast<unsigned>(access));
}

ibv_mr* ibv_reg_mr_iova(ibv_pd* pd, void* addr, size_t length, uint64_t iova, int access) {
  note(__func__, pd);
  return ibv_reg_mr_iova2(pd, addr, length, iova, static_cast<unsigned>(access));
}

ibv_mr* register_extended(ibv_pd* pd, void* /*attributes*/) {
  return make_region("ibv_reg_mr_ex", pd);
}

ibv_mr* register_buffer(ibv_pd* pd, void* /*buffer*/, void* /*address*/, size_t /*length*/,
                        int /*access*/) {
  return make_region("ibv_reg_buf_mr", pd);
}

ibv_mr* register_dmabuf(ibv_pd* pd, uint64_t /*offset*/, size_t /*length*/, uint64_t /*iova*/,
                        int /*descriptor*/, int /*access*/) {
  return make_region("ibv_reg_dmabuf_mr", pd);
}

int ibv_rereg_mr(ibv_mr* mr, int /*flags*/, ibv_pd* /*pd*/, void* /*address*/, size_t /*length*/,
                 int /*access*/) {
  note(__func__, mr);
  return 0;
}

int ibv_dereg_mr(ibv_mr* mr) {
  const std::scoped_lock lock(mutex);
  record.keys.erase(mr->lkey);
  return end(__func__, mr);
}

ibv_cq* ibv_create_cq(ibv_context* context, int /*entries*/, void* /*argument*/,
                      ibv_comp_channel* /*channel*/, int /*vector*/) {
  return make<ibv_cq>(__func__, context, context);
}

int ibv_resize_cq(ibv_cq* cq, int /*entries*/) {
  note(__func__, cq);
  return 0;
}

ibv_srq* ibv_create_srq(ibv_pd* pd, ibv_srq_init_attr* /*shape*/) {
  return make<ibv_srq>(__func__, pd, pd->context);
}

ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* /*shape*/) {
  return make<ibv_qp>(__func__, pd, pd->context);
}

int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* /*attributes*/, int /*mask*/) {
  note(__func__, qp);
  return 0;
}

ibv_qp_ex* ibv_qp_to_qp_ex(ibv_qp* qp) {
  note(__func__, qp);
  return nullptr;
}

void ibv_unimport_mr(ibv_mr* mr) { end(__func__, mr); }
void ibv_unimport_pd(ibv_pd* pd) { end(__func__, pd); }
int ibv_destroy_cq(ibv_cq* cq) { return end(__func__, cq); }
int ibv_destroy_srq(ibv_srq* srq) { return end(__func__, srq); }
int ibv_destroy_qp(ibv_qp* qp) { return end(__func__, qp); }
int ibv_dealloc_pd(ibv_pd* pd) { return end(__func__, pd); }
int ibv_close_device(ibv_context* context) { return end(__func__, context); }

}  // extern "C"
#pragma GCC visibility pop
