/* How the hooks go into glibc's code and stay there, for spin. It checks that no thread runs a
 * half-written site, and that no hit is stale with the hooks alone. Each BREAK_ macro takes out one
 * rule, and must make it fail.
 *
 * The site is a mov that crosses a cache line, and the syscall after it. Another patcher has come
 * first, and has written its own jump over the site. At some time it puts glibc's bytes back. */

mtype = { THEIRS, MOV, JUMP, NUMBER, TORN, STUB, SYSCALL, LOOP, UNUSED, UNPUBLISHED, VALID, INVALID };

mtype opcode = THEIRS, operand = NUMBER, after = SYSCALL;
bool writable;  /* the other patcher has made the page so */
bool trusted = true;
byte changes;
mtype state = UNUSED; /* of the one region */
bool fresh;           /* for the check only: the region has the mapped page */

inline invalidate() { if :: state != UNUSED -> state = INVALID :: else fi }

inline divert() {
#ifndef BREAK_THE_LOOP_COMES_FIRST
  after = LOOP;
#endif
#ifdef BREAK_THE_OPCODE_COMES_LAST
  opcode = JUMP;
#endif
  operand = TORN;
  operand = STUB;
  opcode = JUMP;
#ifdef BREAK_THE_LOOP_STAYS
  after = SYSCALL;
#endif
}

/* The hook of mprotect, after the call and before it returns. */
inline suspend() {
  atomic { changes++; trusted = false };
#ifndef BREAK_INVALIDATE_AT_A_SUSPENSION
  atomic { invalidate() }
#endif
}

active proctype patcher() {
  writable = true;
#ifndef BREAK_SUSPEND_BEFORE_THE_OTHER_WRITES
  suspend();
#endif
  opcode = MOV;
  atomic { /* the lock of the code, which keeps the check out until the site is ours */
    writable = false;
    changes = changes + 1;
    trusted = false
  };
  suspend();
#ifndef BREAK_DIVERT_AGAIN
  divert();
#endif
  changes = 0
}

/* It runs under the same lock, but makes its test calls without it. */
active proctype check() {
  byte seen;
end:
  do
  :: atomic {
#ifdef BREAK_WAIT_WHILE_THE_PAGE_IS_WRITABLE
       !trusted && changes < 2 -> seen = changes
#else
       !trusted && changes < 2 && !writable -> seen = changes
#endif
     };
     atomic { if :: seen == changes -> trusted = true :: else fi; seen = 0 }
  od
}

active proctype user() {
  mtype loaded;
end:
  do
  :: /* munmap, and mmap at the same address. The other patcher's munmap calls syscall(). */
site:
     atomic {
       if
       :: opcode == THEIRS -> invalidate(); goto unmapped
       :: opcode == JUMP -> assert(operand == STUB); invalidate(); goto unmapped
       :: opcode == MOV -> loaded = operand
       fi
     };
     atomic { if :: after == LOOP -> loaded = 0; goto site :: else -> assert(loaded == NUMBER); loaded = 0 fi };
unmapped:
     fresh = false
  :: atomic { state == VALID -> assert(fresh) } /* a hit */
  :: state != VALID -> /* a miss inserts its watch, and then reads the mode */
     state = UNPUBLISHED;
     if
     :: trusted -> fresh = true; atomic { if :: state == UNPUBLISHED -> state = VALID :: else fi }
     :: else -> state = UNUSED
     fi
  od
}
