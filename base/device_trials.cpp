#include "base/device_trials.h"

#include <cstdio>
#include <span>

#include "base/containers/arena.h"
#include "base/function_ref.h"
#include "base/libibverbs.h"
#include "base/linux/sys.h"
#include "base/loopback_pair.h"
#include "base/scoped.h"

namespace pinwatch::device_trials {
namespace {

using libibverbs::LoopbackPair;
using libibverbs::Owned;

constexpr unsigned kTransfers = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;

std::span<uint8_t> bytes_of(const ibv_mr& region) {
  return {static_cast<uint8_t*>(region.addr), region.length};
}

// The bytes cross two page boundaries, and start at another offset on each side.
struct Move {
  const ibv_mr& from;
  const ibv_mr& to;
  std::span<uint8_t> source = bytes_of(from).subspan(101, 2 * page_size() + 1001);
  std::span<uint8_t> target = bytes_of(to).subspan(333, source.size());

  bool post(LoopbackPair& pair, ibv_wr_opcode opcode) const {
    std::ranges::fill(bytes_of(to), 0);
    std::ranges::generate(bytes_of(from),
                          [next = 0]() mutable { return static_cast<uint8_t>(1 + next++ % 251); });
    const bool writes = opcode == IBV_WR_RDMA_WRITE;
    ibv_sge local{address_of((writes ? source : target).data()),
                  static_cast<uint32_t>(source.size()), (writes ? from : to).lkey};
    ibv_send_wr request{};
    request.sg_list = &local;
    request.num_sge = 1;
    request.opcode = opcode;
    request.wr.rdma.remote_addr = address_of((writes ? target : source).data());
    request.wr.rdma.rkey = (writes ? to : from).rkey;
    return pair.post(request);
  }

  Result run(LoopbackPair& pair, ibv_wr_opcode opcode) const {
    if (!post(pair, opcode) || !pair.succeeds()) return Result::kCannotBeTried;
    return std::ranges::equal(source, target) ? Result::kPassed : Result::kWrongBytes;
  }

  Result must_be_refused(LoopbackPair& pair) const {
    const auto has_arrived = [&] { return std::atomic_ref(target.front()).load() != 0; };
    const bool has_ended = post(pair, IBV_WR_RDMA_WRITE) && sys::poll_until(2 * sys::kSecond, [&] {
                             return has_arrived() || pair.has_failed();
                           });
    if (!has_ended) return Result::kCannotBeTried;
    return has_arrived() ? Result::kWrongBytes : Result::kPassed;
  }
};

Result add_one(LoopbackPair& pair, const ibv_mr& local, const ibv_mr& remote) {
  uint64_t& counter = *static_cast<uint64_t*>(remote.addr) = 41;
  ibv_sge result{address_of(local.addr), sizeof(counter), local.lkey};
  ibv_send_wr request{};
  request.sg_list = &result;
  request.num_sge = 1;
  request.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD;
  request.wr.atomic = {address_of(&counter), 1, 0, remote.rkey};
  if (!pair.post(request) || !pair.succeeds()) return Result::kCannotBeTried;
  return counter != 41 ? Result::kPassed : Result::kWrongBytes;  // the byte order is the card's
}

Owned<ibv_mr> register_part(ibv_pd* domain, Range part, unsigned access) {
  ibv_mr* region = nullptr;
  libibverbs::register_memory(domain, part.pointer(), part.size(), part.start,
                              IBV_ACCESS_LOCAL_WRITE | access, region);
  return {region, libibverbs::dereg_mr.get()};
}

// The trial gets a domain of its own, and two parts of one mapping.
Result run_on(ibv_device* device, FunctionRef<Result(ibv_pd*, Range, Range)> trial) {
  const CallerState caller;
  if (device == nullptr || libibverbs::open_device.get() == nullptr) return Result::kCannotBeTried;
  const Owned<ibv_context> context(libibverbs::open_device.get()(device),
                                   libibverbs::close_device.get());
  const Owned<ibv_pd> domain(context ? libibverbs::alloc_pd.get()(context.get()) : nullptr,
                             libibverbs::dealloc_pd.get());
  const size_t half = 3 * page_size();
  void* const memory = domain ? map_private(2 * half) : nullptr;
  if (memory == nullptr) return Result::kCannotBeTried;
  const Range first = Range::clamped(address_of(memory), half);
  const Result result = trial(domain.get(), first, Range::clamped(first.end, half));
  unmap_private(memory, 2 * half);
  return result;
}

// Whether the file has a line for which `matches` holds.
bool any_line(const char* path, FunctionRef<bool(std::string_view)> matches) {
  const Owned<FILE> file(std::fopen(path, "re"), std::fclose);
  std::array<char, 512> line{};
  while (file && std::fgets(line.data(), line.size(), file.get()) != nullptr) {
    const std::string_view text = line.data();
    if (matches(text.substr(0, text.find('\n')))) return true;
  }
  return false;
}

// Such a limit counts the windows too, and no attribute of the device shows it. A line of
// /proc/self/cgroup is "0::/path", or "5:rdma:/path" in version 1.
bool cgroup_limits_objects() {
  const CallerState caller;
  const auto is_a_limit = [](std::string_view line) {
    return line.find("hca_object=max") == std::string_view::npos;
  };
  return any_line("/proc/self/cgroup", [&](std::string_view line) {
    const bool is_version_1 = line.find(":rdma:") != std::string_view::npos;
    if (!is_version_1 && !line.starts_with("0::")) return false;
    for (auto group = line.substr(line.find('/'));; group = group.substr(0, group.rfind('/'))) {
      std::array<char, 600> path{};
      std::snprintf(path.data(), path.size(), "/sys/fs/cgroup%s%.*s/rdma.max",
                    is_version_1 ? "/rdma" : "", static_cast<int>(group.size()), group.data());
      if (any_line(path.data(), is_a_limit)) return true;
      if (group.empty()) return false;
    }
  });
}

}  // namespace

Result odp(ibv_device* device, unsigned paging) {
  return run_on(device, [&](ibv_pd* domain, Range first, Range second) {
    const auto pinned = register_part(domain, first, kTransfers);
    const auto paged = register_part(domain, second, kTransfers | paging);
    LoopbackPair pair(domain, kTransfers);
    if (!pinned || !paged || !pair) return Result::kCannotBeTried;
    const uint32_t pages =
        libibverbs::attributes_of(domain->context).odp_caps.per_transport_caps.rc_odp_caps;
    for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
      if (opcode == IBV_WR_RDMA_READ && paging != 0 && (pages & IBV_ODP_SUPPORT_READ) == 0) break;
      Result result = Move{*paged, *pinned}.run(pair, opcode);
      if (result == Result::kPassed) result = Move{*pinned, *paged}.run(pair, opcode);
      if (result != Result::kPassed) return result;
    }
    return Result::kPassed;
  });
}

Result windows(ibv_device* device) {
  return run_on(device, [](ibv_pd* domain, Range first, Range second) {
    const bool adds =
        libibverbs::attributes_of(domain->context).orig_attr.atomic_cap != IBV_ATOMIC_NONE;
    const unsigned rights = kTransfers | (adds ? unsigned{IBV_ACCESS_REMOTE_ATOMIC} : 0);
    const auto region = register_part(domain, first.hull(second), IBV_ACCESS_MW_BIND);
    const Owned<ibv_mw> window(ibv_alloc_mw(domain, IBV_MW_TYPE_1), ibv_dealloc_mw);
    LoopbackPair own(domain, 0);
    LoopbackPair peer(domain, rights);
    second.start += 72;
    if (!region || !window || !own || !peer || !own.bind(*window, *region, second, rights)) {
      return Result::kCannotBeTried;
    }
    const ibv_mr local{nullptr, domain, first.pointer(), first.size(), 0, region->lkey, 0};
    const ibv_mr remote{nullptr, domain, second.pointer(), second.size(), 0, 0, window->rkey};
    Result result = Move{local, remote}.run(peer, IBV_WR_RDMA_WRITE);
    if (result == Result::kPassed) result = Move{remote, local}.run(peer, IBV_WR_RDMA_READ);
    if (result == Result::kPassed && adds) result = add_one(peer, local, remote);
    if (result != Result::kPassed) return result;
    if (!own.bind(*window, *region, {second.start, second.start}, 0)) return Result::kCannotBeTried;
    return Move{local, remote}.must_be_refused(peer);
  });
}

const char* fault_of_windows(ibv_context* device) {
  const ibv_device_attr claims = libibverbs::attributes_of(device).orig_attr;
  if (claims.max_mw <= 0 || (claims.device_cap_flags & IBV_DEVICE_MEM_WINDOW) == 0 ||
      device->ops.alloc_mw == nullptr) {
    return "the device has no type 1 windows";
  }
  if (device->device->transport_type == IBV_TRANSPORT_IWARP) {
    return "on iWARP the sink of a READ needs a region with remote write";
  }
  if (cgroup_limits_objects()) return "the cgroup limits RDMA objects, which the program may need";

  // An entry has a device's GUID above two bits for its result, which are 0 before its trial.
  static constinit std::array<std::atomic<uint64_t>, 64> results{};
  const uint64_t name = uint64_t{be64toh(claims.node_guid)} << 2;
  std::atomic<uint64_t>& entry = results[hash_to(6, name)];
  uint64_t known = entry.load() ^ name;
  if (known == 0 || known > 3) {
    entry.store(name | (known = 1 + static_cast<uint64_t>(windows(device->device))));
  }
  constexpr std::array<const char*, 3> kFaults{
      nullptr, "the device moved wrong bytes in the trial",
      "the trial could not be run on the device, which needs an active port"};
  return kFaults.at(known - 1);
}

}  // namespace pinwatch::device_trials
