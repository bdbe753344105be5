// The words for a registration that has failed.
#include "tools/findings/finding.h"

#include <fmt/format.h>

#include <cerrno>
#include <cstring>

#include "tools/output/text.h"

namespace pinwatch::tool {
namespace {

using trace::Fault;
using trace::Kind;

struct Cause {
  std::string because;
  std::string advice;
  bool is_lack_of_room = false;
};

constexpr const char* kRaiseTheLimit =
    "Raise the limit, with ulimit -l, memlock in limits.conf, LimitMEMLOCK= in a systemd unit or "
    "--ulimit memlock for a container.";

std::string name_of_error(int error) {
  constexpr std::array<std::pair<int, const char*>, 10> kNames{{{ENOMEM, "ENOMEM"},
                                                                {E2BIG, "E2BIG"},
                                                                {EFAULT, "EFAULT"},
                                                                {EAGAIN, "EAGAIN"},
                                                                {EPERM, "EPERM"},
                                                                {EACCES, "EACCES"},
                                                                {EINVAL, "EINVAL"},
                                                                {ENOSPC, "ENOSPC"},
                                                                {EBUSY, "EBUSY"},
                                                                {EOPNOTSUPP, "EOPNOTSUPP"}}};
  const auto* known = std::ranges::find(kNames, error, &std::pair<int, const char*>::first);
  return known != kNames.end() ? known->second
                               : fmt::format("error {} ({})", error, std::strerror(error));
}

std::optional<Cause> cause_in_memory(const Event& event) {
  const bool is_of_a_ring = event.registration.kind == Kind::kIoUring;
  switch (event.refusal.fault) {
    case Fault::kUnmapped:
      return Cause{"some of it is not mapped",
                   "Check the address and the length, and that the buffer has not been freed."};
    case Fault::kReadOnly:
      if (event.stacks.own.is_middlewares()) {
        return Cause{"some of it is read-only",
                     "The middleware asks for the right to write. If the transfer fails or is "
                     "slow, send from writable memory."};
      }
      return Cause{"some of it is read-only",
                   is_of_a_ring ? "A fixed buffer must be writable. Map it with PROT_WRITE."
                                : "Ask for no right to write, local or remote, or map it with "
                                  "PROT_WRITE."};
    case Fault::kNoAccess:
      return Cause{"some of it has no access rights, or is a device's memory",
                   "Leave out guard pages and what is only reserved. A device's memory needs a "
                   "dma-buf or a peer-memory module."};
    case Fault::kDiskFile:
      return Cause{"it is a shared mapping of a file on a disk",
                   "The kernel may refuse to pin that for writing. Use anonymous memory, or a file "
                   "of tmpfs or hugetlbfs."};
    case Fault::kNoPeerMemory:
      return Cause{"it is GPU memory, and no peer-memory module is loaded",
                   is_of_a_ring ? "io_uring takes only host memory."
                                : "Run `modprobe nvidia-peermem`, or register a dma-buf of the "
                                  "memory. pinwatch doctor says whether the GPU exports one."};
    default:
      return std::nullopt;
  }
}

// The kernel gives EPERM for a limit of 0, and ENOMEM for any other.
std::optional<Cause> cause_in_memlock(const Event& event, uint64_t pinned) {
  const trace::Refusal& refusal = event.refusal;
  if (refusal.memlock == UINT64_MAX || (refusal.error != ENOMEM && refusal.error != EPERM)) {
    return std::nullopt;
  }
  const std::string limit = "the memlock limit of " + format_bytes(refusal.memlock);
  const uint64_t bytes = std::max<uint64_t>(event.count, event.range.pages().size());
  if (bytes > refusal.memlock) {
    return Cause{"it is larger than " + limit,
                 std::string(kRaiseTheLimit) + " Or register the buffer a part at a time.", true};
  }
  if (pinned > refusal.memlock - bytes) {
    return Cause{"it does not fit " + limit, std::string(kRaiseTheLimit) + " Or deregister sooner.",
                 true};
  }
  if (event.registration.kind != Kind::kIoUring) return std::nullopt;
  return Cause{"all processes of this user share " + limit + " for io_uring",
               std::string(kRaiseTheLimit) +
                   " Rings count too, and so do whole huge pages, and for a moment what was just "
                   "unregistered.",
               true};
}

// The kernel's limits on a ring's table.
std::optional<Cause> cause_in_ring(const Group& group) {
  const Event& event = group.first;
  const trace::Refusal& refusal = event.refusal;
  if (event.registration.kind != Kind::kIoUring) return std::nullopt;
  if (refusal.error == EBUSY) {
    return Cause{"the ring has fixed buffers already",
                 "Unregister those first, or replace single ones in a sparse table."};
  }
  // A newer kernel takes a larger buffer, which can then fail for any other cause.
  const bool is_for_its_size =
      refusal.error == E2BIG || (refusal.error == EFAULT && refusal.fault == Fault::kNone);
  if (is_for_its_size && event.range.size() > uint64_t{1} << 30) {
    return Cause{"a fixed buffer may have 1 GiB at most", "Register it in parts."};
  }
  if (refusal.error != ENOMEM || refusal.max_keys == 0 || group.pinned.count < refusal.max_keys) {
    return std::nullopt;
  }
  return Cause{fmt::format("all {} fixed buffers of the ring are taken", refusal.max_keys),
               "Hold fewer leases.", true};
}

Cause cause_of(const Group& group, uint64_t pinned) {
  const Event& event = group.first;
  const int error = event.refusal.error;
  const bool lacks_room = error == ENOMEM || error == EAGAIN || error == ENOSPC;
  if (event.registration.is_on_gpu() && event.refusal.fault == Fault::kNone &&
      (lacks_room || error == EFAULT)) {
    return {"the GPU's driver has refused to pin it",
            "The GPU's window on the PCI bus (BAR1) may be full, which `nvidia-smi -q -d MEMORY` "
            "shows. The range must also lie within one allocation, and not be managed memory."};
  }
  if (auto cause = cause_in_ring(group)) return *cause;
  // The limit is checked before any page is looked at.
  if (auto cause = cause_in_memlock(event, pinned)) return *cause;
  if (auto cause = lacks_room ? std::nullopt : cause_in_memory(event)) return *cause;
  if (!lacks_room) {
    return {"",
            "The memory is mapped. Check the flags and the length "
            "against what the device or the ring allows."};
  }
  if (event.registration.kind == Kind::kIoUring) {
    return {"the kernel is out of memory", "Look at the memory limit of the cgroup.", true};
  }
  const uint64_t keys = event.refusal.max_keys;
  return {fmt::format("the device has no key left{}, or no memory for one",
                      keys != 0 ? fmt::format(" of its {}", keys) : ""),
          "Register fewer and larger buffers. All processes share a card's keys, and rdma.max of a "
          "cgroup may allow fewer.",
          true};
}

}  // namespace

Finding describe_failed_registration(const Group& group) {
  const Event& first = group.first;
  const uint64_t pinned = std::max(first.refusal.pinned, group.pinned.bytes);
  const Cause cause = cause_of(group, pinned);
  const bool has_recovered = group.recovered >= group.count;
  Finding finding{has_recovered ? Level::kNotice : Level::kWarning,
                  fmt::format("a registration of {} at {:#x} failed with {}, {}{}{}",
                              format_bytes(std::max<uint64_t>(first.count, first.range.size())),
                              first.range.start, name_of_error(first.refusal.error), times(group),
                              cause.because.empty() ? "" : ", because ", cause.because),
                  first.stacks.own,
                  {{"failed at", first.stacks.own}},
                  cause.advice};
  if (cause.is_lack_of_room) {
    finding.title += fmt::format(". The process had pinned {}", format_bytes(pinned));
    if (group.pinned.count != 0) {
      finding.title += ", with " + counted(group.pinned.count, "registration");
    }
    for (const Holder& holder : group.holders) {
      finding.stacks.emplace_back(fmt::format("{} in {} made at", format_bytes(holder.bytes),
                                              counted(holder.count, "registration")),
                                  holder.stack);
    }
  }
  if (has_recovered) finding.title += ". A later try succeeded";
  return finding;
}

}  // namespace pinwatch::tool
