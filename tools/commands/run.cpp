#include <sys/stat.h>
#include <unistd.h>

#include "runtime/settings.h"
#include "tools/analysis/inputs.h"
#include "tools/commands/commands.h"
#include "tools/commands/program.h"
#include "tools/commands/target.h"
#include "tools/output/text.h"

namespace pinwatch::tool {
namespace {

// An anonymous file, so that nothing is left behind however the tool ends.
Descriptor make_ring_file() {
  Descriptor file(memfd_create("pinwatch-trace", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file.valid() || fchmod(file.get(), 0600) != 0 ||
      ftruncate(file.get(), sizeof(trace::Ring)) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
    throw Failure(kToolFailed, "cannot make shared memory for the trace", errno);
  }
  return file;
}

void remark_on(const trace::Ring& ring) {
  if (ring.processes == 0) {
    say("nothing was traced: a static or set-user-ID program does not load the library");
  }
  if (ring.devices_opened != 0 && ring.registrations == 0) {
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
  if (!analysis_options.json_path && settings.trace_file != nullptr) {
    analysis_options.json_path = settings.trace_file;
  }

  const PreloadPath preload;
  const Descriptor file = make_ring_file();
  const Shared<trace::Ring> ring = map_shared<trace::Ring>(file);
  ring->magic = trace::Ring::kMagic;
  ring->listens_until = sys::kNever;
  ring->listening = true;
  ring->all_changes = options.all_changes;
  Analysis analysis(analysis_options, stderr);
  RingReader reader(*ring, analysis);
  Program program(options.command,
                  {{"LD_PRELOAD", preload.with_the_others()},
                   // Without this, a program with AddressSanitizer refuses our preload.
                   {"ASAN_OPTIONS", in_front_of("ASAN_OPTIONS", "verify_asan_link_order=0")},
                   {trace::kRingVariable, path_of(file)}});
  analysis.begin();

  std::optional<int> status;
  while (!status) status = program.wait_for(std::chrono::milliseconds(reader.read_some() ? 0 : 10));
  ring->listens_until = 0;  // for children that outlive the program
  reader.finish();
  remark_on(*ring);
  const Analysis::Outcome outcome = analysis.finish({ring->registrations, reader.lost()});
  return outcome.status ? *outcome.status : Program::imitate(*status);
}

}  // namespace pinwatch::tool
