#include <fmt/format.h>
#include <pinwatch/pinwatch.h>

#include <nlohmann/json.hpp>

#include "tools/commands/commands.h"
#include "tools/commands/examination.h"
#include "tools/output/text.h"

namespace pinwatch::tool {
namespace {

struct ModeText {
  const char* name;
  const char* meaning;
};

ModeText describe_mode(int features) {
  const bool hooks = (features & PINWATCH_HAS_HOOKS) != 0;
  if ((features & PINWATCH_HAS_KERNEL) == 0) {
    return hooks ? ModeText{"hooks",
                            "Releases by raw system call go unseen, and a buffer that glibc has "
                            "freed is "
                            "registered again."}
                 : ModeText{
                       "none",
                       "Memory is paged on demand where the device can, and otherwise not cached."};
  }
  if (!hooks) return {"kernel", "Every hit makes a system call, and files are not cached."};
  return {"both", (features & PINWATCH_ALWAYS_PROBES) != 0
                      ? "That is the best. With PINWATCH_STRICT every hit makes a system call."
                      : "That is the best: a hit makes no system call, and raw releases are seen."};
}

std::string to_json(const Examination& found) {
  using Json = nlohmann::ordered_json;
  Json result{{"rung", describe_mode(found.features).name},
              {"meaning", describe_mode(found.features).meaning},
              {"checks", Json::object()},
              {"devices", Json::array()}};
  for (const Check& check : found.checks) {
    result["checks"][check.name] = {
        {"ok", check.ok}, {"found", check.found}, {"advice", check.ok ? "" : check.advice}};
  }
  for (const Device& device : found.devices) {
    result["devices"].push_back({{"name", device.name},
                                 {"opens", device.opens},
                                 {"odp", device.odp},
                                 {"implicit_odp", device.implicit_odp},
                                 {"window_1", device.window_1},
                                 {"window_2", device.window_2}});
  }
  return result.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

std::string format_check(const Check& check) {
  const std::string indent(19, ' ');
  const std::string mark = check.ok ? "ok  " : coloured("poor", Colour::kYellow, stdout);
  return fmt::format("{} {:<13} {}\n", mark, keep_start(printable(check.name), 13), check.found) +
         (check.ok ? "" : wrapped(indent + check.advice, indent));
}

Check as_check(const Device& device) {
  if (!device.opens) {
    return {device.name, false, "cannot be opened", "Give this user access to /dev/infiniband."};
  }
  const auto yes = [](bool has) { return has ? "yes" : "no"; };
  return {
      device.name, true,
      fmt::format("ODP {}, implicit ODP {}, type 1 windows {}, type 2 windows {}", yes(device.odp),
                  yes(device.implicit_odp), yes(device.window_1), yes(device.window_2)),
      ""};
}

}  // namespace

int doctor(bool as_json) {
  const Examination found = examine();
  if (as_json) {
    put(stdout, to_json(found));
    return 0;
  }
  std::string text;
  for (const Check& check : found.checks) text += format_check(check);
  for (const Device& device : found.devices) text += format_check(as_check(device));
  if (found.devices.empty()) {
    text += format_check(
        {"RDMA", false, "no device",
         "Install ibverbs-providers. With no hardware, `rdma link add` makes a Soft-RoCE device."});
  }
  const ModeText mode = describe_mode(found.features);
  put(stdout, text + '\n' +
                  wrapped(fmt::format("Rung of the ladder: {}. {}", mode.name, mode.meaning), ""));
  return 0;
}

}  // namespace pinwatch::tool
