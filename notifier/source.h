// An event source tells the notifier of memory changes that no hook sees. The kernel sources are
// userfaultfd and the module, of which one runs at most. A GPU's driver is a source beside that.
#pragma once

#include "notifier/mapping_info.h"
#include "runtime/settings.h"

namespace pinwatch::notifier {

// How long an acquire waits for another thread's unmap before it registers without caching.
inline constexpr sys::Nanos kBriefWait = 10 * sys::kMillisecond;

// What a source is told of a watch.
struct Subscription {
  const MappingInfo& memory;
  Range callers_pages;          // those of the watch that its owner has asked for
  bool pins = false;            // they are pinned, or about to be
  bool registers_next = false;  // on this thread, after which note_registered() follows
};

// Each source keeps its own state.
class Source {
 public:
  // Follows a watch that is in the registry, and makes itself its source. Returns 0 or a negative
  // errno value.
  virtual int subscribe(Watch& watch, const Subscription& subscription) = 0;
  // The watch has left the registry. The kernel source also hears of watches that had no source.
  virtual void unsubscribe(Watch& watch) = 0;
  // Whether `part` of a watch still has its pages. The watch was valid a moment ago.
  virtual bool still_valid(Watch& watch, Range part) = 0;

  // For a source that follows the pinned pages themselves. notifier.h has these steps.
  virtual void note_registered(Watch& /*watch*/, Paging /*paging*/) {}
  virtual bool prepare_to_pin(Watch& /*watch*/) { return true; }

  // The rest is for a kernel source, which calls offer() at load.
  //
  // False if the source is not wanted, or not available.
  virtual bool start(const Settings& /*settings*/) { return false; }
  // Ends its thread.
  virtual void stop() {}
  // In the child of a fork: closes what was inherited from the parent's source.
  virtual void drop_inherited() {}

  // Returns 0 if every change so far has been reported or is being reported, and -EAGAIN if one is
  // still to come. Any other error means that the source is lost, which invalidates every watch.
  virtual int probe() { return 0; }
  // False if no earlier change of these pages can still be reported, so that a miss needs no probe.
  virtual bool may_report(Range /*pages*/) { return true; }
  // False if the Delivery in progress is known to be for other pages.
  virtual bool may_be_delivering(Range /*pages*/) { return true; }

  Source* next = nullptr;  // in the list of offered sources

 protected:
  ~Source() = default;
};

// A source reports changes through this. Hits wait while it lives, so it must be made before the
// source lets the threads that caused the changes go on. The rules of a hook hold meanwhile.
class Delivery : Immovable {
 public:
  Delivery();
  ~Delivery();
  void report(Change change);
};

namespace sources {

// Of the sources that start, the one that was offered last runs.
void offer(Source& source);

// The notifier's lock for starting is held around these. After stop() every watch is invalid,
// unless the source is the module.
void start(const Settings& settings);
void stop();
void drop_inherited();

// Null before start(), and if no kernel source works.
Source* running();

// In place of a Delivery, for a source that shows each hit its own watch's changes. It waits for
// the registry's lock, since a change in the backlog would slow every hit down.
void report(Change change);

// Waits briefly until the source has begun to deliver every change so far. Returns false if that
// took too long, or if the source no longer runs. The caller must hold no lock that a hook takes.
bool probe(Source& source);
// Has the module deliver its events, if it is the source. It holds no unmapping thread for them.
void probe_module();

// Waits only for the Delivery in progress, so that a stream of events cannot starve the caller. A
// hook gives a timeout.
void wait_for_delivery(sys::Nanos timeout = sys::kNever);
// The same unless that is for other pages. It also applies the registry's backlog.
void wait_for_reported_changes(Range pages = Range::everything());

// A source's thread may have a descriptor table of its own, and then cannot use ours.
bool this_thread_delivers();

}  // namespace sources
}  // namespace pinwatch::notifier
