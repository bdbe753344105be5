#include "base/loader/loader_lock.h"

#include <algorithm>
#include <span>

#include "base/loader/loader.h"

namespace pinwatch {
namespace {

constexpr sys::Nanos kLongestWait = 10 * sys::kMillisecond;

// How the loader's variables begin, in every glibc since 2.4.
struct FirstNamespace {
  struct Scope {
    const link_map* const* objects;
    unsigned count;
  };
  const link_map* program;
  unsigned count;
  const Scope* global;
};

// load() sets these three.
constinit const FirstNamespace* first_namespace = nullptr;
constinit pthread_mutex_t* list_lock = nullptr;
constinit int loaded_in = 0;

int owner_of(const pthread_mutex_t* lock) {
  return __atomic_load_n(&lock->__data.__owner, __ATOMIC_RELAXED);
}

// dl_iterate_phdr waits for the lock without a timeout, and glibc has no other way to take it. So
// it is looked for among the loader's variables: it is the recursive mutex that this thread holds
// inside that function, and holds once more inside a nested call.
pthread_mutex_t* find_list_lock() {
  auto* const variables = static_cast<char*>(dlsym(RTLD_DEFAULT, "_rtld_global"));
  Dl_info unused;
  void* symbol = nullptr;
  if (variables == nullptr || dladdr1(variables, &unused, &symbol, RTLD_DL_SYMENT) == 0 ||
      symbol == nullptr) {
    dlerror();
    return nullptr;
  }
  const size_t bytes = static_cast<const Elf64_Sym*>(symbol)->st_size;
  const int thread = sys::thread_id();
  pthread_mutex_t* found = nullptr;
  while_objects([&](const dl_phdr_info& info) {
    for (size_t offset = 0; offset + sizeof(pthread_mutex_t) <= bytes;
         offset += alignof(pthread_mutex_t)) {
      auto* const lock = reinterpret_cast<pthread_mutex_t*>(variables + offset);
      if (owner_of(lock) != thread || lock->__data.__kind != PTHREAD_MUTEX_RECURSIVE) continue;
      const unsigned outer = lock->__data.__count;
      while_objects([&](const dl_phdr_info&) {
        if (lock->__data.__count == outer + 1) found = lock;
        return false;
      });
    }
    if (found == nullptr) return false;
    // The count of loads follows the locks.
    const std::span words(reinterpret_cast<const uint64_t*>(found + 1), 8);
    const auto count = std::ranges::find(words, info.dlpi_adds);
    if (count != words.end()) objects_ever = &*count;
    const auto* const first = reinterpret_cast<const FirstNamespace*>(variables);
    if (first->program == _r_debug.r_map) first_namespace = first;
    if (first_namespace != nullptr) objects_now = &first->count;
    return false;
  });
  return found;
}

[[gnu::constructor(101)]] void load() {
  const SavedErrno saved;
  loaded_in = sys::process_id();
  list_lock = find_list_lock();
  ForkDelay::register_handlers();
}

// If the lock was not found, visits wait for it, and only a child is known to be at risk.
bool lock_the_list(sys::Nanos patience) {
  if (list_lock == nullptr) return loader_list_can_be_locked();
  bool locked = false;
  sys::poll_until(std::max(kLongestWait, patience), [&] {
    return (locked = pthread_mutex_trylock(list_lock) == 0) || !loader_list_can_be_locked();
  });
  return locked;
}

}  // namespace

bool loader_list_can_be_locked() {
  if (list_lock == nullptr) return sys::process_id() == loaded_in;
  const int owner = owner_of(list_lock);
  return owner == 0 || sys::thread_exists(owner) || owner_of(list_lock) != owner;
}

LoaderVisit::LoaderVisit(sys::Nanos patience)
    : delay_(ForkDelay::kLong, patience), allowed_(delay_.holds() && lock_the_list(patience)) {}

LoaderVisit::~LoaderVisit() {
  if (allowed_ && list_lock != nullptr) pthread_mutex_unlock(list_lock);
}

// The one holder that changes the list for more than a moment is dlclose.
StableList::StableList() {
  if (is_locked()) return;
  sys::poll_until(sys::kSecond, [] {
    return __atomic_load_n(&_r_debug.r_state, __ATOMIC_RELAXED) != r_debug::RT_DELETE;
  });
}

// Another thread's dlopen may be replacing the array, so no entry is followed.
bool is_in_global_scope(const link_map& object) {
  if (first_namespace == nullptr || first_namespace->global == nullptr) return false;
  const unsigned count = __atomic_load_n(&first_namespace->global->count, __ATOMIC_ACQUIRE);
  return std::ranges::count(std::span(first_namespace->global->objects, count), &object) != 0;
}

ObjectLookups::ObjectLookups(bool by_libunwind, sys::Nanos patience) {
  if (!by_libunwind && !object_lookups_take_a_lock()) return;
  no_signals_.emplace();
  allowed_ = visit_.emplace(patience).allowed();
}

}  // namespace pinwatch
