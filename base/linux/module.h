// Opens the kernel module's device. The event source and `pinwatch doctor` use it.
#pragma once

#include "base/linux/descriptor.h"
#include "kernel/interface.h"

namespace pinwatch::module {

inline constexpr const char* kWantedInVain =
    "PINWATCH_SOURCES=module needs the kernel module, and /dev/pinwatch cannot be used; `pinwatch "
    "doctor` says why";

// Holds -EPROTO if the module has another version of the interface.
inline Descriptor open() {
  Descriptor device = Descriptor::open("/dev/pinwatch", O_RDONLY);
  if (!device.valid() || sys::status(SYS_ioctl, device.get(), PW_GET_VERSION) == PW_VERSION) {
    return device;
  }
  return Descriptor(-EPROTO);
}

}  // namespace pinwatch::module
