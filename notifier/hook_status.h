// How the notifier starts the hooks, and how they tell it whether they see libc's calls.
#pragma once

#include <atomic>

namespace pinwatch::notifier {

// The hooks are a layer above this one, so they pass these in at load.
struct HookFunctions {
  // Puts the hooks in if they are not, tests them if that is due, and calls trust_hooks().
  void (*check)() = nullptr;
  void (*intercept_loaded_gpu_driver)() = nullptr;
};
[[gnu::visibility("hidden")]] inline constinit HookFunctions hook_functions;

// False if the environment turns the hooks off. Where a child has inherited them, they then only
// forward their calls.
[[gnu::visibility("hidden")]] inline constinit std::atomic<bool> hooks_turned_off{false};
inline bool hooks_wanted() { return !hooks_turned_off.load(std::memory_order_relaxed); }

// Test calls have reached the hooks.
void trust_hooks(bool allocator_makes_raw_calls);
// Another patcher is changing glibc's code. Until the next trust_hooks(), the process is in the
// mode that it would have without hooks.
void suspend_hooks();

// Makes that check unless the hooks are trusted. The caller must hold no cache's lock.
void check_hooks();
// Leaves it to the worker thread, if there is one. It is safe in a hook.
void check_hooks_soon();

}  // namespace pinwatch::notifier
