// What backs one of the program's memory regions: a lease from the cache of its protection domain,
// with or without a window over it, or a registration of its own. Errors are negative errno values.
#pragma once

#include <pinwatch/pinwatch.h>

#include "adapters/verbs/registrations.h"
#include "grants/client.h"
#include "notifier/gpu/gpu.h"

namespace pinwatch::preload {

// With neither a lease nor a registration, the region has been revoked.
struct Backing {
  pinwatch_lease lease{};
  grants::Binding window{};
  ibv_mr* own = nullptr;
  bool paged = false;  // though the program did not ask for that

  int end();
  // Ends the keys, but leaves the record of a window to end().
  int revoke();
  // Ends only what is ours, for a device that is closed with its regions registered.
  int end_lease();
  // Ends it too, but leaves the kernel's region to another process that has imported it.
  void unimport(const ibv_pd* domain);
};

bool is_revocable(const MemoryRequest& request);

// Empty unless PINWATCH_GPU is set.
notifier::gpu::Memory gpu_memory_of(const MemoryRequest& request);

int back(const MemoryRequest& request, Backing& backing);
// Does the same if the rights are local and the cache has the region. It takes no lock as a rule.
bool back_by_a_hit(const MemoryRequest& request, Backing& backing);
// After the end of a registration of its own with remote rights. The next one gets a window.
void expect_again(const MemoryRequest& request);
// After a registration that is not from the cache. The trace is told why.
void count_as_uncached(const MemoryRequest& request, bool is_of_another_call);
int register_own(const MemoryRequest& request, ibv_mr*& region);

}  // namespace pinwatch::preload
