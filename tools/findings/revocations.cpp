#include "tools/findings/revocations.h"

#include <map>

namespace pinwatch::tool {
namespace {

using Error = Revocations::Error;
using Revocation = Revocations::Revocation;

constexpr size_t kMostRevocations = 2000000;
constexpr size_t kMostErrors = 10000;

// Offers each error the next revocation of its key and first byte. `direction` is 1 to look forward
// in time, and -1 to look back. An error waits until one comes, and is then not looked at again.
void offer_next(std::deque<Revocation>& revocations, std::vector<Error*> errors, int direction) {
  std::sort(revocations.begin(), revocations.end(), [&](const auto& one, const auto& other) {
    return direction * one.time < direction * other.time;
  });
  std::sort(errors.begin(), errors.end(), [&](const Error* one, const Error* other) {
    return direction * one->event.time < direction * other->event.time;
  });
  std::multimap<std::pair<uint32_t, uintptr_t>, Error*> waiting;
  auto next = errors.begin();
  for (const Revocation& revocation : revocations) {
    for (; next != errors.end() && direction * (*next)->event.time <= direction * revocation.time;
         ++next) {
      waiting.emplace(std::pair((*next)->event.registration.rkey, (*next)->event.range.start),
                      *next);
    }
    const auto first = waiting.lower_bound({revocation.rkey, revocation.range.start});
    const auto end = waiting.lower_bound({revocation.rkey, revocation.range.end});
    std::for_each(first, end, [&](const auto& entry) {
      Error& error = *entry.second;
      if (!error.cause || std::abs(revocation.time - error.event.time) <
                              std::abs(error.cause->time - error.event.time)) {
        error.cause = revocation;
      }
    });
    waiting.erase(first, end);
  }
}

}  // namespace

void Revocations::add(const Revocation& revocation) {
  if (revocations_.size() == kMostRevocations) {
    has_forgotten_ = true;
    join();
  }
  if (!revocation.range.empty()) revocations_.push_back(revocation);
}

bool Revocations::add_error(const Event& event, const Process& process) {
  if (errors_.size() == kMostErrors) return false;
  errors_.push_back({event, &process, std::nullopt});
  return true;
}

// Keys and addresses repeat, over time and between hosts, and the hosts' clocks differ. So the
// cause is the revocation of that key and address that is nearest in time.
const std::vector<Error>& Revocations::join() {
  std::vector<Error*> errors;
  errors.reserve(errors_.size());
  for (Error& error : errors_) errors.push_back(&error);
  for (const int direction : {-1, 1}) {
    if (!errors.empty()) offer_next(revocations_, errors, direction);
  }
  revocations_.clear();
  return errors_;
}

}  // namespace pinwatch::tool
