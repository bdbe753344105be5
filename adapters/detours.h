// Many calls of libibverbs and libfabric are inline functions that go through a provider's table.
// The only way to see those is to change the table.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <utility>

namespace pinwatch::preload {

// Has `Around{}(original, arguments...)` called in place of a provider's function. Each function
// gets a detour of its own, so nothing is kept for a device or a queue pair, and nothing has to be
// told when they go.
template <class Around, class Result, class... Arguments>
class Detours {
 public:
  using Function = Result(Arguments...);

  static void divert(Function*& place) {
    static constexpr std::array kDetours = all(std::make_index_sequence<kFunctions>{});
    Function* const original = std::atomic_ref(place).load();
    if (original == nullptr || std::ranges::count(kDetours, original) != 0) return;
    for (size_t index = 0; index < kFunctions; ++index) {
      Function* known = nullptr;
      if (originals[index].compare_exchange_strong(known, original) || known == original) {
        return replace(place, kDetours[index]);
      }
    }
  }

 private:
  // A provider has one function for each kind of queue at most.
  static constexpr size_t kFunctions = 16;
  // divert() pairs with call().
  static constinit inline std::array<std::atomic<Function*>, kFunctions> originals{};

  // The inline functions read the table by a plain load of one word, and either value works.
  // ThreadSanitizer would report that as a race.
  [[gnu::no_sanitize_thread]] static void replace(Function*& place, Function* detour) {
    __atomic_store_n(&place, detour, __ATOMIC_SEQ_CST);
  }

  [[gnu::noinline]] static Result call(Arguments... arguments, size_t index) {
    // The program found us by a plain load, and a branch does not order the next load after that.
    std::atomic_thread_fence(std::memory_order_acquire);
    return Around{}(originals[index].load(), arguments...);  // pairs with the exchange in divert()
  }

  template <size_t... Index>
  static constexpr std::array<Function*, kFunctions> all(std::index_sequence<Index...> /*each*/) {
    return {[](Arguments... arguments) { return call(arguments..., Index); }...};
  }
};

template <class Around, class Result, class... Arguments>
void divert_through(Result (*&place)(Arguments...)) {
  Detours<Around, Result, Arguments...>::divert(place);
}

}  // namespace pinwatch::preload
