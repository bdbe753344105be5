/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * The interface of /dev/pinwatch. docs/module.md describes it with an example.
 *
 * A descriptor belongs to the address space that opened it. From any other, an
 * ioctl or mmap gives EPERM, poll gives POLLERR, and a mapping reads as zeroes.
 * Ranges are half-open, and their ends are multiples of the page size.
 */
#ifndef PINWATCH_KERNEL_INTERFACE_H
#define PINWATCH_KERNEL_INTERFACE_H

#include <linux/ioctl.h>
#include <linux/types.h>

/* It changes whenever a program for the last version would no longer work. */
#define PW_VERSION 1

/*
 * The descriptor can be mapped, read-only, from offset 0 and for up to
 * PW_MAP_BYTES. That shows a 64-bit counter, and from PW_MARKS_OFFSET one byte
 * for each slot, which is called its mark. Before the kernel changes the page
 * tables of a watched range, it sets the watch's mark and then adds one to the
 * counter.
 */
#define PW_MAP_BYTES 0x100000UL
#define PW_MARKS_OFFSET 128UL
#define PW_SLOTS (PW_MAP_BYTES - PW_MARKS_OFFSET)

/* The watch has events that PW_NEXT has not finished with. */
#define PW_MARK_PENDING 1U
/* It has lost a page, or may have. This stays until PW_UNWATCH. */
#define PW_MARK_CHANGED 2U

/*
 * A watch is stacked if one of its pages had this many when it was made, over all
 * descriptors of the address space. A user can have only a few of those.
 */
#define PW_STACKED_DEPTH 64

/*
 * Returns a slot. EINVAL: a bad range. ENOSPC: the user is at a limit. The range
 * need not be mapped, and whatever is mapped there later is watched too. PW_NEXT
 * on another thread can report the watch before this call has returned.
 *
 * A process's first watch locks each of its mappings, and starts again after a
 * signal. A caller that gets frequent signals should block them for it.
 */
struct pw_watch_args {
	__u64 start, end;
	/*
	 * The part that the calling thread is about to pin, or an empty range.
	 * Until PW_RECORD, that thread's page faults there are no events, and
	 * PW_RECORD decides about those of other threads.
	 */
	__u64 pin_start, pin_end;
	__u64 cookie;
};

/*
 * Records the pages of the watch, once they are pinned. From then on, an event
 * is reported only if a page differs from the record, or is not pinned. ENOENT:
 * no such slot. EALREADY: it is the second call.
 */
struct pw_record_args {
	__u32 slot;
	__u32 flags;
};

/* Records nothing, and from now on ignores everything but unmaps. */
#define PW_RECORD_UNMAPS_ONLY 1U
/*
 * The pin has broken copy-on-write, as each pin for writing does. No page fault
 * can then have replaced a pinned page, so those of other threads cost only a
 * comparison. Without this flag they are reported.
 */
#define PW_RECORD_UNSHARED 2U

/*
 * Returns 1 and the oldest change, or 0 if there is none. A comparison may have
 * to wait for the lock of a file or a page. The calls up to the one that returns
 * 0 share one second for that, and then report such pages as PW_MAYBE_LOST.
 */
struct pw_next_args {
	/* In: events that moved the counter beyond this value can wait. */
	__u64 until;
	/* Out. */
	__u64 cookie;
	__u64 start, end;
	__u32 slot;
	__u32 verdict;
};

enum pw_verdict {
	PW_KEPT, /* it is never reported */
	PW_UNMAPPED, /* or moved away, or replaced by another mapping */
	PW_LOST, /* pinned pages are no longer mapped here */
	PW_MAYBE_LOST,
};

#define PW_IOCTL_TYPE 0xbf
#define PW_GET_VERSION _IO(PW_IOCTL_TYPE, 0x70)
#define PW_WATCH _IOW(PW_IOCTL_TYPE, 0x71, struct pw_watch_args)
#define PW_RECORD _IOW(PW_IOCTL_TYPE, 0x72, struct pw_record_args)
#define PW_NEXT _IOWR(PW_IOCTL_TYPE, 0x73, struct pw_next_args)
/* The argument is the slot itself. ENOENT: there is no such slot. */
#define PW_UNWATCH _IO(PW_IOCTL_TYPE, 0x74)
/*
 * A mapping keeps the watches of its descriptor, also after that is closed. The
 * argument is an address in such a mapping, and the result is a new descriptor
 * for those watches, with O_CLOEXEC. EINVAL: this address space has made no such
 * mapping there.
 */
#define PW_REOPEN _IO(PW_IOCTL_TYPE, 0x75)

#endif
