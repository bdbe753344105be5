#include "notifier/last_thread.h"

#include <array>
#include <charconv>
#include <cstdlib>
#include <string_view>

#include "base/descriptor.h"
#include "base/threads.h"

namespace pinwatch::notifier::last_thread {
namespace {

enum Fact : unsigned { kMainHasEnded = 1, kWeHaveThreads = 2, kBoth = 3 };
constinit std::atomic<unsigned> facts{0};

// Field 20 of /proc/self/stat. The second is a name that ends with the last bracket.
int count_threads() {
  std::array<char, 512> text{};
  sys::call(SYS_read, Descriptor::open("/proc/self/stat", O_RDONLY).get(), text.data(),
            text.size() - 1);
  std::string_view rest(text.data());
  rest.remove_prefix(rest.rfind(')') + 1);
  for (int field = 3; field <= 20; ++field) rest.remove_prefix(rest.find(' ') + 1);
  int count = 0;
  std::from_chars(rest.begin(), rest.end(), count);
  return count;
}

// The main thread is counted until the process ends.
void exit_after_the_last() {
  while (background_threads.load() + 1 != count_threads()) sys::sleep_for(20 * sys::kMillisecond);
  std::exit(0);
}

void learn(Fact fact) {
  if (facts.fetch_or(fact) == (kBoth & ~fact)) {
    start_background_thread("pinwatch-exit", exit_after_the_last);
  }
}

}  // namespace

void note_main_thread() {
  static constinit pthread_key_t key = 0;
  static constinit bool has_key = false;
  facts.store(0);
  background_threads.store(0);
  has_key = has_key || pthread_key_create(&key, [](void*) { learn(kMainHasEnded); }) == 0;
  if (has_key && sys::thread_id() == sys::process_id()) pthread_setspecific(key, &key);
}

void keep_watch() { learn(kWeHaveThreads); }

}  // namespace pinwatch::notifier::last_thread
