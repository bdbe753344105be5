// An event source tells the notifier of unmaps that no hook sees. To add one, write a file in this
// folder that derives from Source and calls offer() at load, and name it in CMakeLists.txt. A
// source for GPU memory has the interface of gpu_source.h.
#pragma once

#include "base/scoped.h"
#include "notifier/change.h"
#include "runtime/settings.h"

namespace pinwatch::notifier {

// add(), remove() and probe() may be called inside a hook, under the registry's lock, or after
// stop().
class Source {
 public:
  constexpr explicit Source(int rank, bool marking = false)
      : preference(rank), is_marking(marking) {}

  // Returns false if the source is not wanted or not available. It may be called again after
  // stop().
  virtual bool start(const Settings& settings) = 0;
  // Stops watching everything, and ends the source's threads. Returns false if it could not.
  virtual bool stop() = 0;
  // In the child of a fork: closes what was inherited from the parent's source.
  virtual void drop_inherited() {}

  // Watches the pages, some of which it may be watching already. Returns 0 or a negative errno
  // value. It is given whole mappings, for the reasons in whole_mappings.h.
  virtual int add(Range pages) = 0;
  virtual void remove(Range pages) = 0;

  // Returns 0 if a Delivery has begun for every change so far, and -EAGAIN if one is still to come.
  // Any other error means that the source is lost for good, which invalidates every watch.
  virtual int probe() = 0;

  const int preference;    // the highest one that starts is the one that runs
  const bool is_marking;   // it is a MarkingSource
  Source* next = nullptr;  // in the list of offered sources

 protected:
  ~Source() = default;
};

// A source that sees every loss of a page before the address can be used again,
// and shows that in memory that a hit can read. It follows single watches in place of ranges. Its
// probe() delivers the events itself, so nothing waits for its thread, and no hit needs a probe.
class MarkingSource : public Source {
 public:
  enum class Mark : uint8_t { kClear, kSuspect, kChanged };

  constexpr explicit MarkingSource(int rank) : Source(rank, true) {}

  // Tells its thread that the notifier now uses it.
  virtual void wake() = 0;
  // It never has to stop, because its thread can end and start again by itself.
  bool stop() final { return false; }
  int add(Range /*pages*/) final { return -EOPNOTSUPP; }
  void remove(Range /*pages*/) final {}

  // Until record(), the calling thread's page faults in `to_be_pinned` are no changes.
  virtual int watch(Range pages, Range to_be_pinned, MarkId& id) = 0;
  virtual int record(MarkId id, Paging paging) = 0;
  virtual void unwatch(MarkId id) = 0;

  // A mark is set before the counter moves, and these two loads acquire.
  [[nodiscard]] virtual Mark mark(MarkId id) const = 0;
  [[nodiscard]] virtual const std::atomic<uint64_t>& counter() const = 0;
  [[nodiscard]] virtual int counter_descriptor() const = 0;
  virtual void advance_counter() = 0;

  // In place of a Delivery.
  static void report(Change change);

 protected:
  ~MarkingSource() = default;
};

void offer(Source& source);

// A source reports changes through this. Hits wait while it lives, so it must be made before the
// source lets the threads that caused the changes go on. The rules of a hook hold meanwhile.
class Delivery : Immovable {
 public:
  Delivery();
  ~Delivery();
  void report(Change change);
};

}  // namespace pinwatch::notifier
