#include "hooks/glibc.h"

#include <gnu/lib-names.h>
#include <sys/mman.h>

#include <algorithm>
#include <mutex>

#include "base/containers/arena.h"
#include "base/containers/per_thread.h"
#include "base/hook_verdict.h"
#include "base/linux/kernel_trials.h"
#include "base/loader/loaded_object.h"
#include "base/loader/loader.h"
#include "base/loader/search_order.h"
#include "base/lock.h"
#include "hooks/gpu_hooks.h"
#include "hooks/mapped_object.h"
#include "hooks/stubs.h"
#include "notifier/gpu/interception.h"
#include "notifier/hook_status.h"
#include "notifier/notifier.h"
#include "trace/trace.h"

namespace pinwatch::hooks {
namespace {

using Shape = Site::Shape;

// The first argument of a test call. The kernel refuses it as an address and as a descriptor.
constexpr int kTestArgument = -0x7077'7077;

struct Function {
  enum class Test : uint8_t {
    kNone,         // no page is lost unseen without it, or a call is not harmless
    kInLibc,       // a wrapper might read the path
    kWithWrapper,  // the program's calls may go to another library's definition
  };
  const char* name;
  Test test = Test::kNone;
  Shape shape = Shape::kFixedNumber;
};
using enum Function::Test;

// mprotect comes first, so that another patcher's calls wait while we write the rest.
constexpr auto kFunctions = std::to_array<Function>({
    {"mprotect", kWithWrapper},
    {"syscall", kWithWrapper, Shape::kAnyNumber},
    {"munmap", kWithWrapper},
    {"brk"},
    {"mmap", kWithWrapper},
    {"mremap", kWithWrapper},
    {"madvise", kWithWrapper},
    {"posix_madvise", kWithWrapper},
    {"process_madvise", kWithWrapper},
    {"shmat", kWithWrapper},
    {"shmdt", kWithWrapper},
    {"remap_file_pages", kWithWrapper},
    {"truncate", kInLibc},
    {"ftruncate", kWithWrapper},
    {"fallocate", kWithWrapper},
    {"fallocate", kNone, Shape::kCancellable},
    {"pkey_mprotect"},
    {"mlock"},
    {"mlock2"},
    {"munlock"},
    {"ioctl"},
    {"unshare"},
    {"setns"},
    {"capset"},
});

// A child inherits these, as it does the code that they stand for. load() sets the first four, and
// the lock guards the rest.
constinit std::array<Range, kFunctions.size()> functions;  // of the libc that we call
constinit std::optional<LoadedObject> loader;
constinit std::optional<LoadedObject> allocator;  // unless it is glibc's or a sanitizer's
constinit bool has_sanitizer = false;
constinit bool has_failed_to_write = false;
constinit std::atomic<HookVerdict> verdict{HookVerdict::kUntested};
constinit bool has_diverted_the_rest = false;  // the loader, the allocator and other namespaces

struct State {
  Lock<LockRank::kCode> lock;  // taken only with signals blocked
  PerThread<bool> test_call_has_arrived;
  std::atomic<int> testers{0};
  uintptr_t patcher = 0;      // the thread that has made code writable, or 0
  sys::Nanos changed_at = 0;  // by a patcher; the lock guards both
};
PINWATCH_FORK_WIPED(State, state);

Range code_in_libc(std::string_view name) {
  return functions.at(static_cast<size_t>(std::ranges::find(kFunctions, name, &Function::name) -
                                          kFunctions.begin()));
}

void divert_libc(const LoadedObject& libc, CodeWriter& writer) {
  for (const Function& function : kFunctions) {
    has_failed_to_write |=
        !divert(libc.code_of(function.name), function.shape, Calls::kAll, writer);
  }
}

bool divert_memory_calls(const LoadedObject& object, CodeWriter& writer) {
  return object.for_each_unwindable([&](Range code) {
    has_failed_to_write |= !divert(code, Shape::kFixedNumber, Calls::kOnMemory, writer);
  });
}

// A patcher's own munmap as a rule ends in syscall(). But UCX 1.13 has an instruction for brk.
// Returns false if the loader's list could not be read.
bool divert_patchers(CodeWriter& writer) {
  std::array<uintptr_t, kFunctions.size()> targets{};
  std::ranges::transform(functions, targets.begin(), [](Range code) {
    return !code.empty() && handler_of(code) == nullptr ? target_of_entry(code.start) : 0;
  });
  if (std::ranges::max(targets) == 0) return true;
  const LoaderVisit visit;
  if (!visit.allowed()) return false;
  while_objects([&](const dl_phdr_info& info) {
    const LoadedObject object(info);
    if (std::ranges::any_of(targets, [&](uintptr_t to) { return object.contains(to, PF_X); })) {
      divert_memory_calls(object, writer);
    }
    return true;
  });
  return true;
}

// Each namespace of dlmopen or LD_AUDIT has a libc of its own.
void divert_other_namespaces(CodeWriter& writer) {
  Mapping own;
  if (MappingReader().find(functions.front().start, own) != 0) return;
  const uintptr_t own_base = search_order::glibc().l_addr;
  const auto* const header = pointer_to<Elf64_Ehdr>(own_base);
  MappingReader reader;
  uintptr_t done = own_base;
  for (Mapping other; reader.find(other.range.end, other) == 0;) {
    const uintptr_t base = other.range.start - other.offset;
    if (!other.executable || other.inode != own.inode || other.device != own.device ||
        base == own_base || base == std::exchange(done, base)) {
      continue;
    }
    divert_libc(
        LoadedObject(base, {pointer_to<Elf64_Phdr>(own_base + header->e_phoff), header->e_phnum}),
        writer);
  }
}

// Under the lock, as are the next two. It writes only what is not diverted, so it can run again.
bool divert_all() {
  CodeWriter writer;
  if (FirstHandler* const other_copys = handler_of(code_in_libc("syscall"))) chain_to(*other_copys);
  divert_libc(LoadedObject(search_order::glibc()), writer);
  if (!has_diverted_the_rest) {
    if (allocator) divert_memory_calls(*allocator, writer);
    divert_other_namespaces(writer);
    has_diverted_the_rest = loader && divert_memory_calls(*loader, writer);
  }
  return divert_patchers(writer);
}

// A patcher that came before us has saved glibc's own bytes. It could put them back unseen.
bool can_be_restored_unseen(const Function& function) {
  const Range code = code_in_libc(function.name);
  Mapping mapping;
  return function.test != kNone && !code.empty() && diverted_site_in(code) == 0 &&
         MappingReader().find(code.start, mapping) == 0 && mapping.writable;
}

// A call of brk would race with malloc for glibc's copy of the break. So a patcher's brk counts as
// seen if the same patcher's munmap passes its test.
HookVerdict look_at_the_code() {
  if (has_failed_to_write) return HookVerdict::kCannotWrite;
  if (std::ranges::any_of(kFunctions, can_be_restored_unseen)) return HookVerdict::kLeftWritable;
  const bool sees_brk =
      handler_of(code_in_libc("brk")) != nullptr || handler_of(code_in_libc("munmap")) == nullptr;
  return sees_brk && has_diverted_the_rest ? HookVerdict::kTrusted : HookVerdict::kCallNotSeen;
}

bool arrives(const Function& function, void* definition) {
  if (definition == nullptr) return true;
  const PerThread<bool>::Scope trial(state.test_call_has_arrived, false);
  auto* const call = reinterpret_cast<long (*)(long, ...)>(definition);
  if (function.shape == Shape::kAnyNumber) {
    call(SYS_munmap, long{kTestArgument}, 0L);
  } else {
    call(kTestArgument, 0L, 0L, 0L, 0L, 0L);
  }
  return trial.has_value() && *state.test_call_has_arrived.find();
}

// They run another patcher's code, and so are made without our lock.
bool test_calls_arrive() {
  return std::ranges::all_of(kFunctions, [](const Function& function) {
    if (function.test == kNone) return true;
    void* const own = code_in_libc(function.name).pointer();
    void* const first = search_order::first_definition(function.name);
    const bool is_wrapped = first != own && function.test == kWithWrapper && !has_sanitizer;
    return arrives(function, own) && (!is_wrapped || arrives(function, first));
  });
}

void check() {
  const CallerState caller;
  const NoSignals no_signals;
  std::unique_lock guard(state.lock);
  // It would go on with its translations of the old code.
  if (kernel_trials::runs_under_valgrind()) verdict.store(HookVerdict::kValgrind);
  // A test call must not run code that another thread is overwriting.
  const sys::Nanos changed_at = state.changed_at;
  const bool is_quiet = state.patcher == 0 || state.patcher == this_thread() ||
                        sys::now() - changed_at > sys::kSecond;
  if (verdict.load() == HookVerdict::kUntested && is_quiet && divert_all()) {
    HookVerdict found = look_at_the_code();
    ++state.testers;
    guard.unlock();
    if (found == HookVerdict::kTrusted && !test_calls_arrive()) found = HookVerdict::kCallNotSeen;
    --state.testers;
    guard.lock();
    // A sanitizer's allocator makes its own system calls, under locks that our hooks would need.
    if (found == HookVerdict::kTrusted && has_sanitizer) found = HookVerdict::kSanitizer;
    if (state.changed_at == changed_at) verdict.store(found);
  }
  if (verdict.load() == HookVerdict::kTrusted || verdict.load() == HookVerdict::kSanitizer) {
    notifier::trust_hooks(has_sanitizer);
  }
}

void note_change_of_code(bool is_over, bool may_be_anywhere) {
  const checks::NotInHook not_under_mallocs_lock;
  const SavedErrno saved;
  const NoSignals no_signals;
  std::unique_lock guard(state.lock);
  state.patcher = is_over ? 0 : this_thread();
  state.changed_at = sys::now();
  verdict.store(HookVerdict::kUntested);
  notifier::suspend_hooks();
  has_diverted_the_rest &= !may_be_anywhere;
  if (is_over) divert_all();
  guard.unlock();
  sys::poll_until(sys::kSecond, [] { return state.testers.load() == 0; });
  notifier::check_hooks_soon();
}

// With a tool or a GPU, there is something to see before the first registration.
[[gnu::constructor(104)]] void load() {
  const LoadedObject libc(search_order::glibc());
  std::ranges::transform(kFunctions, functions.begin(),
                         [&](const Function& function) { return libc.code_of(function.name); });
  const uintptr_t allocate = address_of(search_order::first_definition("malloc"));
  while_objects([&](const dl_phdr_info& info) {
    const LoadedObject object(info);
    if (object.has_soname(LD_SO)) loader = object;
    if (!object.contains(allocate) || object.has_soname(LIBC_SO)) return true;
    has_sanitizer = object.definition("__sanitizer_get_allocated_size") != nullptr;
    if (!has_sanitizer) allocator = object;
    return true;
  });
  notifier::hook_functions = {check, gpu::intercept_loaded_driver};
  notifier::start_hooks_if_needed_now();
}

}  // namespace

bool is_test_call(const SystemCall& call) {
  if (static_cast<int>(call.arguments[0]) != kTestArgument) return false;
  bool* const has_arrived = state.test_call_has_arrived.find();
  if (has_arrived != nullptr) *has_arrived = true;
  return has_arrived != nullptr;
}

// The other patcher cannot write before its call returns. tests/model/sites.pml has these steps.
void note_protection_of(Range pages, int protection) {
  if (std::ranges::none_of(functions, [&](Range code) { return code.overlaps(pages); })) return;
  note_change_of_code((protection & PROT_WRITE) == 0, false);
}

// The address of a libc that the program has closed may hold data by now.
long discard(Range pages, Call call) {
  Mapping mapping;
  const uintptr_t site = diverted_site_in(pages);
  if (site == 0 || MappingReader().find(site, mapping) != 0 || !mapping.executable) return call();
  note_change_of_code(false, true);
  const long result = call();
  note_change_of_code(true, true);
  return result;
}

void note_mapped_file(const SystemCall& call, uintptr_t address) {
  if (!loader || !loader->contains(call.site)) return;
  std::array<char, 1024> path;
  const std::string_view name = name_of_mapped_file(call, path);
  const bool is_libc = name.starts_with("libc.so") || name.starts_with("libc-2.");
  if (!is_libc && !notifier::gpu::is_driver(name)) return;
  std::array<Elf64_Phdr, 24> segments;
  const std::optional<LoadedObject> object = object_completed_by(call, address, segments);
  if (!object) return;
  if (!is_libc) return gpu::intercept(*object);
  CodeWriter writer;
  std::unique_lock guard(state.lock);
  divert_libc(*object, writer);
  if (!has_failed_to_write) return;
  guard.unlock();
  note_change_of_code(true, false);
}

}  // namespace pinwatch::hooks

pinwatch::HookVerdict pinwatch::pinwatch_private_hook_verdict() { return hooks::verdict.load(); }
