// The selftest's calls of the CUDA driver, under the tests' names.
#pragma once

#include "tools/selftest/gpu/driver.h"

namespace pinwatch::test::cuda {
using namespace selftest::cuda;  // NOLINT(google-build-using-namespace)
}
