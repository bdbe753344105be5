// All that one run has found.
#pragma once

#include "tools/selftest/result.h"

namespace pinwatch::selftest {

enum class Kind : uint8_t { kRdma, kIoUring, kGpu };

inline const char* name_of(Kind kind) {
  constexpr std::array kNames{"rdma", "io_uring", "gpu"};
  return kNames.at(static_cast<size_t>(kind));
}

struct Report {
  struct Device {
    Kind kind;
    Result result;
  };

  std::map<std::string, std::string> machine;
  std::vector<Device> devices;
  std::map<Kind, std::string> absent;  // why there is no device of a kind
  bool devices_were_named = false;
};

// kPassed, kFailed or kInconclusive, with a sentence as its detail.
Result conclusion_of(const Report& report);

// Starts pinwatch, so it runs in a child process. The machine is in the result's facts.
Result describe_machine();

}  // namespace pinwatch::selftest
