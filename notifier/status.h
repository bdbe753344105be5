// What `pinwatch attach` and `pinwatch top` find of a process. It is an anonymous file that only
// this user can open, through /proc, so nothing is left of it however the process ends.
#pragma once

#include "notifier/trace_format.h"

namespace pinwatch::trace {

// Once in each process. Without memory or a descriptor there is none.
void offer_status();

// In a child, whose status is its parent's.
void drop_status();

// Null if there is none.
Status* own_status();

}  // namespace pinwatch::trace
