#include "hooks/gpu_hooks.h"

#include <atomic>
#include <tuple>
#include <utility>

#include "base/loader.h"
#include "notifier/hook_status.h"

namespace pinwatch::hooks::gpu {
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
constinit std::array<Hooked, 64> hooked;
constinit std::atomic<size_t> used{0};  // publishes nothing

[[gnu::noinline]] int call_hooked(size_t index, const notifier::gpu::Arguments& words) {
  const GpuFunction& function = *hooked[index].function.load();
  const int result = notifier::gpu::intercept(function, words, [&] {
    return std::apply(reinterpret_cast<Function*>(hooked[index].original.load()), words);
  });
  if (result != 0 || function.effect != GpuFunction::Effect::kLooksUp) return result;
  const GpuFunction* const wanted = notifier::gpu::function_named(pointer_to<char>(words[0]));
  void*& found = *pointer_to<void*>(words[1]);
  if (wanted != nullptr && found != nullptr) found = hook_for(*wanted, found);
  return 0;
}

template <size_t kIndex>
int hook(Word first, Word second, Word third, Word fourth, Word fifth, Word sixth) {
  return call_hooked(kIndex, {first, second, third, fourth, fifth, sixth});
}

constexpr auto kHooks = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
  return std::array<Function*, sizeof...(kIndex)>{&hook<kIndex>...};
}
(std::make_index_sequence<std::tuple_size_v<decltype(hooked)>>());

}  // namespace

// Two threads that ask for the same function at once each get a hook, which does no harm.
void* hook_for(const GpuFunction& function, void* original) {
  for (size_t index = 0; index < std::min(used.load(), hooked.size()); ++index) {
    void* const known = reinterpret_cast<void*>(kHooks[index]);
    if (original == known ||
        (hooked[index].original.load() == original && hooked[index].function.load() == &function)) {
      return known;
    }
  }
  const size_t index = used++;
  if (index >= hooked.size()) return notifier::gpu::note_bypass(), original;
  hooked[index].function.store(&function);
  hooked[index].original.store(original);
  return reinterpret_cast<void*>(kHooks[index]);
}

// A symbol of that name in another library may be a variable. If it is a function, it has its own
// way to the driver, which we see.
void* stand_in(const char* name, void* found) {
  const link_map* const owner = object_of(found);
  if (owner == nullptr || !notifier::gpu::is_driver(owner->l_name)) return found;
  if (notifier::gpu::source_if_wanted() == nullptr || !notifier::hooks_wanted()) {
    return notifier::gpu::note_bypass(), found;
  }
  notifier::gpu::open_source();
  return hook_for(*notifier::gpu::function_named(name), found);
}

}  // namespace pinwatch::hooks::gpu
