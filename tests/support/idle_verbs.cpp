#include "tests/support/idle_verbs.h"

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include <array>
#include <cstring>

namespace pinwatch::test {

thread_local uint64_t idle_verbs_registrations = 0;
IdleVerbsObserver idle_verbs_observer;

namespace {

constexpr int kPlenty = 4096;

ibv_context* context() {
  static ibv_device device{};
  static ibv_context opened{};
  std::strcpy(device.name, "idle0");
  device.node_type = IBV_NODE_CA;
  device.transport_type = IBV_TRANSPORT_IB;
  opened.device = &device;
  return &opened;
}

template <class Object>
Object* make() {
  auto* object = new Object{};
  object->context = context();
  return object;
}

template <class Object>
int destroy(Object* object) {
  delete object;
  return 0;
}

}  // namespace

// The names in brackets are macros too.
#pragma GCC visibility push(default)
extern "C" {

ibv_device** ibv_get_device_list(int* count) {
  static std::array<ibv_device*, 2> devices{context()->device, nullptr};
  if (count != nullptr) *count = 1;
  return devices.data();
}

ibv_context** rdma_get_devices(int* count) {
  static std::array<ibv_context*, 2> contexts{context(), nullptr};
  if (count != nullptr) *count = 1;
  return contexts.data();
}

int ibv_query_device(ibv_context* /*context*/, ibv_device_attr* device) {
  *device = {};
  device->max_qp = device->max_cq = device->max_mr = device->max_pd = kPlenty;
  device->max_qp_wr = device->max_cqe = device->max_sge = kPlenty;
  device->phys_port_cnt = 1;
  return 0;
}

int(ibv_query_port)(ibv_context* /*context*/, uint8_t /*number*/, _compat_ibv_port_attr* older) {
  auto* port = reinterpret_cast<ibv_port_attr*>(older);
  port->state = IBV_PORT_ACTIVE;
  port->max_mtu = port->active_mtu = IBV_MTU_4096;
  port->max_msg_sz = kPlenty;
  port->link_layer = IBV_LINK_LAYER_INFINIBAND;
  return 0;
}

int ibv_query_gid(ibv_context* /*context*/, uint8_t /*port*/, int /*index*/, ibv_gid* gid) {
  *gid = {};
  return 0;
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* domain, void* address, size_t length, uint64_t /*iova*/,
                         unsigned /*access*/) {
  ++idle_verbs_registrations;
  if (idle_verbs_observer.registered != nullptr) idle_verbs_observer.registered(address, length);
  return new ibv_mr{context(), domain, address, length, 0, 0, 0};
}

ibv_mr*(ibv_reg_mr)(ibv_pd* domain, void* address, size_t length, int /*access*/) {
  return ibv_reg_mr_iova2(domain, address, length, 0, 0);
}

int ibv_dereg_mr(ibv_mr* region) {
  if (auto* tell = idle_verbs_observer.deregistered) tell(region->addr, region->length);
  return destroy(region);
}

ibv_cq* ibv_create_cq(ibv_context* /*context*/, int /*entries*/, void* /*argument*/,
                      ibv_comp_channel* /*channel*/, int /*vector*/) {
  return make<ibv_cq>();
}

ibv_qp* ibv_create_qp(ibv_pd* /*domain*/, ibv_qp_init_attr* shape) {
  return shape->cap.max_inline_data > 64 ? nullptr : make<ibv_qp>();
}

ibv_context* ibv_open_device(ibv_device* /*device*/) { return context(); }
ibv_pd* ibv_alloc_pd(ibv_context* /*context*/) { return make<ibv_pd>(); }
int ibv_dealloc_pd(ibv_pd* domain) { return destroy(domain); }
int ibv_destroy_cq(ibv_cq* queue) { return destroy(queue); }
int ibv_destroy_qp(ibv_qp* pair) { return destroy(pair); }
int ibv_close_device(ibv_context* /*context*/) { return 0; }
void ibv_free_device_list(ibv_device** /*devices*/) {}
void rdma_free_devices(ibv_context** /*contexts*/) {}
int efadv_query_device() { return EOPNOTSUPP; }  // another provider tries every device

}  // extern "C"
#pragma GCC visibility pop

}  // namespace pinwatch::test
