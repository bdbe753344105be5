#include <fmt/format.h>
#include <sys/shm.h>
#include <unistd.h>

#include "base/file_name.h"
#include "base/linux/module.h"
#include "base/loader/loader.h"
#include "runtime/settings.h"
#include "tools/analysis/inputs.h"
#include "tools/commands/commands.h"
#include "tools/commands/program.h"
#include "tools/commands/target.h"
#include "tools/output/text.h"

namespace pinwatch::tool {
namespace {

// A System V segment, because even an anonymous file must keep to the file size limit. It is
// removed at once, so that nothing is left behind however the tool ends. Linux still lets others
// attach it.
std::pair<int, Shared<trace::Ring>> make_ring() {
  const int id = shmget(IPC_PRIVATE, sizeof(trace::Ring), 0600 | SHM_NORESERVE);
  void* const memory = id >= 0 ? shmat(id, nullptr, 0) : MAP_FAILED;
  const int error = errno;
  shmctl(id, IPC_RMID, nullptr);
  if (memory == MAP_FAILED) {
    throw Failure(kToolFailed, "cannot make System V shared memory for the trace", error);
  }
  return {id, Shared<trace::Ring>(static_cast<trace::Ring*>(memory),
                                  [](trace::Ring* ring) { shmdt(ring); })};
}

Event own_event(trace::Facts facts) {
  facts.process = getpid();
  facts.time = sys::now(CLOCK_REALTIME);
  return {facts, host_name(), {}};
}

// A launcher's helper may take a moment to end after the program. A process in the middle of an
// exec is not attached, so the count must stay at zero for a while.
uint64_t count_still_running(int segment) {
  shmid_ds status{};
  const auto is_alone = [&] {
    return shmctl(segment, IPC_STAT, &status) != 0 || status.shm_nattch <= 1;
  };
  sys::poll_until(300 * sys::kMillisecond, [&] {
    return is_alone() && !sys::poll_until(30 * sys::kMillisecond, std::not_fn(is_alone));
  });
  return std::max<uint64_t>(status.shm_nattch, 1) - 1;
}

void remark_on(const trace::Ring& ring, const Analysis& analysis, bool briefly) {
  if (ring.stacks.refused != 0) {
    say("there were too many different stacks, and later events lack theirs");
  }
  if (briefly) return;
  if (ring.verbs_commands != 0 && ring.registrations == 0 && !analysis.has_failed_registrations()) {
    say("an RDMA device was opened, and no registration was seen");
  }
  if (const uint64_t count = ring.lookups_confirmed) {
    say("lookups of a middleware's cache that were found right: " + std::to_string(count));
  }
}

}  // namespace

int run(const RunOptions& options, AnalysisOptions analysis_options) {
  for (const auto& [name, value] : options.settings) setenv(name.c_str(), value.c_str(), 1);
  const auto settings = Settings::from_environment();
  if (settings.error != nullptr) throw Failure(kBadUsage, settings.error);
  if (settings.module_alone() && !module::open().valid()) {
    throw Failure(kToolFailed, module::kWantedInVain);
  }
  if (!analysis_options.json_path && settings.trace_file != nullptr) {
    analysis_options.json_path = settings.trace_file;
  }

  if (settings.sanitize) {
    analysis_options.quiet |= !options.all_changes;
    analysis_options.shows_errors_early = true;
    // Where each rank has a tool of its own, the first speaks for the job.
    analysis_options.is_silent_if_clean =
        rank_of_this_process().find_first_not_of('0') != std::string_view::npos;
  }

  const PreloadPath preload(settings);
  const auto [segment, ring] = make_ring();
  ring->magic = trace::Ring::kMagic;
  ring->listens_until = sys::kNever;
  ring->listening = true;
  ring->all_changes = options.all_changes;
  ring->stack_depth = options.stack_depth;
  Analysis analysis(analysis_options, stderr);
  RingReader reader(*ring, analysis);
  Program program(options.command,
                  {{"LD_PRELOAD", preload.with_the_others()},
                   // A program with AddressSanitizer may have default options that hide ours.
                   {"ASAN_OPTIONS", in_front_of("ASAN_OPTIONS", "verify_asan_link_order=0")},
                   {trace::kRingVariable, fmt::format("{}:{}", segment, getpid())}});
  analysis.begin();
  // The report of the trace must know this too, even if no process has an event.
  if (settings.sanitize) analysis.add(own_event({.type = Type::kStart, .sanitized = true}));

  std::optional<int> status;
  while (!status) status = program.wait_for(std::chrono::milliseconds(reader.read_some() ? 0 : 10));
  const uint64_t still_running = count_still_running(segment);
  ring->listens_until = 0;  // for children that outlive the program
  reader.finish();
  if (ring->processes == 0) {
    analysis.add(own_event({.type = Type::kUnfollowed,
                            .gap = trace::Gap::kEveryProcess,
                            .call = trace::CallName(file_name_in(options.command[0]))}));
  }
  remark_on(*ring, analysis, settings.sanitize);
  const Analysis::Outcome outcome =
      analysis.finish({ring->registrations, reader.lost(), true, still_running});
  if (outcome.status) return *outcome.status;
  return *status == 0 && !outcome.written ? int{kToolFailed} : Program::imitate(*status);
}

}  // namespace pinwatch::tool
