#include <fmt/format.h>
#include <poll.h>
#include <sys/file.h>
#include <unistd.h>

#include <csignal>

#include "tools/analysis/inputs.h"
#include "tools/commands/commands.h"
#include "tools/commands/target.h"
#include "tools/output/text.h"

namespace pinwatch::tool {
namespace {

// After this time without a word from us, the process takes no more stacks.
constexpr sys::Nanos kListenTime = 5 * sys::kSecond;

volatile std::sig_atomic_t interrupted = 0;

bool goes_on(const Descriptor& process, int milliseconds) {
  pollfd ended{process.get(), POLLIN, 0};
  return poll(&ended, 1, milliseconds) != 1 && interrupted == 0;
}

Target wait_for_status(int id, const Descriptor& process) {
  if (access(fmt::format("/proc/{}/fd", id).c_str(), R_OK) != 0) {
    throw Failure(kToolFailed, fmt::format("cannot look into process {}", id), errno);
  }
  if (read_proc(id, "maps").find("/libpinwatch.so") == std::string::npos) {
    throw Failure(kToolFailed,
                  fmt::format("process {} does not have pinwatch: link it, or preload it", id));
  }
  for (bool told = false; goes_on(process, told ? 100 : 0); told = true) {
    if (std::optional<Target> target = Target::find(id)) return std::move(*target);
    if (!told) say("waiting for its first cache, notifier or verbs registration");
  }
  throw Failure(kToolFailed, fmt::format("process {} did not start to use pinwatch", id));
}

}  // namespace

int attach(int process, const RunOptions& live, const AnalysisOptions& options) {
  const Descriptor handle(sys::status(SYS_pidfd_open, process, 0));
  if (!handle.valid()) {
    throw Failure(kToolFailed, fmt::format("cannot attach to {}", process), -handle.get());
  }
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGPIPE}) {
    std::signal(signal, [](int) { interrupted = 1; });
  }
  const Target target = wait_for_status(process, handle);
  // The kernel drops this lock when the tool ends, even if it is killed.
  if (!target.status->ring_is_free || flock(target.file.get(), LOCK_EX | LOCK_NB) != 0) {
    throw Failure(kToolFailed, fmt::format("process {} is being traced already", process));
  }
  trace::Ring& ring = target.status->ring;
  Analysis analysis(options, stdout);
  analysis.begin();
  RingReader reader(ring, analysis);
  const uint64_t registrations_before = ring.registrations;
  const auto listen = [&] {
    ring.listens_until = sys::now(CLOCK_REALTIME) + kListenTime;
    ring.all_changes = live.all_changes;
    ring.stack_depth = live.stack_depth;
    return ring.listening.exchange(true);
  };
  listen();
  say(fmt::format("attached to {}; Ctrl-C detaches", process));
  while (goes_on(handle, reader.read_some() ? 0 : 10)) {
    flush_stdout();
    if (!listen()) say("the tool was held up for seconds, and events of that time are missing");
  }
  ring.all_changes = false;
  ring.listening = false;
  reader.finish();
  const Analysis::Outcome outcome =
      analysis.finish({ring.registrations - registrations_before, reader.lost(), false});
  // Gives the process back the memory that the events took.
  const auto slots = static_cast<off_t>(address_of(&ring.slots) - address_of(target.status.get()));
  fallocate(target.file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, slots,
            sizeof(ring.slots));
  return outcome.status.value_or(outcome.written ? 0 : int{kToolFailed});
}

}  // namespace pinwatch::tool
