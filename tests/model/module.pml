/* One page under the kernel module, for spin. It checks that no hit gives a page that was lost
 * before the acquire began. Each BREAK_ macro takes out one rule, and must make it fail. */

byte page = 1; /* the one that is mapped */
bool changing; /* between the start and the end of an invalidation */

/* The module's. */
bool watched, queued, locked;
bool pending, changed; /* the mark */
byte counter, record;

/* The library's. */
bool valid = true, delivering;
byte delivered;

inline lock(held) { atomic { !held; held = true } }

/* Another process, or the kernel itself. Some of its events lose no page. */
active proctype changer() {
  byte round;
  do
  :: round < 3 ->
     round++;
     changing = true;
     if
     :: watched ->
        lock(locked);
        queued = true;
#ifdef BREAK_MARK_BEFORE_THE_COUNTER
        counter++;
        pending = true;
#else
        pending = true;
        counter++;
#endif
        locked = false
     :: else
     fi;
     if :: page++ :: skip fi;
     changing = false
  :: break
  od
}

/* ModuleSource::probe(), with PW_NEXT. */
inline deliver() {
  until = counter;
  lock(delivering);
  do
  :: delivered < until && queued ->
     atomic { !locked; queued = false };
#ifndef BREAK_COMPARE_AFTER_THE_CHANGE
     !changing;
#endif
     lost = record != page;
     atomic {
       !locked;
#ifndef BREAK_A_LOSS_STAYS_MARKED
       changed = changed || lost;
#endif
#ifdef BREAK_A_NEW_EVENT_STAYS_PENDING
       pending = false
#else
       pending = queued
#endif
     };
     if :: lost -> valid = false :: else fi
  :: else -> break
  od;
  atomic { delivered = (delivered < until -> until : delivered); delivering = false; until = 0; lost = false }
}

active proctype reader() {
  byte until;
  bool lost;
end:
  do :: queued -> deliver() od
}

active proctype user() {
  byte pinned, found, round, before, flags, until;
  byte seen = 255; /* the counter at the region's last hit */
  bool hit, lost;

  /* The miss. */
  watched = true;
#ifndef BREAK_A_WATCH_WAITS_FOR_EARLIER_CHANGES
  !changing;
#endif
  pinned = page;
  found = page;
#ifdef BREAK_NO_RECORD_AFTER_AN_EVENT
  record = found;
#else
  atomic { !locked; record = (pending || changed -> 0 : found) };
#endif

  do
  :: round < 2 ->
     round++;
     before = page;
     if
     :: seen == counter -> hit = valid
     :: else ->
#ifdef BREAK_LOAD_THE_COUNTER_FIRST
        hit = valid && !pending && !changed;
        flags = counter;
#else
        flags = counter;
        hit = valid && !pending && !changed;
#endif
        if
        :: hit -> seen = flags
        :: else ->
           deliver();
           hit = valid && !changed
        fi
     fi;
     assert(!hit || pinned >= before)
  :: else -> break
  od
}
