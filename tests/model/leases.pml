/* Lease slots and reclaim, for spin. It checks that no leased region is deregistered, that the
 * worker never sleeps for good on a retired one, and that a fence is exact. Each BREAK_ macro
 * takes out one rule, and must make it fail.
 *
 * A hit has no fence, so its stores wait in a store buffer while its loads go ahead. */

mtype = { FREE, RESERVED, CONFIRMED };

mtype slot = FREE; /* as other threads see it */
chan buffer = [4] of { mtype };

bool valid = true;
bool deregistered;
bool asked;
bool doorbell;
bool cache_lock;

/* For the checks only. */
bool in_use;
bool got_lease; /* set once the hit is sure to succeed, and cleared when its slot is seen free */

active proctype processor() {
end:
  do
  :: atomic { buffer ? slot; if :: slot == FREE && len(buffer) == 0 -> got_lease = false :: else fi }
  od
}

inline membarrier() { len(buffer) == 0 }

inline release() {
  buffer ! FREE;
#ifndef BREAK_ANSWER_WHEN_ASKED
  if :: asked -> asked = false; len(buffer) == 0; doorbell = true :: else fi /* ringing is a fence */
#endif
}

active proctype user() {
  byte round;
  bool hit;
  do
  :: round < 2 ->
     round++;
#ifdef BREAK_RESERVE_BEFORE_THE_LOAD
     atomic { hit = valid; got_lease = got_lease || hit };
     buffer ! RESERVED;
#else
     buffer ! RESERVED;
     atomic { hit = valid; got_lease = got_lease || hit };
#endif
     if
     :: hit -> buffer ! CONFIRMED; in_use = true; assert(!deregistered); in_use = false
     :: else
     fi;
     release()
  :: else -> break
  od
}

/* Cache::sweep(). */
inline sweep(exact) {
  atomic { !cache_lock -> cache_lock = true };
  do
  :: deregistered -> break
  :: else ->
#ifndef BREAK_BARRIER_BEFORE_THE_SCAN
     membarrier();
#endif
     atomic {
#ifndef BREAK_FENCE_WAITS_FOR_A_RESERVATION
       !exact || slot != RESERVED;
#endif
       seen = slot;
       if :: exact && seen != FREE -> assert(got_lease) :: else fi
     };
     if
     :: seen == FREE -> atomic { assert(!in_use); deregistered = true }
     :: else ->
        atomic { seen = FREE; was_asked = asked; asked = true };
#ifdef BREAK_LOOK_AGAIN_AFTER_ASKING
        break
#else
        if :: was_asked -> break :: else fi
#endif
     fi
  od;
  cache_lock = false
}

active proctype hook_then_fence() {
  mtype seen;
  bool was_asked;
#ifdef BREAK_INVALIDATE_BEFORE_THE_SCAN
  doorbell = true;
  valid = false;
#else
  valid = false;
  doorbell = true;
#endif
  if :: sweep(true) :: skip fi
}

active proctype worker() {
  mtype seen;
  bool was_asked;
  /* It must get to the end: being stuck at the doorbell is the lost wake-up. */
  do
  :: deregistered -> break
  :: atomic { doorbell -> doorbell = false }; sweep(false)
  od
}
