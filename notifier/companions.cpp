#include "notifier/companions.h"

#include "base/saved_errno.h"

namespace pinwatch::notifier::companions {
namespace {

constinit std::atomic<Companion*> first{nullptr};

}  // namespace

void add(Companion& companion) {
  if (companion.added.exchange(true)) return;
  companion.next = first.load();
  while (!first.compare_exchange_weak(companion.next, &companion)) {  // pairs with call()
  }
}

void call(void (*Companion::*moment)()) {
  for (const Companion* companion = first.load(); companion != nullptr;
       companion = companion->next) {
    if (companion->*moment == nullptr) continue;
    const SavedErrno saved;
    (companion->*moment)();
  }
}

}  // namespace pinwatch::notifier::companions
