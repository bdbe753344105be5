// In place of libfabric.cpp, for a build without the headers of libfabric.
#include <cerrno>

#include "cache/backends/device.h"

namespace pinwatch::cache {

// NOLINTNEXTLINE(readability-convert-member-functions-to-static)
int Device::use_libfabric(fid_domain* /*domain*/, const fi_info* /*info*/, fid_ep* /*endpoint*/,
                          bool /*has_manual_progress*/) {
  return -ELIBACC;
}

}  // namespace pinwatch::cache
