/* Keys that are made after their region was indexed, for spin. The program starts a background
 * request, may replace its buffer, and then acquires it. A domain is removed at any moment. It
 * checks that no lease gets a key for other pages, that a region gets one key, and that a removed
 * domain keeps none. Each BREAK_ macro takes out one rule, and must make it fail. */

byte pages = 1; /* which pages are mapped */
bool watched, valid = true;
bool adding; /* a thread has claimed the domain */
bool has_key; /* the region's mask */
byte key; /* the pages that it has pinned */
byte keys, keys_made; /* in the backend */
bool is_open = true;
byte users;
bool started;

inline add_keys() {
#ifdef BREAK_COUNT_BEFORE_THE_LOOK
  got = is_open;
  users++;
#else
  users++;
  got = is_open;
#endif
  if
  :: got ->
#ifdef BREAK_ONE_THREAD_CLAIMS_A_DOMAIN
     adds = !has_key;
#else
     atomic { !adding -> adds = !has_key; adding = adds };
#endif
     if
     :: adds ->
#ifdef BREAK_KEYS_BEFORE_THE_MASK
        has_key = true;
#endif
        atomic { pinned = pages; keys++; keys_made++; assert(keys_made == 1 || !is_open) };
#ifndef BREAK_A_KEY_IS_A_USER
        users++;
#endif
        key = pinned;
        atomic { has_key = true; adding = false }
     :: else
     fi
  :: else
  fi;
  users--
}

active proctype background() {
  bool got, adds;
  byte pinned;
  started;
#ifdef BREAK_THE_REQUESTER_ARMS_THE_WATCH
  add_keys();
  watched = true
#else
  add_keys()
#endif
}

active proctype program() {
  bool got, adds;
  byte pinned;
#ifndef BREAK_THE_REQUESTER_ARMS_THE_WATCH
  watched = true;
#endif
  started = true;
  if
  :: if
#ifdef BREAK_A_REGION_WITHOUT_KEYS_IS_INVALIDATED
     :: watched && has_key -> valid = false
#else
     :: watched -> valid = false
#endif
     :: else
     fi;
     pages++
  :: skip
  fi;
  if
  :: valid && has_key -> assert(key == pages)
#ifdef BREAK_JOIN_ONLY_A_VALID_REGION
  :: !has_key ->
#else
  :: valid && !has_key ->
#endif
     add_keys();
     assert(!got || key == pages)
  :: else /* it makes another region */
  fi
}

active proctype removal() {
  is_open = false;
  do
  :: atomic { has_key && users != 0 -> has_key = false };
     keys--;
     users--
  :: users == 0 -> break
  od;
  assert(keys == 0)
}
