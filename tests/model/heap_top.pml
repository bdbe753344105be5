/* glibc's free with the hooks alone, for spin. It checks that no hit is stale. Each BREAK_ macro
 * takes out one rule, and must make it fail.
 *
 * A heap has three blocks of one page each, and sets of them are bit masks. glibc may drop a free
 * page at any time if no block above it is allocated, and any free page during malloc_trim. Each
 * page has a region of its own. What the registry does under its lock is one step. */

#define UP_TO_HIGHEST(set) ((set) & 4 -> 7 : ((set) & 2 -> 3 : (set)))

byte live;      /* glibc's view */
bool trimming;

byte allocated; /* pinwatch's view: asked for, and not freed since */
byte valid;
byte trims;

byte fresh; /* for the check only: the regions that have the mapped page */

inline note_free(page) {
  if
  :: allocated & page ->
     d_step {
       allocated = allocated & ~page;
#ifndef BREAK_INVALIDATE_ABOVE_THE_HIGHEST_BUFFER
       valid = valid & UP_TO_HIGHEST(allocated);
#endif
#ifndef BREAK_A_FREE_DURING_A_TRIM_INVALIDATES
       if :: trims != 0 -> valid = valid & ~page :: else fi
#endif
     }
  :: else
  fi
}

active [2] proctype thread() {
  byte page;
end:
  do
  :: atomic {
       if :: !(live & 1) -> page = 1 :: !(live & 2) -> page = 2 :: !(live & 4) -> page = 4 fi;
       live = live | page
     };
     do
     :: atomic { valid & page -> assert(fresh & page) };
        if :: allocated = allocated | page :: skip fi /* a hit on marked pages says so too */
     :: !(valid & page) ->
#ifndef BREAK_A_MISS_NOTES_ITS_BUFFER
        allocated = allocated | page;
#endif
        d_step { fresh = fresh | page; valid = valid | page }
     :: break
     od;
#ifdef BREAK_REPORT_BEFORE_THE_FREE
     live = live & ~page;
     note_free(page);
#else
     note_free(page);
     live = live & ~page;
#endif
     page = 0
  od
}

active proctype glibc() {
end:
  do
  :: d_step { fresh != (fresh & UP_TO_HIGHEST(live)) -> fresh = fresh & UP_TO_HIGHEST(live) }
  :: d_step { trimming && fresh != (fresh & live) -> fresh = fresh & live }
  od
}

active proctype trimmer() {
end:
  do
  :: trims++;
#ifndef BREAK_A_TRIM_INVALIDATES_FREED_PAGES
     valid = valid & allocated;
#endif
     trimming = true;
     trimming = false;
     trims--
  od
}
