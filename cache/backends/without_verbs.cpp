// In place of verbs.cpp, for a build without the headers of libibverbs.
#include <cerrno>

#include "cache/backends/device.h"

namespace pinwatch::cache {

// NOLINTNEXTLINE(readability-convert-member-functions-to-static)
int Device::use_verbs(ibv_pd* /*pd*/, const Setup& /*setup*/) { return -ELIBACC; }

// Nothing here can tell whether fork protection is on.
bool verbs_may_keep_pins() { return false; }
void give_back_to_children(const pinwatch_region& /*region*/) {}

}  // namespace pinwatch::cache
