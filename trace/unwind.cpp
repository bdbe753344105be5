#include "trace/internal.h"

#ifdef PINWATCH_HAS_UNWIND_HEADERS
#define UNW_LOCAL_ONLY
#include <libunwind.h>
#endif
#include <unwind.h>

#include <algorithm>
#include <array>

#include "base/containers/arena.h"
#include "base/containers/per_thread.h"
#include "base/linux/descriptor.h"
#include "base/loader/loader.h"

namespace pinwatch::trace {

// See CMakeLists.txt.
decltype(_Unwind_Backtrace) own_backtrace asm("pinwatch_backtrace");
decltype(_Unwind_GetIP) own_get_ip asm("pinwatch_get_ip");

namespace {

PINWATCH_FORK_WIPED(PerThread<bool>, unwinding_threads);

size_t with_compiler_runtime(std::span<uintptr_t> addresses) {
  std::span<uintptr_t> rest = addresses;
  own_backtrace(
      [](_Unwind_Context* context, void* argument) {
        auto& room = *static_cast<std::span<uintptr_t>*>(argument);
        if (room.empty() || own_get_ip(context) == 0) return _URC_END_OF_STACK;
        room.front() = own_get_ip(context);
        room = room.subspan(1);
        return _URC_NO_REASON;
      },
      &rest);
  return addresses.size() - rest.size();
}

#ifdef PINWATCH_HAS_UNWIND_HEADERS

// Never linked: it exports _Unwind_*, and would take over the program's exceptions.
constexpr const char* kLibrary = "libunwind.so.8";
constinit auto init_local = PINWATCH_LAZY(kLibrary, unw_init_local);
constinit auto step = PINWATCH_LAZY(kLibrary, unw_step);
constinit auto get_register = PINWATCH_LAZY(kLibrary, unw_get_reg);
constinit auto set_caching_policy = PINWATCH_LAZY(kLibrary, unw_set_caching_policy);
constinit auto cached_backtrace = PINWATCH_LAZY(kLibrary, unw_backtrace);
#if defined(__x86_64__)
constinit LazyFunction<int(unw_context_t*)> get_context{kLibrary,
                                                        PINWATCH_QUOTE(unw_tdep_getcontext)};
#endif

// libunwind keeps a pipe, and reads, writes and closes those numbers whatever they have become.
constinit std::array<KeptDescriptor, 2> pipe_ends;
constinit int loaded_in = 0;

// Python 3.12 and 3.13 call each function through a trampoline that has neither unwind tables nor a
// frame pointer. If the cursor is in one, this moves it to the caller.
bool step_over_trampoline([[maybe_unused]] unw_cursor_t& cursor,
                          [[maybe_unused]] unw_context_t& context,
                          [[maybe_unused]] uintptr_t address) {
#if defined(__x86_64__)
  constexpr std::array<uint8_t, 5> kItsEnd{0x48, 0x83, 0xc4, 0x08, 0xc3};  // add $8, %rsp; ret
  std::array<uint8_t, kItsEnd.size()> code{};
  if (object_at(pointer_to(address)) != nullptr || sys::read_safely(code, address) < 0 ||
      code != kItsEnd) {
    return false;
  }
  unw_context_t caller = context;
  greg_t* const registers = caller.uc_mcontext.gregs;
  for (const auto& [theirs, ours] : {std::pair(UNW_X86_64_RSP, REG_RSP),
                                     {UNW_X86_64_RBP, REG_RBP},
                                     {UNW_X86_64_RBX, REG_RBX},
                                     {UNW_X86_64_R12, REG_R12},
                                     {UNW_X86_64_R13, REG_R13},
                                     {UNW_X86_64_R14, REG_R14},
                                     {UNW_X86_64_R15, REG_R15}}) {
    unw_word_t value = 0;
    if (get_register.get()(&cursor, theirs, &value) != 0) return false;
    registers[ours] = static_cast<greg_t>(value);
  }
  registers[REG_RIP] = pointer_to<greg_t>(static_cast<uintptr_t>(registers[REG_RSP]))[1];
  registers[REG_RSP] += 16;
  context = caller;
  return init_local.get()(&cursor, &context) == 0;
#else
  return false;
#endif
}

size_t with_libunwind(std::span<uintptr_t> addresses, Where where) {
  if (where == Where::kOutsideHooks) {
    return static_cast<size_t>(cached_backtrace.get()(reinterpret_cast<void**>(addresses.data()),
                                                      static_cast<int>(addresses.size())));
  }
  unw_context_t context;
  unw_cursor_t cursor;
#if defined(__x86_64__)
  get_context.get()(&context);
#else
  unw_getcontext(&context);
#endif
  if (init_local.get()(&cursor, &context) != 0) return 0;
  size_t depth = 0;
  unw_word_t address = 0;
  while (
      depth < addresses.size() &&
      ((depth != 0 && step_over_trampoline(cursor, context, address)) || step.get()(&cursor) > 0) &&
      get_register.get()(&cursor, UNW_REG_IP, &address) == 0) {
    addresses[depth++] = address;
  }
  return depth;
}

// In a child, a thread that no longer exists may hold libunwind's locks.
bool libunwind_is_safe() {
  return loaded_in == sys::process_id() && std::ranges::all_of(pipe_ends, [](auto& end) {
           return end.get() < 0 || end.still_ours();
         });
}

}  // namespace

void load_unwinder() {
  const SavedErrno saved;
  // The handle keeps it loaded, also if the program has opened it first.
  void* const library = dlopen(kLibrary, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return static_cast<void>(dlerror());
  if (init_local.get() == nullptr || step.get() == nullptr || get_register.get() == nullptr ||
      cached_backtrace.get() == nullptr || set_caching_policy.get() == nullptr) {
    return;
  }
#if defined(__x86_64__)
  if (get_context.get() == nullptr) return;
#endif
  // Its first use opens the pipe. With the low numbers taken, that lands out of the program's way.
  std::array<Descriptor, 128> taken;
  for (Descriptor& placeholder : taken) {
    placeholder = Descriptor::open("/", O_PATH);
    if (placeholder.get() >= out_of_the_way()) break;
  }
  const std::array next{Descriptor::open("/", O_PATH).get(), Descriptor::open("/", O_PATH).get()};
  std::array<uintptr_t, 1> address{};
  with_libunwind(address, Where::kAnywhere);
  // libunwind takes the lock of its shared cache before that of the loader's list, and a hook has
  // the second already. unw_backtrace has a cache of its own for each thread.
  set_caching_policy.get()(
      *static_cast<unw_addr_space_t*>(dlsym(library, PINWATCH_QUOTE(unw_local_addr_space))),
      UNW_CACHE_NONE);
  for (const size_t end : {0U, 1U}) {
    if (inode_of(next[end]) != 0) pipe_ends[end].follow(next[end]);
  }
  loaded_in = sys::process_id();
}

#else

bool libunwind_is_safe() { return false; }
size_t with_libunwind(std::span<uintptr_t> /*addresses*/, Where /*where*/) { return 0; }

}  // namespace

void load_unwinder() {}

#endif

size_t unwind(std::span<uintptr_t> addresses, Where where) {
  const PerThread<bool>::Scope unwinding(unwinding_threads, true);
  if (!unwinding.has_value() || unwinding.outer()) return 0;  // the unwinder has come into a hook
  const CallerState caller;
  return libunwind_is_safe() ? with_libunwind(addresses, where) : with_compiler_runtime(addresses);
}

}  // namespace pinwatch::trace
