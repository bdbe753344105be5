#include "cache/pin_budget.h"

#include <linux/capability.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>

#include <array>

#include "base/arena.h"
#include "base/descriptor.h"

namespace pinwatch::cache::pin_budget {
namespace {

constinit ForkWiped<std::atomic<size_t>> shared;

[[gnu::constructor]] void load() { shared.arm_wipe(); }

size_t memlock() {
  static_assert(RLIM_INFINITY == SIZE_MAX);
  rlimit locked{};
  getrlimit(RLIMIT_MEMLOCK, &locked);
  return locked.rlim_cur;
}

// The capability counts only in the first user namespace, whose inode number is fixed.
bool is_exempt() {
  constexpr uint64_t kFirstNamespace = 0xeffffffd;
  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3, .pid = 0};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> sets{};
  return sys::call(SYS_capget, &header, sets.data()) == 0 &&
         (sets[0].effective & (1U << CAP_IPC_LOCK)) != 0 &&
         inode_of(Descriptor::open("/proc/thread-self/ns/user", O_RDONLY).get()) == kFirstNamespace;
}

}  // namespace

size_t default_bytes() {
  struct sysinfo machine {};
  sysinfo(&machine);
  return std::min<size_t>(memlock() / 4 * 3, machine.totalram / 4 * machine.mem_unit);
}

bool memlock_is_finite() { return memlock() != SIZE_MAX; }

size_t enforced_memlock() {
  const size_t limit = memlock();
  return limit == SIZE_MAX || is_exempt() ? SIZE_MAX : limit;
}

std::atomic<size_t>& used() { return shared; }

}  // namespace pinwatch::cache::pin_budget
