#include "hooks/gpu_hooks.h"

#include <atomic>
#include <bit>
#include <tuple>

#include "base/loader/loader_lock.h"
#include "hooks/code_writer.h"
#include "notifier/gpu/interception.h"

// 256 entries of 32 bytes, each of which passes its number on as a seventh argument. UCX writes a
// jump over the function that it finds, and must first be able to move the instructions there. It
// can move these.
#if defined(__x86_64__)
#define PINWATCH_ENTRY ".rept 3; mov $number, %eax; .endr; jmp 1f"
#define PINWATCH_CALL                                                           \
  "push %rax; .cfi_adjust_cfa_offset 8; call pinwatch_run_gpu_hook; pop %rcx; " \
  ".cfi_adjust_cfa_offset -8; ret"
#else
#define PINWATCH_ENTRY ".rept 6; mov x6, number; .endr; b 1f"
#define PINWATCH_CALL "b pinwatch_run_gpu_hook"
#endif
asm(".text; .balign 32; .globl pinwatch_gpu_hooks; .hidden pinwatch_gpu_hooks\n"
    "pinwatch_gpu_hooks: .cfi_startproc\n"
    ".set number, 0; .rept 256; " PINWATCH_ENTRY
    "; .balign 32; .set number, number + 1; .endr\n"
    "1: " PINWATCH_CALL "; .cfi_endproc");

namespace pinwatch::hooks::gpu {

extern "C" [[gnu::visibility("hidden")]] std::array<std::array<char, 32>, 256> pinwatch_gpu_hooks;

namespace {

using notifier::GpuFunction;
using Word = uint64_t;
using Function = int(Word, Word, Word, Word, Word, Word);

// One function of the driver, in one of its versions. Both ABIs pass six words in registers, so a
// hook can pass on more than the function takes.
struct Hooked {
  std::atomic<const GpuFunction*> function{nullptr};  // hook_for() pairs with its readers, for both
  std::atomic<void*> original{nullptr};
};
constinit std::array<Hooked, std::tuple_size_v<decltype(pinwatch_gpu_hooks)>> hooked;
constinit std::atomic<size_t> used{0};

bool is_hook(const void* function) {
  return address_of(function) - address_of(&pinwatch_gpu_hooks) < sizeof(pinwatch_gpu_hooks);
}

// Two threads that ask for the same function at once each get a hook, which does no harm.
void* hook_for(const GpuFunction& function, void* original) {
  if (is_hook(original)) return original;
  for (size_t index = 0; index < std::min(used.load(), hooked.size()); ++index) {
    if (hooked[index].original.load() == original && hooked[index].function.load() == &function) {
      return &pinwatch_gpu_hooks[index];
    }
  }
  const size_t index = used++;
  if (index >= hooked.size()) {
    notifier::gpu::note_bypass();
    return original;
  }
  hooked[index].function.store(&function);
  hooked[index].original.store(original);
  return &pinwatch_gpu_hooks[index];
}

// A slot that the loader has not filled yet will get the hook from the driver's table.
void rebind(const LoadedObject& object, const LoadedObject& driver) {
  Mapping mapping;
  object.for_each_slot([&](const LoadedObject::Slot& slot) {
    const GpuFunction* const function = notifier::driver::function_named(slot.name.data());
    if (function == nullptr) return;
    void* const current = std::atomic_ref(*pointer_to<void*>(slot.address)).load();
    if (driver.contains(address_of(current)) &&
        !object.rebind(slot, current, hook_for(*function, current), mapping)) {
      notifier::gpu::note_bypass();
    }
  });
}

}  // namespace

extern "C" [[gnu::used]] int pinwatch_run_gpu_hook(Word a, Word b, Word c, Word d, Word e, Word f,
                                                   size_t index) {
  const GpuFunction& function = *hooked[index].function.load();
  const int result = notifier::gpu::intercept(function, {a, b, c, d, e, f}, [&] {
    return reinterpret_cast<Function*>(hooked[index].original.load())(a, b, c, d, e, f);
  });
  if (result != 0 || function.effect != GpuFunction::Effect::kLooksUp) return result;
  const GpuFunction* const wanted = notifier::driver::function_named(pointer_to<char>(a));
  void*& found = *pointer_to<void*>(b);
  if (wanted != nullptr && found != nullptr) found = hook_for(*wanted, found);
  return 0;
}

void intercept(const LoadedObject& driver) {
  CodeWriter writer;
  bool is_first = true;
  driver.for_each_function([&](const char* name, const Elf64_Sym& symbol) {
    const GpuFunction* const function = notifier::driver::function_named(name);
    void* const original = pointer_to(driver.base() + symbol.st_value);
    if (function == nullptr || is_hook(original)) return;
    if (std::exchange(is_first, false)) notifier::gpu::note_driver(driver);
    const uintptr_t value = address_of(hook_for(*function, original)) - driver.base();
    if (!writer.write(address_of(&symbol.st_value), std::bit_cast<std::array<uint8_t, 8>>(value))) {
      notifier::gpu::note_bypass();
    }
  });
}

void intercept_loaded_driver() {
  const LoaderVisit visit;
  if (!visit.allowed()) return notifier::gpu::note_bypass();
  while_objects([](const dl_phdr_info& info) {
    if (!notifier::gpu::is_driver(info.dlpi_name)) return true;
    const LoadedObject driver(info);
    intercept(driver);
    while_objects([&](const dl_phdr_info& other) {
      if (other.dlpi_addr != info.dlpi_addr) rebind(LoadedObject(other), driver);
      return true;
    });
    return true;
  });
}

}  // namespace pinwatch::hooks::gpu
