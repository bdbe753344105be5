// The words of each finding.
#include "tools/findings/finding.h"

#include <fmt/format.h>

#include "tools/environment.h"
#include "tools/output/text.h"

namespace pinwatch::tool {
namespace {

using trace::Kind;

// Empty, or a sentence with a space before it.
std::string advice_on(Allocator allocator) {
  constexpr std::array kSettings{
      "", "GLIBC_TUNABLES=glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0x7fffffffffff",
      "MALLOC_CONF=dirty_decay_ms:-1,muzzy_decay_ms:-1,oversize_threshold:0",
      "MIMALLOC_PURGE_DELAY=-1, or before version 2.1 MIMALLOC_ALLOW_DECOMMIT=0,",
      "TCMALLOC_RELEASE_RATE=0"};
  if (allocator == Allocator::kNone) return {};
  return fmt::format(" The allocator gave the pages back to the kernel, and {} makes it keep them.",
                     kSettings.at(static_cast<size_t>(allocator)));
}

double part_of_limit(const Process& process) {
  return static_cast<double>(process.peak) / static_cast<double>(process.memlock);
}

std::string name_of_key(const trace::Registration& registration, bool remote) {
  if (registration.kind == Kind::kIoUring) return fmt::format("fixed buffer {}", registration.lkey);
  if (registration.kind == Kind::kDevx) return fmt::format("DEVX umem {:#x}", registration.lkey);
  return remote ? fmt::format("rkey {:#x}", registration.rkey)
                : fmt::format("lkey {:#x}", registration.lkey);
}

std::string name_of_transfer(const Event& event) {
  const Kind holder = event.registration.kind;
  const std::string_view operation = name_of(event.operation);
  if (holder == Kind::kUcx) return fmt::format("a UCX {}", operation);
  if (holder == Kind::kLibfabric) return fmt::format("a libfabric {}", operation);
  if (holder == Kind::kIoUring) return fmt::format("an io_uring {}", operation);
  if (event.operation == trace::Operation::kAtomic) return "an atomic operation";
  return fmt::format("{} {}", event.operation <= trace::Operation::kReceive ? "a" : "an RDMA",
                     operation);
}

std::string advice_on_waiting(const Event& event) {
  const bool is_one_sided = event.operation >= trace::Operation::kWrite;
  if (event.stacks.own.is_through_mpi()) {
    return is_one_sided
               ? "Complete the transfer first, by MPI_Win_fence, MPI_Win_flush, "
                 "MPI_Win_unlock or, if it has a request, MPI_Wait."
               : "Wait for the transfer first. MPI_Wait or a successful MPI_Test must come "
                 "before this call.";
  }
  if (event.registration.kind == Kind::kLibfabric) {
    return "Read the transfer's completion first, or wait for its counter.";
  }
  return is_one_sided ? "Wait for the transfer's request first, or flush its endpoint."
                      : "Wait for the transfer's request first.";
}

Finding in_flight(const Group& group) {
  const Event& first = group.first;
  const Kind holder = first.registration.kind;
  std::string advice =
      "Poll the request's completion first. To give up on a request, move its queue pair to the "
      "error state or destroy it.";
  if (first.operation != trace::Operation::kReceive) {
    advice += " An unsignalled request has completed only when a later signalled one has.";
  }
  if (holder == Kind::kUcx || holder == Kind::kLibfabric) {
    advice = advice_on_waiting(first);
  } else if (holder == Kind::kIoUring) {
    advice = "Wait for the request's completion first, also after you have cancelled it.";
  } else if (holder == Kind::kPinned) {
    advice = "Hold the lease, and keep the buffer, until the request has completed.";
  }
  return {Level::kError,
          fmt::format("a buffer was {} while {} of {} at {:#x} was in flight, {}",
                      first.cause_and_call(), name_of_transfer(first),
                      format_bytes(first.range.size()), first.range.start, times(group)),
          first.stacks.released_at.empty() ? first.stacks.own : first.stacks.released_at,
          {{"released at", first.stacks.released_at},
           {"posted at", first.stacks.own},
           {"registered at", first.stacks.registered_at}},
          advice};
}

Finding write_after_free(const Group& group) {
  const Event& first = group.first;
  std::string advice =
      "Deregister before this call, or wait until the peer has finished with the key.";
  if (first.registration.kind == Kind::kIoUring) {
    advice = "Keep the buffer until the last request that uses it has completed.";
  } else if (first.registration.kind == Kind::kPinned) {
    advice =
        "Keep the buffer until the last transfer that uses its key has ended. A cached key "
        "outlives its lease.";
  } else if (first.stacks.registered_at.is_middlewares()) {
    advice = "Complete every transfer that uses the buffer first, by a wait, a flush or a fence.";
  }
  return {
      Level::kError,
      fmt::format("a buffer was written after it was {}: {} changed from offset {} of the "
                  "buffer at {:#x}, which {} still covered, {}",
                  first.cause_and_call(), counted(first.count, "byte"), first.offset,
                  first.range.start, name_of_key(first.registration, true), times(group)),
      first.stacks.released_at,
      {{"released at", first.stacks.released_at}, {"registered at", first.stacks.registered_at}},
      advice + " If no transfer wrote here, the program did so itself."};
}

const char* advice_on_stale_key(const Event& event) {
  if (event.cause_name() == "freed") {
    return "Keep the buffer until the last request that uses it has completed.";
  }
  return event.registration.kind == Kind::kPinned
             ? "The device used the old pages. Use a key only while its lease lasts, and acquire "
               "again once the memory has changed."
             : "The device used the old pages. Deregister before the memory is freed or unmapped, "
               "or take keys from pinwatch_acquire.";
}

Finding stale_key(const Group& group) {
  const Event& first = group.first;
  const trace::Stacks<Stack>& stacks = first.stacks;
  return {Level::kError,
          fmt::format("a work request used {} after its memory was {}, {}",
                      name_of_key(first.registration, false), first.cause_and_call(), times(group)),
          stacks.released_at.empty() ? stacks.own : stacks.released_at,
          {{"posted at", stacks.own},
           {"released at", stacks.released_at},
           {"registered at", stacks.registered_at}},
          advice_on_stale_key(first)};
}

// Without the sanitizer, the stack is that of the poll.
Finding remote_access(const Group& group) {
  const Event& first = group.first;
  const std::string what =
      fmt::format("{} at {:#x} with rkey {:#x} got a remote access error", name_of_transfer(first),
                  first.range.start, first.registration.rkey);
  const std::pair<std::string, Stack> own(first.sanitized ? "posted at" : "polled at",
                                          first.stacks.own);
  if (!group.revocation) {
    return {first.sanitized ? Level::kError : Level::kWarning,
            what + ", " + times(group),
            first.stacks.own,
            {own},
            "The key was revoked or deregistered, or does not allow this access. Run the peer with "
            "--json too, and give both traces to pinwatch report, which names the line that "
            "caused a revocation."};
  }
  const Event& revocation = *group.revocation;
  return {Level::kError,
          fmt::format(
              "{} in {}, {}. pinwatch had revoked that key in {} at {}, because its memory was {}",
              what, group.failed_in->label, counted(group.count, "time"), group.revoked_in->label,
              format_date(revocation.time), revocation.cause_and_call()),
          revocation.stacks.own.empty() ? first.stacks.own : revocation.stacks.own,
          {{"released at", revocation.stacks.own},
           own,
           {"registered at", revocation.stacks.registered_at}},
          "Without pinwatch the transfer would have used the old pages, and reported success. Keep "
          "the buffer until the peer has finished with its key."};
}

Finding revoked(const Group& group) {
  const Event& first = group.first;
  std::string keys;
  for (const auto& [rkey, time] : group.revoked) {
    keys += fmt::format("{}rkey {:#x} at {}", keys.empty() ? "" : ", ", rkey, format_date(time));
  }
  if (group.count > group.revoked.size()) {
    keys += fmt::format(", and {} more", group.count - group.revoked.size());
  }
  return {Level::kNotice,
          fmt::format("pinwatch revoked a key because its memory was {}, {}: {}",
                      first.cause_and_call(), times(group), keys),
          first.stacks.own,
          {{"released at", first.stacks.own}, {"registered at", first.stacks.registered_at}},
          "A peer that uses such a key gets a remote access error. A lazy cache does this by "
          "design. Anything else should deregister first."};
}

// No loss of the buffers' pages was seen.
std::string advice_on_repeats(const Group& group) {
  const Kind kind = group.first.registration.kind;
  if (kind == Kind::kPinned || kind == Kind::kOdp) {
    return "The cache did not keep them. If no line with \"slow\" says why, they were idle for too "
           "long, or the program has forked or flushed the cache.";
  }
  if (kind == Kind::kIoUring) return "Keep them registered, or cache them with pinwatch_acquire.";
  const std::string_view middleware = group.first.stacks.own.middleware();
  if (middleware.empty()) return "Keep the registration, or cache it with pinwatch_acquire.";
  for (size_t index = 0; index < kSwitches.size(); ++index) {
    if ((group.switches >> index & 1) != 0 && kSwitches.at(index).cache_of == middleware) {
      return fmt::format("The registration cache of {} is off, because of {}. Unset that.",
                         middleware, kSwitches.at(index).name);
    }
  }
  return fmt::format(
      "No unmap was seen between the uses, so the registration cache of {} is off or too small. "
      "pinwatch doctor names the variables that turn it off.",
      middleware);
}

Finding repeated(const Group& group) {
  Finding finding{Level::kWarning,
                  fmt::format("the same buffers were registered again {}, which took {}",
                              times(group), format_time(group.nanoseconds)),
                  group.first.stacks.own,
                  {{"registered at", group.first.stacks.own}}};
  if (group.after_a_loss <= group.count / 2) {
    finding.advice = advice_on_repeats(group);
    return finding;
  }
  finding.stacks.emplace_back("released at", group.loss.stack);
  finding.advice = group.first.registration.is_on_gpu()
                       ? "Their memory was freed between the uses. A pool of GPU memory keeps its "
                         "registrations."
                       : "Their pages went away between the uses, so no cache can keep them. Reuse "
                         "the buffers." +
                             advice_on(group.loss.allocator);
  return finding;
}

Finding leaked(const Group& group) {
  return {Level::kWarning,
          fmt::format("{} {} never deregistered, {} in all", counted(group.count, "registration"),
                      group.count == 1 ? "was" : "were", format_bytes(group.bytes)),
          group.first.stacks.own,
          {{"registered at", group.first.stacks.own}},
          "Its pages stay pinned, and its keys work, until the process ends. Deregister when "
          "the buffer is done with."};
}

Finding unmapped(const Group& group) {
  const Event& first = group.first;
  if (first.registration.is_on_gpu()) {
    return {
        Level::kNotice,
        fmt::format("GPU memory was {} while registered, {}", first.cause_and_call(), times(group)),
        first.stacks.own.empty() ? first.stacks.registered_at : first.stacks.own,
        {{"released at", first.stacks.own}, {"registered at", first.stacks.registered_at}},
        "Deregister first. Until then the registration holds that memory, and its keys do not "
        "reach what comes to lie at the address."};
  }
  return {Level::kNotice,
          fmt::format("memory was {} under a live registration, {}", first.cause_and_call(),
                      times(group)),
          first.stacks.own,
          {{"released at", first.stacks.own}, {"registered at", first.stacks.registered_at}},
          "A lazy cache does this by design. Anything else should deregister first, and "
          "--sanitize shows whether the key is used again." +
              advice_on(Loss::of(first).allocator)};
}

}  // namespace

Loss Loss::of(const Event& invalidation) {
  const Allocator named = invalidation.stacks.own.allocator();
  const bool is_glibcs = named == Allocator::kNone && invalidation.through_glibc;
  return {invalidation.stacks.own, is_glibcs ? Allocator::kGlibc : named};
}

std::string times(const Group& group) {
  const size_t processes = group.processes.size();
  return counted(group.count, "time") +
         (processes > 1 ? " in " + counted(processes, "process") : "");
}

Finding describe(Topic topic, const Group& group, bool must_be_traced) {
  switch (topic) {
    case Topic::kInFlight:
      return in_flight(group);
    case Topic::kWriteAfterFree:
      return write_after_free(group);
    case Topic::kStaleKey:
      return stale_key(group);
    case Topic::kRemoteAccess:
      return remote_access(group);
    case Topic::kRepeated:
      return repeated(group);
    case Topic::kFailedRegistration:
      return describe_failed_registration(group);
    case Topic::kUntraced:
    case Topic::kUnfollowed:
      return describe_gap(group, must_be_traced);
    case Topic::kLeaked:
      return leaked(group);
    case Topic::kRevoked:
      return revoked(group);
    default:
      return unmapped(group);
  }
}

bool is_near_limit(const Process& process) {
  return process.memlock != 0 && part_of_limit(process) >= 0.8;
}

Finding describe_peak(const Process& highest, size_t processes) {
  std::string title =
      fmt::format("pinned memory peaked at {} in {}", format_bytes(highest.peak), highest.label);
  if (highest.memlock == 0) return {Level::kNotice, title + ", with no memlock limit"};
  title += fmt::format(", {:.0f} % of the memlock limit of {}", 100 * part_of_limit(highest),
                       format_bytes(highest.memlock));
  if (!is_near_limit(highest)) return {Level::kNotice, title};
  if (processes > 1) title += fmt::format(", and at 80 % or more in {} processes", processes);
  return {
      Level::kWarning,
      title,
      highest.peak_at,
      {{"reached at", highest.peak_at}},
      "Without CAP_IPC_LOCK, registrations fail at the limit. Raise it, with ulimit -l, memlock "
      "in limits.conf or LimitMEMLOCK= in a systemd unit, or deregister sooner."};
}

}  // namespace pinwatch::tool
