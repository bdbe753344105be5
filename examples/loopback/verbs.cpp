#include "examples/loopback/verbs.h"

namespace loopback {

std::unique_ptr<Verbs> Verbs::open() {
  std::vector<std::unique_ptr<Verbs>> first = open_several(1);
  return first.empty() ? nullptr : std::move(first[0]);
}

std::vector<std::unique_ptr<Verbs>> Verbs::open_several(size_t most) {
  int count = 0;
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> devices(ibv_get_device_list(&count),
                                                                     ibv_free_device_list);
  std::vector<std::unique_ptr<Verbs>> opened;
  for (int index = 0; devices != nullptr && index < count && opened.size() < most; ++index) {
    Owned<ibv_context> context(ibv_open_device(devices.get()[index]), ibv_close_device);
    ibv_port_attr port{};
    if (context != nullptr && ibv_query_port(context.get(), kFirstPort, &port) == 0 &&
        port.state == IBV_PORT_ACTIVE) {
      opened.push_back(std::make_unique<Verbs>(std::move(context)));
    }
  }
  return opened;
}

Verbs::Verbs(Owned<ibv_context> context, uint8_t port, std::chrono::seconds patience)
    : context_(std::move(context)),
      domain_(own(ibv_alloc_pd(context_.get()), ibv_dealloc_pd, "ibv_alloc_pd")),
      port_(port),
      patience_(patience) {}

std::string Verbs::name() const {
  return std::string("RDMA device ") + ibv_get_device_name(context_->device);
}

bool Verbs::is_active() const {
  ibv_port_attr attributes{};
  return ibv_query_port(context_.get(), port_, &attributes) == 0 &&
         attributes.state == IBV_PORT_ACTIVE;
}

bool Verbs::has_odp() const {
  ibv_device_attr_ex device{};
  check(ibv_query_device_ex(context_.get(), nullptr, &device), "ibv_query_device_ex");
  return (device.odp_caps.general_caps & IBV_ODP_SUPPORT) != 0;
}

Link Verbs::new_link(uint32_t depth) const {
  Link link(domain(), depth, 0, port_);
  link.near.patience = link.far.patience = patience_;
  return link;
}

Owned<ibv_mr> Verbs::register_buffer(void* address, size_t length, unsigned access) const {
  return own(ibv_reg_mr(domain(), address, length, access), ibv_dereg_mr, "ibv_reg_mr");
}

uint32_t Verbs::pin(void* address, size_t length) {
  return pinned_.emplace_back(register_buffer(address, length, IBV_ACCESS_LOCAL_WRITE))->lkey;
}

void Verbs::unpin(uint32_t key) {
  std::erase_if(pinned_, [&](const Owned<ibv_mr>& region) { return region->lkey == key; });
}

std::string Verbs::send(const void* address, size_t length, uint32_t key) {
  std::string arrived(length, '\0');
  const auto sink =
      register_buffer(arrived.data(), length, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
  const ibv_wc_status status = new_link().far.write(
      {reinterpret_cast<uintptr_t>(address), static_cast<uint32_t>(length), key}, arrived.data(),
      sink->rkey);
  if (status != IBV_WC_SUCCESS) check(EIO, ibv_wc_status_str(status));
  return arrived;
}

ibv_wc_status Verbs::write_as_peer(const void* target, uint32_t rkey,
                                   std::string_view bytes) const {
  std::string copy(bytes);
  const auto source = register_buffer(copy.data(), copy.size(), 0);
  return new_link().far.write(
      {reinterpret_cast<uintptr_t>(copy.data()), static_cast<uint32_t>(copy.size()), source->lkey},
      target, rkey);
}

}  // namespace loopback
