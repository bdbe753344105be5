// An event source tells the notifier of unmaps that no hook sees. To add one, write a file in this
// folder that derives from Source and calls offer() at load, and name it in CMakeLists.txt.
#pragma once

#include "base/checks.h"
#include "notifier/change.h"
#include "runtime/settings.h"

namespace pinwatch::notifier {

// add(), remove() and probe() may be called inside a hook, under the registry's lock, or after
// stop().
class Source {
 public:
  enum Memory : uint8_t { kHost, kDevice };
  struct Traits {
    Memory memory;
    int preference;  // for each kind of memory, the highest one that starts is the one that runs
    // add() would split a mapping, so it must be given whole ones. See whole_mappings.h.
    bool splits_mappings;
  };

  constexpr explicit Source(Traits own) : traits(own) {}

  // Returns false if the source is not wanted or not available. It may be called again after
  // stop().
  virtual bool start(const Settings& settings) = 0;
  // Stops watching everything, and ends the source's threads. Returns false if it could not.
  virtual bool stop() = 0;
  // In the child of a fork: closes what was inherited from the parent's source.
  virtual void drop_inherited() {}

  // Watches the pages, some of which it may be watching already. Returns 0 or a negative errno
  // value.
  virtual int add(Range pages) = 0;
  virtual void remove(Range pages) = 0;

  // Returns 0 if a Delivery has begun for every change so far, and -EAGAIN if one is still to come.
  // Any other error means that the source is lost for good, which invalidates every watch.
  virtual int probe() = 0;

  const Traits traits;
  Source* next = nullptr;  // in the list of offered sources

 protected:
  ~Source() = default;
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
