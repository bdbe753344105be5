#include "cache/domains/quarantine.h"

#include <bitset>
#include <mutex>

#include "base/containers/index.h"
#include "base/containers/list.h"
#include "base/lock.h"

namespace pinwatch::cache {
namespace {

struct Generation {
  std::bitset<256> bytes;
  sys::Nanos ends = 0;

  [[nodiscard]] bool holds(uint32_t key, sys::Nanos now) const {
    return now < ends && bytes[key & 0xff];
  }
};

// Keys join the younger generation. When the older has ended, the younger takes its place.
struct Record : IntervalNode<Record> {
  uintptr_t domain = 0;
  Generation older;
  Generation younger;
  ListLink<Record> link;
};

struct State {
  Lock<LockRank::kLeaf> lock;  // its holder takes no other
  Arena arena;
  Table<Record> by_index;
  List<Record, &Record::link> by_age;
  sys::Nanos holds_all_until = 0;  // after there was no memory for a record
  std::atomic<uintptr_t> private_domains{0};

  Record* find(uintptr_t domain, uint32_t key) const {
    return by_index.find(key >> 8, [&](const Record& record) { return record.domain == domain; });
  }

  void forget_ended(sys::Nanos now) {
    for (Record* first = by_age.first(); first != nullptr; first = by_age.first()) {
      if (now < first->older.ends || now < first->younger.ends) return;
      by_age.remove(*first);
      by_index.erase(*first);
    }
  }
};
PINWATCH_FORK_WIPED(State, table);

}  // namespace

// No pointer to a domain is odd.
Quarantine::Quarantine(const void* domain, sys::Nanos duration)
    : domain_(domain != nullptr ? address_of(domain) : table.private_domains.fetch_add(2) + 1),
      duration_(duration) {}

void Quarantine::add(uint32_t key) const {
  if (key == 0 || duration_ == 0) return;
  const std::lock_guard guard(table.lock);
  const sys::Nanos now = sys::now();
  table.forget_ended(now);
  Record* record = table.find(domain_, key);
  if (record != nullptr) {
    table.by_age.remove(*record);
  } else if ((record = table.by_index.add(key >> 8, table.arena)) != nullptr) {
    record->domain = domain_;
  } else {
    table.holds_all_until = std::max(table.holds_all_until, now + duration_);
    return;
  }
  table.by_age.append(*record);
  if (now >= record->older.ends) record->older = std::exchange(record->younger, {});
  record->younger.bytes[key & 0xff] = true;
  record->younger.ends = std::max(record->younger.ends, now + duration_);
}

std::optional<uint32_t> Quarantine::first_free(uint32_t key, uint32_t count) const {
  if (duration_ == 0) return key;
  const std::lock_guard guard(table.lock);
  const sys::Nanos now = sys::now();
  if (now < table.holds_all_until) return std::nullopt;
  const Record* record = table.find(domain_, key);
  for (; count != 0; --count, key = after(key)) {
    if (record == nullptr || !(record->older.holds(key, now) || record->younger.holds(key, now))) {
      return key;
    }
  }
  return std::nullopt;
}

}  // namespace pinwatch::cache
