/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/* What the files of the module share. */
#ifndef PINWATCH_KERNEL_MODULE_H
#define PINWATCH_KERNEL_MODULE_H

#include <linux/ktime.h>
#include <linux/mm.h>
#include <linux/mutex.h>
#include <linux/rbtree.h>
#include <linux/spinlock.h>
#include <linux/wait.h>
#include <linux/xarray.h>

#include "interface.h"

#define PW_PATIENCE NSEC_PER_SEC
#define PW_MOST_PINNERS 64

struct mmu_interval_notifier;
struct pw_depths;
struct pw_user;
struct pw_watch;

struct pw_range {
	unsigned long start, end;
};

/* An address at which the number of watches on a page changes. */
struct pw_edge {
	struct rb_node node;
	unsigned long key;
	long depth; /* that number, up to the next edge */
};

struct pw_edges {
	struct pw_edge start, end;
};

/* The events of one watch that have not been reported. */
struct pw_events {
	struct pw_range unmapped;
	struct pw_range suspect; /* its pages must be compared with the record */
	bool write_protected;
};

/* One open descriptor. */
struct pw_context {
	struct mm_struct *mm; /* held by mmgrab(), so no other has its address */
	struct pw_user *user;
	struct pw_depths *depths;
	struct xarray watches; /* by slot */
	wait_queue_head_t wait;
	u64 *counter;
	struct page *pages[PW_MAP_BYTES / PAGE_SIZE]; /* each is set once */

	/* The notifier takes it, so its holder neither allocates nor sleeps. */
	spinlock_t lock;
	struct list_head queue; /* watches with events, the oldest first */
	/* Watches whose pages are being pinned. The faults of further ones count. */
	struct pw_watch *being_pinned[PW_MOST_PINNERS];

	/* It is held during PW_NEXT, and guards the next three. */
	struct mutex reporting;
	struct pw_watch *reported;
	struct pw_events unreported;
	ktime_t patience; /* for waits, until PW_NEXT next returns 0 */
};

/* depths.c */
struct pw_depths *pw_get_depths(const struct mm_struct *mm);
void pw_put_depths(struct pw_depths *depths);
long pw_add_edges(struct pw_depths *depths, struct pw_edges *edges,
		  struct pw_range range);
void pw_remove_edges(struct pw_depths *depths, struct pw_edges *edges);

/* marks.c */
int pw_marks_init(void);
void pw_marks_exit(void);
void *pw_mapped_address(struct pw_context *context, unsigned long offset);
void pw_free_marks(struct pw_context *context);
int pw_mmap(struct file *file, struct vm_area_struct *vma);

/* pages.c */
struct file *pw_get_file_at(unsigned long address);
bool pw_record_pages(unsigned long *records, struct pw_range range);
enum pw_verdict pw_compare_page(struct mmu_interval_notifier *notifier,
				unsigned long address, unsigned long record,
				ktime_t *patience);

/* users.c */
struct pw_user *pw_get_user(void);
void pw_put_user(struct pw_user *user);
bool pw_charge(struct pw_user *user, unsigned long watches, size_t bytes);
void pw_uncharge(struct pw_user *user, unsigned long watches, size_t bytes);
bool pw_charge_stacked(struct pw_user *user);
void pw_uncharge_stacked(struct pw_user *user);

/* watches.c */
int pw_watch(struct pw_context *context, const struct pw_watch_args *args);
int pw_record(struct pw_context *context, const struct pw_record_args *args);
int pw_next(struct pw_context *context, struct pw_next_args *args);
int pw_unwatch(struct pw_context *context, unsigned long slot);
void pw_unwatch_all(struct pw_context *context);

#endif
