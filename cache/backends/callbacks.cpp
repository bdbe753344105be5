// The caller's own backend.
#include "base/sized_struct.h"
#include "cache/backends/device.h"

namespace pinwatch::cache {

int Device::use_callbacks(const pinwatch_backend* theirs) {
  if (const int error = copy_in(theirs, offsetof(pinwatch_backend, supports_odp), backend)) {
    return error;
  }
  dmabuf = Export::kWanted;
  return backend.register_range != nullptr && backend.deregister != nullptr ? 0 : -EINVAL;
}

}  // namespace pinwatch::cache
