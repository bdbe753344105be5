#include "tools/selftest/report.h"

#include <gnu/libc-version.h>
#include <pinwatch/pinwatch.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <string_view>

namespace pinwatch::selftest {
namespace {

using Filter = std::function<bool(const Report::Device&)>;

std::string names_of(const Report& report, const Filter& filter) {
  std::string names;
  for (const Report::Device& device : report.devices) {
    if (filter(device)) names += (names.empty() ? "" : ", ") + device.result.name;
  }
  return names;
}

Filter with(Verdict verdict) {
  return [verdict](const Report::Device& device) { return device.result.verdict == verdict; };
}

// A second card with no cable is common, and so is a container without io_uring. But io_uring's
// success must not stand for a machine whose cards or GPUs were all left out.
bool is_missed(const Report& report, const Report::Device& device) {
  if (device.result.verdict != Verdict::kSkipped) {
    return device.result.verdict == Verdict::kInconclusive;
  }
  const auto stands_in = [&](const Report::Device& other) {
    return other.result.verdict == Verdict::kPassed &&
           (other.kind == device.kind || device.kind == Kind::kIoUring);
  };
  return report.devices_were_named || std::ranges::none_of(report.devices, stands_in);
}

const char* mode_of(int features) {
  if ((features & PINWATCH_HAS_MODULE) != 0) return "module";
  const bool has_hooks = (features & PINWATCH_HAS_HOOKS) != 0;
  if ((features & PINWATCH_HAS_KERNEL) != 0) return has_hooks ? "both" : "kernel";
  return has_hooks ? "hooks" : "none";
}

}  // namespace

Result conclusion_of(const Report& report) {
  using enum Verdict;
  if (const std::string failed = names_of(report, with(kFailed)); !failed.empty()) {
    return {kFailed, "A check failed on " + failed + ". Do not rely on pinwatch there."};
  }
  const std::string passed = names_of(report, with(kPassed));
  const std::string missed =
      names_of(report, [&](const Report::Device& device) { return is_missed(report, device); });
  std::string sentences = passed.empty() ? "" : "pinwatch kept its guarantees on " + passed + ".";
  const auto add = [&](const char* start, const std::string& names) {
    if (!names.empty()) sentences += (sentences.empty() ? "" : " ") + (start + names) + ".";
  };
  add("No check failed, but too little could be checked on ", missed);
  add("Skipped: ", names_of(report, [&](const Report::Device& device) {
        return with(kSkipped)(device) && !is_missed(report, device);
      }));
  return {missed.empty() && !passed.empty() ? kPassed : kInconclusive, sentences};
}

Result describe_machine() {
  Result machine;
  pinwatch_set_log(
      [](void* detail, const char* message) { *static_cast<std::string*>(detail) = message; },
      &machine.detail);
  const int features = pinwatch_features();
  pinwatch_set_log(nullptr, nullptr);
  if (features < 0) {
    return {Verdict::kFailed, machine.detail.empty() ? std::strerror(-features) : machine.detail};
  }
  utsname system{};
  uname(&system);
  const int version = pinwatch_version();
  machine.facts = {
      {"pinwatch", std::to_string(version >> 16) + '.' + std::to_string(version >> 8 & 0xff) + '.' +
                       std::to_string(version & 0xff)},
      {"linux", system.release},
      {"architecture", system.machine},
      {"glibc", gnu_get_libc_version()},
      {"page_size", std::to_string(getpagesize())},
      {"memlock", memlock_limit()},
      {"mode", mode_of(features)}};
  return machine;
}

}  // namespace pinwatch::selftest
