/* One page under the kernel module, for spin. It checks that no hit gives a page that was lost
 * before the acquire began, and that no mark stays pending with nothing to clear it.
 * Each BREAK_ macro takes out one rule, and must make it fail. */

byte page = 1; /* the one that is mapped */
bool present = true; /* its page table entry, without which its loss is no event */
bool unshared; /* it has a pin that broke copy-on-write, so no page fault replaces it */
bool changing; /* between the start and the end of an invalidation */

/* The module's. */
bool watched, referenced, recorded, faulted, queued, locked;
bool pending, changed; /* the mark */
byte counter, record;

/* The library's. */
bool valid = true, delivering;
byte delivered;

inline lock(held) { atomic { !held; held = true } }

/* Another process, another thread's page fault, or the kernel itself. Some of its events lose no
 * page, and some only take it out of the page table. */
active proctype changer() {
  byte round;
  bool is_fault;
  do
  :: atomic { round < 3 && !present -> round++; page++ }
  :: round < 3 ->
     round++;
     if :: is_fault = true :: is_fault = false fi;
     changing = true;
     if
     :: watched ->
        lock(locked);
        if
        :: is_fault && !recorded -> faulted = true
        :: else ->
           queued = true;
#ifdef BREAK_MARK_BEFORE_THE_COUNTER
           counter++;
           pending = true
#else
           pending = true;
           counter++
#endif
        fi;
        locked = false
     :: else
     fi;
     if
     :: atomic { !(is_fault && unshared) -> page++; unshared = false }
     :: present = false
     :: skip
     fi;
     atomic { changing = false; is_fault = false }
  :: break
  od
}

/* ModuleSource::probe(), with PW_NEXT. */
inline deliver() {
  until = counter;
  lock(delivering);
  do
  :: delivered < until && queued ->
     atomic { !locked; queued = false; taken = referenced };
     if
     :: taken ->
        atomic {
#ifndef BREAK_COMPARE_AFTER_THE_CHANGE
          !changing;
#endif
          lost = record != page;
          present = present || !lost
        };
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
     :: else
     fi
  :: else -> break
  od;
  atomic { delivered = (delivered < until -> until : delivered); delivering = false; until = 0; lost = false; taken = false }
}

active proctype reader() {
  byte until;
  bool lost, taken;
end:
  do :: queued -> deliver() od
}

active proctype user() {
  byte pinned, found, round, before, flags, until;
  byte seen = 255; /* the counter at the region's last hit */
  bool hit, lost, taken, breaks_cow;

  /* The miss. */
  if :: breaks_cow = true :: skip fi;
#ifndef BREAK_A_REFERENCE_BEFORE_THE_NOTIFIER
  referenced = true;
#endif
  watched = true;
#ifndef BREAK_A_WATCH_WAITS_FOR_EARLIER_CHANGES
  !changing;
#endif
  referenced = true;
  atomic { pinned = page; present = true; unshared = breaks_cow };
  found = (present -> page : 0);
  atomic {
    !locked;
    assert(!pending || queued || delivering);
    recorded = true;
    record = found;
#ifndef BREAK_NO_RECORD_AFTER_AN_EVENT
    if :: pending || changed -> record = 0 :: else fi;
#endif
#ifndef BREAK_NO_RECORD_AFTER_A_FAULT_THAT_MAY_COPY
    if :: faulted && !breaks_cow -> record = 0 :: else fi;
#endif
#ifdef BREAK_COMPARE_AFTER_A_FAULT
    faulted = faulted && record == 0;
#endif
    if :: faulted -> queued = true; pending = true; counter++ :: else fi;
    faulted = false
  };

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
