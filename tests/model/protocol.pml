/* The order of steps in docs/internals.md, for spin. It checks that no acquire is stale, and that
 * nothing deadlocks. Each BREAK_ macro takes out one rule, and must make it fail.
 *
 * There are two pages, and sets of them are bit masks. The user acquires either or both, and may be
 * given a region that covers the page that it did not ask for. Page HIGH is given up, by one of:
 *
 *   UNMAP     munmap through the hook, by the program or inside glibc
 *   DISCARD   madvise through the hook
 *   RAW       a raw munmap or discard, whose address is reused only after the call has returned
 *   REUSE     a raw munmap that races the reuse, which is by mmap through the hook
 *   STRICT    a raw munmap that races the reuse, with every hit probing
 *
 * leases.pml, marks.pml and ring.pml have the slots, and sites.pml has the changes to glibc's code.
 * Left out: files, mremap, fork, the backlog and weak memory. */

#define LOW 1
#define HIGH 2
#define BOTH 3

mtype = { UNUSED, UNPUBLISHED, VALID, INVALID };

/* The kernel. */
byte mapped = BOTH;
byte registered;     /* with userfaultfd */
bool changing;       /* what the probe sees */
bool event_waiting;  /* for the reader */
bool event_discards;

/* The program. A page that nobody has taken may be acquired, or given up. */
byte taken;

/* pinwatch. */
#define REGIONS 2
mtype state[REGIONS] = UNUSED;
byte pages[REGIONS];
bool held[REGIONS];
bool has_key[REGIONS];
byte in_flight;
byte known; /* its mapping is remembered, so a miss does not register it again */
byte discarding; /* a raw discard was reported, and the page not asked for since */
bool draining;
bool was_read; /* the event that is being delivered, so a hit can see which page it is for */
bool always_probe;

/* For the check only: the pages of a region that are the mapped ones. */
byte fresh[REGIONS];

#define WATCHED (pages[0] | pages[1])
#define COVERED(r) (state[r] == VALID -> pages[r] : 0)
#define SERVES(r) (state[r] == VALID && has_key[r] && (pages[r] & wanted) == wanted)
#define NO_DELIVERY_FOR(r) (!draining || (was_read && !(pages[r] & HIGH)))

inline drop_page() {
  fresh[0] = fresh[0] & ~HIGH;
  fresh[1] = fresh[1] & ~HIGH
}

inline invalidate_one(r) {
  if
#ifdef BREAK_INVALIDATE_UNPUBLISHED
  :: state[r] == VALID && (pages[r] & HIGH) -> state[r] = INVALID
#else
  :: pages[r] & HIGH -> state[r] = INVALID
#endif
  :: else
  fi
}

/* One step, because it is under the registry's lock, and a hit looks at one region only. */
inline invalidate() {
  d_step { invalidate_one(0); invalidate_one(1) }
}

inline wait_for_the_reader_to_take_it() {
  event_waiting = true;
  atomic { !event_waiting -> changing = false }
}

/* The address is free again before the event is queued. */
inline kernel_unmap(frees_address) {
  atomic {
    changing = (registered & HIGH) != 0;
    event_discards = false;
    mapped = mapped & ~HIGH;
    registered = registered & ~HIGH;
    drop_page();
    if :: frees_address -> taken = taken & ~HIGH :: else fi
  }
  if :: changing -> wait_for_the_reader_to_take_it() :: else fi
}

/* The event comes first, and the page goes at any time after it. */
inline kernel_discard() {
  atomic {
    changing = (registered & HIGH) != 0;
    event_discards = true;
    if :: !changing -> drop_page() :: else fi
  }
  if :: changing -> wait_for_the_reader_to_take_it(); d_step { drop_page() } :: else fi
}

inline begin_unmap() {
#ifdef BREAK_ALWAYS_MARK_IN_FLIGHT
  in_flight = WATCHED & HIGH;
#else
  in_flight = HIGH;
#endif
#ifndef BREAK_INVALIDATE_BEFORE_THE_CALL
  invalidate()
#endif
}

inline end_unmap() {
#ifdef BREAK_INVALIDATE_BEFORE_THE_CALL
  invalidate();
#endif
  in_flight = 0
}

#define TAKE_HIGH (mapped & ~taken & HIGH) -> taken = taken | HIGH

active proctype unmapper() {
  byte paused; /* unregistered for the time of a discard */
#ifdef STRICT
#ifndef BREAK_STRICT_PROBES
  always_probe = true;
#endif
#endif
end:
  do
#ifdef UNMAP
  :: atomic { TAKE_HIGH };
     begin_unmap();
     known = known & ~HIGH;
     if :: registered = registered & ~HIGH :: skip fi; /* a small one saves the event */
     kernel_unmap(true);
     end_unmap()
#endif
#ifdef DISCARD
  :: atomic { TAKE_HIGH };
     begin_unmap();
     atomic { if :: paused = registered & HIGH :: skip fi; registered = registered & ~paused };
     kernel_discard();
     atomic { registered = registered | paused; paused = 0 };
     end_unmap();
     taken = taken & ~HIGH
#endif
#ifdef RAW
  :: atomic { TAKE_HIGH };
     if :: kernel_unmap(false) :: kernel_discard() fi;
     taken = taken & ~HIGH
#endif
#if defined(STRICT) || defined(REUSE)
  :: atomic { TAKE_HIGH };
     kernel_unmap(true)
#endif
  od
}

active proctype reader() {
  bool discards;
end:
  do
  :: event_waiting;
#ifndef BREAK_DRAINING_BEFORE_THE_READ
     draining = true;
#endif
     atomic { discards = event_discards; event_waiting = false; was_read = true };
     draining = true;
     atomic {
       if :: discards && !in_flight -> discarding = HIGH :: else fi;
#ifndef BREAK_FORGET_A_MAPPING_AT_ITS_EVENT
       if :: !discards -> known = known & ~HIGH :: else fi;
#endif
       discards = false;
       invalidate()
     };
     atomic { draining = false; was_read = false }
  od
}

inline hit() {
  skip; /* spin lets only one of two choices begin with an else */
  atomic {
    if :: SERVES(0) -> r = 0 :: SERVES(1) -> r = 1 :: else -> goto done fi;
    held[r] = true
  };
#ifndef BREAK_WAIT_FOR_THE_READER
  NO_DELIVERY_FOR(r);
#endif
#ifdef BREAK_LOAD_THE_STATE_LAST
  atomic { if :: state[r] != VALID -> goto done :: else fi };
#endif
  if
  :: always_probe ->
     !changing;
#ifndef BREAK_WAIT_AFTER_THE_PROBE
     NO_DELIVERY_FOR(r);
#endif
  :: else
  fi;
#ifdef BREAK_LOAD_THE_STATE_LAST
  assert((fresh[r] & wanted) == wanted)
#else
  atomic { if :: state[r] == VALID -> assert((fresh[r] & wanted) == wanted) :: else fi }
#endif
}

inline pin() {
  if :: covered & ~mapped -> state[r] = INVALID; goto done :: else -> fresh[r] = covered fi
}

/* Registry::check_extra_pages(), and the second look at the mappings that follows it. */
inline trust_the_extra_page() {
  discarding = discarding & ~wanted;
  extra = covered & ~wanted;
  if
#ifndef BREAK_DISTRUST_DISCARDED_PAGES
  :: extra & ~COVERED(1 - r) & discarding -> state[r] = INVALID; goto done
#endif
#ifndef BREAK_CHECK_UNSEEN_PAGES_ARE_REGISTERED
  :: extra & ~COVERED(1 - r) & ~registered -> state[r] = INVALID; goto done
#endif
  :: else
  fi;
  extra = 0
}

inline miss() {
  atomic {
    if :: state[0] == UNUSED -> r = 0 :: state[0] != UNUSED && state[1] == UNUSED -> r = 1 :: else -> goto done fi;
    if :: covered = wanted :: covered = BOTH fi; /* merged or aligned */
    /* Whatever the record says of the page, since a raw call can make that wrong. */
    if :: covered == wanted && !(known & covered) -> is_fresh = true :: skip fi;
    is_known = (known & covered) == covered;
    held[r] = true;
    state[r] = UNPUBLISHED;
#ifdef BREAK_WATCH_BEFORE_THE_PIN
    pin()
  };
  atomic {
#endif
    pages[r] = covered
  };
  do
  ::
#ifndef BREAK_WAIT_FOR_IN_FLIGHT_UNMAPS
     (in_flight & covered) == 0;
#endif
     is_fresh || (is_known && covered == wanted && !always_probe) || !changing;
     !draining;
     atomic {
       if
#ifndef BREAK_WATCH_BEFORE_THE_PIN
       :: state[r] == INVALID -> state[r] = UNPUBLISHED /* the previous owner's event */
#endif
       :: else -> break
       fi
     }
  od;
  if
  :: is_known && (known & covered) == covered
  :: else ->
#ifndef BREAK_REGISTER_UNLESS_KNOWN
     registered = registered | (covered & mapped);
#else
     registered = registered | (covered & mapped & ~pages[1 - r]);
#endif
     atomic { if :: !in_flight -> known = known | (covered & registered) :: skip fi }
  fi;
  atomic { trust_the_extra_page() };
  atomic {
#ifdef BREAK_PUBLISH_BY_COMPARE_AND_SWAP
    state[r] = VALID
#else
    if :: state[r] == UNPUBLISHED -> state[r] = VALID :: else fi /* else it is used once */
#endif
  };
#ifndef BREAK_WATCH_BEFORE_THE_PIN
  atomic { pin() };
#endif
  atomic { has_key[r] = true; assert((fresh[r] & wanted) == wanted) }
}

/* The hook of mmap, before it returns page HIGH. */
inline check_the_new_page() {
#if defined(REUSE) && !defined(BREAK_CHECK_WHERE_THE_ADDRESS_COMES_BACK)
  known = known & ~HIGH;
  invalidate()
#else
  skip
#endif
}

active proctype user() {
  byte wanted, covered, extra, r;
  bool is_new, is_fresh, is_known;
end:
  do
  :: atomic {
       /* It gets the pages from mmap or malloc, or has had them all along. */
       if :: wanted = LOW :: !(taken & HIGH) -> wanted = HIGH :: !(taken & HIGH) -> wanted = BOTH fi;
       taken = taken | wanted;
#ifdef REUSE
       is_new = (wanted & ~mapped) != 0;
#endif
       mapped = mapped | wanted
     };
     if :: is_new -> check_the_new_page(); is_new = false :: else fi;
     if :: hit() :: miss() fi;
done:
     atomic { held[r] = false; taken = taken & ~wanted; wanted = 0; covered = 0; extra = 0; r = 0; is_fresh = false; is_known = false }
  od
}

/* Anyone else may map the free address. */
active proctype neighbour() {
end:
  do
#ifdef REUSE
  :: atomic { !((mapped | taken) & HIGH) -> mapped = BOTH; taken = taken | HIGH };
     check_the_new_page();
     taken = taken & ~HIGH
#else
  :: atomic { !((mapped | taken) & HIGH) -> mapped = BOTH }
#endif
  od
}

inline reclaim(r) {
  atomic {
    state[r] != UNUSED && !held[r] ->
    unneeded = pages[r] & ~pages[1 - r];
    state[r] = UNUSED; pages[r] = 0; fresh[r] = 0; has_key[r] = false;
#ifdef BREAK_UNREGISTER_UNDER_THE_LOCK
  };
  atomic {
#endif
    registered = registered & ~unneeded;
    known = known & ~unneeded;
    unneeded = 0
  }
}

/* It also stands for eviction, so it takes valid regions too. */
active proctype worker() {
  byte unneeded;
end:
  do :: reclaim(0) :: reclaim(1) od
}
