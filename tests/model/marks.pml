/* Reclaiming a region without a scan of the slots, for spin. It checks that no leased region is
 * deregistered. Each BREAK_ macro takes out one rule, and must make it fail. leases.pml has the
 * scan that follows a retirement, and the wake-ups.
 *
 * A hit has no fence, so its stores wait in a store buffer while its loads go ahead. */

bool slot; /* taken, as other threads see it */
chan buffer = [4] of { bool };

bool valid = true;
byte scans = 1;
byte epoch = 1;
byte epoch_seen; /* by the region; if it is the current one, a hit takes the fast path */
byte mark;
bool in_use; /* for the check only */
bool deregistered;

active proctype processor() {
end:
  do :: buffer ? slot od
}

/* A compare-and-swap, which is a fence. */
inline set_mark(to) {
  if :: mark < to -> atomic { len(buffer) == 0; mark = (mark < to -> to : mark) } :: else fi
}

active proctype user() {
  byte round, flags, scan;
  bool hit;
  do
  :: round < 3 ->
     round++;
     buffer ! true;
     if
     :: epoch_seen == epoch -> hit = valid
     :: else ->
        flags = epoch;
        scan = scans;
#ifdef BREAK_MARK_BEFORE_THE_LOAD
        hit = valid;
        set_mark(scan);
#else
        set_mark(scan);
        hit = valid;
#endif
        if :: hit -> epoch_seen = flags :: else fi
     fi;
     if :: hit -> atomic { in_use = true; assert(!deregistered) }; in_use = false :: else fi;
     buffer ! false
  :: else -> break
  od
}

active proctype reclaimer() {
  /* Scans for the sake of other regions. */
  do
  :: scans < 3 ->
#ifdef BREAK_COUNT_BEFORE_THE_EPOCH
     epoch++;
     scans++;
#else
     scans++;
#ifndef BREAK_A_SCAN_ENDS_THE_EPOCH
     epoch++;
#endif
#endif
#ifndef BREAK_BARRIER_BEFORE_THE_SCAN
     len(buffer) == 0;
#endif
#ifndef BREAK_A_SCAN_MARKS_WHAT_IT_FINDS
     if :: slot -> mark = scans :: else fi
#endif
  :: break
  od;
  valid = false;
  if :: mark != scans -> atomic { assert(!in_use); deregistered = true } :: else fi
}
