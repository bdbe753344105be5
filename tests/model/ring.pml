/* A look at only the newer slots of a thread's ring, for spin. It checks that, behind a barrier, the
 * looks so far have found every lease. Each BREAK_ macro takes out one rule, and must make it fail.
 *
 * marks.pml has the store buffer. Here stores arrive at once, and in their order. */

#define SLOTS 3

byte lease[SLOTS]; /* a bit that stands for the lease, or 0 */
byte latest, jumps;
byte held;         /* for the check only */

active proctype user() {
  byte next = 1, slot;
  do
  :: next < 16 ->
     do
     :: lease[latest] == 0 -> break
     :: lease[latest] != 0 && latest + 1 < SLOTS -> latest++
     :: lease[latest] != 0 && latest + 1 == SLOTS && jumps < 4 ->
#ifdef BREAK_COUNT_AROUND_A_JUMP
        latest = 0
#else
        jumps++; latest = 0; jumps++
#endif
     :: goto stop
     od;
     atomic { lease[latest] = next; held = held | next; next = 2 * next }
  :: d_step { held & lease[slot] -> held = held & ~lease[slot]; lease[slot] = 0 }
  :: slot = (slot + 1) % SLOTS
  od;
stop:
  skip
}

active proctype reclaimer() {
  byte looks, seen, before, from, first, last, count, counted = 255;
  do
  :: looks < 2 ->
     looks++;
     before = held;
     count = jumps;
     last = latest;
     if :: count % 2 != 0 || count != jumps -> count = 254 :: else fi;
     if :: count == counted && count != 254 -> first = from :: else -> first = 0 fi;
#ifndef BREAK_POSITION_BEFORE_THE_WALK
     from = last;
#endif
#ifdef BREAK_INCLUDE_THE_SLOT_AT_THE_POSITION
     from++;
#endif
     if :: count != counted || count == 254 -> last = SLOTS - 1 :: else fi;
     do :: first <= last -> seen = seen | lease[first]; first++ :: else -> break od;
#ifdef BREAK_POSITION_BEFORE_THE_WALK
     from = latest;
#endif
     counted = count;
     assert((before & held & ~seen) == 0)
  :: else -> break
  od
}
