// In place of verbs.cpp, for a build without the headers of libibverbs.
#include <cerrno>

#include "cache/setup.h"

namespace pinwatch::cache {

int use_verbs(ibv_pd* /*domain*/, Setup& /*setup*/) { return -ELIBACC; }

}  // namespace pinwatch::cache
