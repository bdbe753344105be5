// The process's one userfaultfd, and the thread that reads it.
#pragma once

#include "base/range.h"

namespace pinwatch::notifier::kernel {

// Leaves alive() false if the kernel refuses.
void start();
bool alive();

// Ends every registration, so that no release waits for the reader any more.
void stop();

// The same for a process with one thread of its own, after which start() may be called again.
void end();

// In a child, which must not hold its parent's descriptor open.
void drop_descriptor();

// The reader has a descriptor table of its own, so it cannot use anyone else's descriptors.
bool on_reader_thread();

// Waits briefly for a moment at which every release that has begun was read by the reader. False
// if none came, or if the source is lost. Needs no lock to be held.
bool probe();

int add(Range pages);
void remove(Range pages);
// For pages that may have the program's own userfaultfd, which older kernels would let us remove.
bool remove_if_ours(Range pages);

}  // namespace pinwatch::notifier::kernel
