// Writes what PINWATCH_SUMMARY asks for. docs/preload.md has both formats.
#include "runtime/summary.h"

#include <pinwatch/pinwatch.h>

#include <climits>
#include <string>

#include "adapters/preload.h"
#include "base/file_name.h"
#include "base/linux/descriptor.h"
#include "notifier/notifier.h"
#include "trace/line.h"
#include "trace/trace.h"

namespace pinwatch::preload {
namespace {

struct AdapterText {
  const char* name;
  const char* if_on;
  const char* if_unused;
};
// In the order of summary::Adapter and summary::Count.
constexpr auto kAdapters = std::to_array<AdapterText>({
    {"verbs", "registrations are cached and guarded", "no memory was registered through it"},
    {"windows", "a buffer that is registered again keeps its pin",
     "no private buffer was registered twice with remote rights"},
    {"ucx", "its cache gets our events", "UCX has made no cache"},
    {"libfabric", "pinwatch is its memory monitor", "libfabric has opened no fabric"},
    {"openmpi", "its cache is checked at each lookup", "Open MPI has made no cache of its own"},
    {"ummunotify", "the device is emulated", "the emulated device was not opened"},
});
constexpr std::array kCounts{"registrations_saved", "stale_entries_dropped", "keys_revoked"};

// The program may change its environment and its folder.
constinit const char* destination = nullptr;
constinit std::array<char, PATH_MAX> first_folder{};

const char* name_of_mode() {
  if (notifier::fork_generation() == 0) return "not started";
  const int features = pinwatch_features();
  if ((features & PINWATCH_HAS_MODULE) != 0) return "module";
  if ((features & PINWATCH_HAS_KERNEL) != 0) {
    return (features & PINWATCH_HAS_HOOKS) != 0 ? "both" : "kernel";
  }
  return (features & PINWATCH_HAS_HOOKS) != 0 ? "hooks" : "none";
}

// The state, and its reason.
std::pair<std::string, std::string> state_of(size_t adapter) {
  const summary::Record::State& state = summary::record().adapters.at(adapter);
  const char* const obstacle = state.obstacle.load();
  if (obstacle != nullptr) return {state.has_worked.load() ? "partly" : "off", obstacle};
  if (state.has_worked.load()) return {"on", kAdapters.at(adapter).if_on};
  return {"unused", kAdapters.at(adapter).if_unused};
}

std::string count_of(size_t index) {
  return std::to_string(summary::record().counts.at(index).load());
}

// As a JSON string, which has no control character either.
std::string quoted(std::string_view text) {
  std::string result;
  trace::LineWriter(result).add_value(text);
  return result;
}

std::string as_text(const std::string& process, const std::string& rank) {
  std::string text = "pinwatch: summary of " + quoted(program_invocation_short_name) +
                     ", process " + process + (rank.empty() ? "" : ", rank " + rank) +
                     "\n  mode: " + name_of_mode() + "\n";
  for (size_t index = 0; index < kAdapters.size(); ++index) {
    const auto [state, reason] = state_of(index);
    text.append("  ")
        .append(kAdapters.at(index).name)
        .append(": ")
        .append(state)
        .append(" (")
        .append(reason)
        .append(")\n");
  }
  return text + "  registrations saved: " + count_of(0) +
         ", stale entries dropped: " + count_of(1) + ", keys revoked: " + count_of(2) + "\n";
}

std::string as_json(const std::string& process, const std::string& rank) {
  utsname machine{};
  uname(&machine);
  std::string text = R"({"host":)" + quoted(machine.nodename) + R"(,"pid":)" + process +
                     (rank.empty() ? "" : R"(,"rank":)" + rank) + R"(,"program":)" +
                     quoted(program_invocation_short_name) + R"(,"mode":)" +
                     quoted(name_of_mode()) + R"(,"adapters":{)";
  for (size_t index = 0; index < kAdapters.size(); ++index) {
    const auto [state, reason] = state_of(index);
    text += quoted(kAdapters.at(index).name) + R"(:{"state":)" + quoted(state) + R"(,"reason":)" +
            quoted(reason) + "},";
  }
  text.back() = '}';
  for (size_t index = 0; index < kCounts.size(); ++index) {
    text += "," + quoted(kCounts.at(index)) + ":" + count_of(index);
  }
  return text + "}\n";
}

[[gnu::constructor]] void load() {
  destination = Settings::from_environment().summary;
  if (destination == nullptr) return;
  destination = strdup(destination);
  wants_summary = true;
  sys::call(SYS_getcwd, first_folder.data(), first_folder.size());
}

// Each is one write, so that processes can share a file or a terminal.
[[gnu::destructor]] void unload() try {
  if (destination == nullptr) return;
  const std::string process = std::to_string(sys::process_id());
  const std::string rank =
      rank_of_this_process().empty()
          ? ""
          : std::to_string(std::strtoul(rank_of_this_process().data(), nullptr, 10));
  if (std::string_view(destination) == "1") {
    write_without_signals(STDERR_FILENO, as_text(process, rank));
    return;
  }
  const bool is_anchored = *destination != '/' && first_folder[0] == '/';  // getcwd can fail
  std::string path = is_anchored ? std::string(first_folder.data()) + "/" : "";
  expand_file_name(destination, sys::process_id(), [&](std::string_view piece) { path += piece; });
  const Descriptor file(sys::status(SYS_openat, AT_FDCWD, path.c_str(),
                                    O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  const int error =
      file.valid() ? write_without_signals(file.get(), as_json(process, rank)) : file.get();
  if (error == 0) return;
  write_without_signals(STDERR_FILENO,
                        "pinwatch: the file that PINWATCH_SUMMARY names cannot be written: " +
                            std::string(std::strerror(-error)) + "\n");
} catch (const std::bad_alloc&) {
  trace::log("there is no memory for the summary");
}

}  // namespace
}  // namespace pinwatch::preload
