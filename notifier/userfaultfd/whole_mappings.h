// Registers memory with userfaultfd without changing the program's mappings.
//
// Registering a part of a mapping splits it. mremap then refuses the whole, huge pages at the split
// become small ones, and a child inherits the pieces. So only whole mappings are registered. A
// registered mapping in turn merges with no unregistered neighbour, so hooks register the
// neighbours that would have merged: see joining.h.
#pragma once

#include "base/function_ref.h"
#include "base/linux/descriptor.h"
#include "notifier/source.h"

namespace pinwatch::notifier::whole_mappings {

// The process's userfaultfd, which source.cpp opens and closes. It is used only while in_use(), and
// only under the registry's lock, in a hooked call that is in flight, or for a watch.
[[gnu::visibility("hidden")]] inline constinit KeptDescriptor descriptor;
[[gnu::visibility("hidden")]] inline constinit std::atomic<Source*> owner{nullptr};

// Whether userfaultfd is the kernel source. If not, the next two do nothing.
bool in_use();
int add_to_source(Range pages);
void remove_from_source(Range pages);
// Whether our userfaultfd has had a mapping, here or in a process that this one was forked from.
[[gnu::visibility("hidden")]] inline constinit std::atomic<bool> may_have_split{false};

// Visits the parts that the record has, without its lock, and tells which are anonymous. With
// `takes` they leave the record. False if the lock could not be had.
bool for_each_registered_part(Range pages, bool takes, FunctionRef<void(Range, bool)> visit);

// Registers the mappings of an inserted watch. Returns 0, or the kernel's error.
int add(Range pages, const Subscription& subscription);

// The mappings at and beside these pages are unregistered 100 ms later, unless a watch needs them
// by then. A program that registers for each message is about to, and unregistering walks all of
// their pages. The caller holds the registry's lock.
void remove_later(Range pages);
void remove_unwatched_now();

}  // namespace pinwatch::notifier::whole_mappings
