// Finds and opens RDMA devices, and tries them without pinwatch.
#include "tools/selftest/arrival.h"
#include "tools/selftest/cannot_run.h"
#include "tools/selftest/rdma/rdma.h"
#include "tools/selftest/targets.h"

namespace pinwatch::selftest {
namespace {

using loopback::Owned;

// A loopback transfer takes microseconds on a card, and milliseconds in an emulator.
constexpr std::chrono::seconds kPatience{4};

// The list lasts as long as the process.
std::span<ibv_device*> devices_of_libibverbs() {
  static int count = 0;
  static ibv_device** const list = ibv_get_device_list(&count);
  return {list, list != nullptr ? static_cast<size_t>(count) : 0};
}

Owned<ibv_context> open_context(const std::string& name) {
  for (ibv_device* device : devices_of_libibverbs()) {
    if (name.substr(0, name.find(':')) != ibv_get_device_name(device)) continue;
    if (ibv_context* context = ibv_open_device(device)) return {context, ibv_close_device};
    throw CannotRun(std::string("it cannot be opened: ") + std::strerror(errno));
  }
  throw CannotRun(
      "libibverbs does not list it, so its provider is not installed, or its file in "
      "/dev/infiniband is missing");
}

ibv_device_attr attributes_of(ibv_context* context) {
  ibv_device_attr_ex device{};
  loopback::check(ibv_query_device_ex(context, nullptr, &device), "ibv_query_device_ex");
  return device.orig_attr;
}

ibv_port_attr port_of(ibv_context* context, uint8_t port) {
  ibv_port_attr attributes{};
  loopback::check(ibv_query_port(context, port, &attributes), "ibv_query_port");
  return attributes;
}

std::vector<uint8_t> ports_for(const std::string& name, ibv_context* context) {
  const size_t colon = name.find(':');
  const int count = attributes_of(context).phys_port_cnt;
  std::vector<uint8_t> ports;
  for (int port = 1; port <= count; ++port) {
    if (colon == std::string::npos || name.substr(colon + 1) == std::to_string(port)) {
      ports.push_back(static_cast<uint8_t>(port));
    }
  }
  if (ports.empty()) throw CannotRun("it has no such port");
  return ports;
}

const char* link_layer_of(ibv_context* context, uint8_t port) {
  if (context->device->transport_type == IBV_TRANSPORT_IWARP) return "iWARP";
  return port_of(context, port).link_layer == IBV_LINK_LAYER_ETHERNET ? "RoCE" : "InfiniBand";
}

std::map<std::string, std::string> facts_of(ibv_context* context) {
  const ibv_device_attr device = attributes_of(context);
  std::error_code is_software;
  const std::filesystem::path folder = context->device->ibdev_path;
  return {
      {"driver", std::filesystem::read_symlink(folder / "device/driver", is_software).filename()},
      {"firmware", device.fw_ver},
      {"vendor_id", std::to_string(device.vendor_id)},
      {"part_id", std::to_string(device.vendor_part_id)}};
}

Result try_port(const std::string& name, ibv_context* context, uint8_t port) try {
  const std::string which = "port " + std::to_string(port);
  if (port_of(context, port).state != IBV_PORT_ACTIVE) throw CannotRun(which + " is not active");
  if (context->device->transport_type == IBV_TRANSPORT_IWARP) {
    throw CannotRun("the selftest cannot connect queue pairs on iWARP");
  }
  const auto device = rdma::open(name.substr(0, name.find(':')) + ':' + std::to_string(port));
  const Pages page(1);
  require(arrives(*device, page.at(), kPage, device->pin(page.at(), kPage)),
          "wrong bytes arrived without pinwatch");
  return {Verdict::kPassed, which + " (" + link_layer_of(context, port) + ")"};
} catch (const std::system_error& error) {
  throw CannotRun("no RDMA write on port " + std::to_string(port) + " reaches the port itself: " +
                  error.what() + "; ulimit -l is " + memlock_limit());
}

}  // namespace

Result list_rdma_devices() {
  std::set<std::string> names = rdma_devices_of_the_kernel();
  for (ibv_device* device : devices_of_libibverbs()) names.insert(ibv_get_device_name(device));
  if (names.empty()) throw CannotRun("this machine has none");
  Result list;
  for (const std::string& name : names) list.parts.push_back({.name = name});
  return list;
}

namespace rdma {

std::shared_ptr<loopback::Verbs> open(const std::string& name) {
  Owned<ibv_context> context = open_context(name);
  const std::vector<uint8_t> ports = ports_for(name, context.get());
  const auto active = std::ranges::find_if(
      ports, [&](uint8_t port) { return port_of(context.get(), port).state == IBV_PORT_ACTIVE; });
  return std::make_shared<loopback::Verbs>(std::move(context),
                                           active != ports.end() ? *active : ports[0], kPatience);
}

// Some cards answer a bad key with one of the other two errors of the responder.
bool is_accepted(ibv_wc_status status) {
  const bool is_refused = status == IBV_WC_REM_ACCESS_ERR || status == IBV_WC_REM_INV_REQ_ERR ||
                          status == IBV_WC_REM_OP_ERR;
  require(is_refused || status == IBV_WC_SUCCESS,
          std::string("a write ended with: ") + ibv_wc_status_str(status));
  return !is_refused;
}

Peer peer_on(const loopback::Verbs& device) {
  return {PINWATCH_REMOTE_WRITE, &pinwatch_region::rkey,
          [&device](char* target, uint32_t rkey, std::string_view bytes) {
            return is_accepted(device.write_as_peer(target, rkey, bytes));
          }};
}

Result check_transfer(const std::string& name) {
  const Owned<ibv_context> context = open_context(name);
  std::map<std::string, std::string> facts = facts_of(context.get());
  std::vector<Result> cases;
  std::string working;
  for (const uint8_t port : ports_for(name, context.get())) {
    cases.push_back(attempt("port_" + std::to_string(port),
                            [&] { return try_port(name, context.get(), port); }));
    if (cases.back().verdict != Verdict::kPassed) continue;
    working += (working.empty() ? "" : " and ") + cases.back().detail;
    facts.emplace("port", std::to_string(port));
    facts.emplace("link_layer", link_layer_of(context.get(), port));
  }
  Result check = sum_up(cases, "an RDMA write arrives on " + working);
  check.facts = facts;
  return check;
}

Result check_refusal(loopback::Verbs& device) try {
  const Pages page(1);
  const Peer peer = peer_on(device);
  Owned<ibv_mr> region =
      device.register_buffer(page.at(), kPage, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
  const uint32_t rkey = region->rkey;
  peer.must_arrive(page.at(), rkey);
  region.reset();
  require(!peer.write(page.at(), rkey, "too late"),
          "a key still works after ibv_dereg_mr, without pinwatch");
  return {};
} catch (const std::system_error& error) {
  if (error.code() != std::errc::timed_out) throw;
  return {Verdict::kInconclusive,
          "this device never completes a write with a wrong key, so a refusal cannot be seen"};
}

}  // namespace rdma
}  // namespace pinwatch::selftest
