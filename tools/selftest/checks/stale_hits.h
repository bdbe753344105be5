#pragma once

#include "tools/selftest/device_run.h"
#include "tools/selftest/subject.h"

namespace pinwatch::selftest {

// Plays the staleness matrix, or its sample. Each cell opens the device in a process of its own.
void check_stale_hits(DeviceRun& run, const std::function<Subject()>& open);

}  // namespace pinwatch::selftest
