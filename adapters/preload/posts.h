// PINWATCH_CHECK_KEYS. The calls that post are inline, and go through a table in the device's
// context.
#pragma once

#include <infiniband/verbs.h>

namespace pinwatch::preload {

// One thread at a time.
void check_posts_of(ibv_context& device);

}  // namespace pinwatch::preload
