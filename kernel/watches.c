// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Watches: one interval notifier each. Its callback runs before the page tables
 * change, and only marks and queues the watch. An unmap is final. Any other
 * event makes a range suspect, and PW_NEXT finds out whether a page was lost.
 */
#include <linux/compat.h>
#include <linux/mmu_notifier.h>
#include <linux/poll.h>
#include <linux/ptrace.h>
#include <linux/refcount.h>
#include <linux/sched/signal.h>
#include <linux/sched/task_stack.h>
#include <linux/slab.h>
#include <linux/uaccess.h>
#include <linux/unistd.h>

#include <asm/syscall.h>

#include "compat.h"
#include "module.h"

struct pw_watch {
	struct mmu_interval_notifier notifier;
	struct pw_context *context;
	struct pw_range range;
	struct pw_edges *edges;
	u64 cookie;
	u8 *mark;
	u32 slot;
	refcount_t references; /* one for the slot, and one for each call */
	bool is_stacked;

	/* Under the context's lock. */
	struct list_head in_queue;
	u64 queued_at; /* the counter after the oldest of its events */
	struct pw_events events;
	/* It is only compared, and is NULL after PW_RECORD. */
	const struct task_struct *pinner;
	struct pw_range pinning;
	bool pinner_has_faulted;
	bool others_have_faulted;
	bool unmaps_only;
	bool removed;
	/* One for each page, or NULL. Once it is set, only PW_NEXT uses them. */
	unsigned long *records;
};

/* Apart, the two fit in smaller slab objects than they would together. */
#define PW_WATCH_BYTES (sizeof(struct pw_watch) + sizeof(struct pw_edges))

static bool pw_is_empty(struct pw_range range)
{
	return range.start >= range.end;
}

static void pw_widen(struct pw_range *range, struct pw_range more)
{
	if (pw_is_empty(*range))
		*range = more;
	range->start = min(range->start, more.start);
	range->end = max(range->end, more.end);
}

static size_t pw_record_bytes(struct pw_range range)
{
	return ((range.end - range.start) >> PAGE_SHIFT) *
	       sizeof(unsigned long);
}

static unsigned long *pw_record_at(unsigned long *records,
				   const struct pw_watch *watch,
				   unsigned long address)
{
	return &records[(address - watch->range.start) >> PAGE_SHIFT];
}

/* The functions from here to pw_note_event() need the context's lock. */
static void pw_set_mark(struct pw_watch *watch, u8 bits)
{
	WRITE_ONCE(*watch->mark, *watch->mark | bits);
}

static void pw_queue(struct pw_watch *watch, u8 bits)
{
	struct pw_context *context = watch->context;
	u64 count = *context->counter + 1;

	if (list_empty(&watch->in_queue)) {
		watch->queued_at = count;
		list_add_tail(&watch->in_queue, &context->queue);
	}
	pw_set_mark(watch, PW_MARK_PENDING | bits);
	/* A process that loads the counter, and then the mark, sees the mark. */
	smp_wmb();
	WRITE_ONCE(*context->counter, count);
}

static void pw_note_unmap(struct pw_watch *watch, struct pw_range range)
{
	struct pw_range *unmapped = &watch->events.unmapped;

	/* Keys are revoked on it, so it must not span what is still mapped. */
	if (pw_is_empty(*unmapped) ||
	    (range.start <= unmapped->end && unmapped->start <= range.end))
		pw_widen(unmapped, range);
	else
		pw_widen(&watch->events.suspect, range);
	pw_queue(watch, PW_MARK_CHANGED);
}

/* NULL stands for a free entry. It does nothing if there is no such entry. */
static void pw_replace_being_pinned(struct pw_context *context,
				    const struct pw_watch *old,
				    struct pw_watch *new)
{
	size_t index;

	for (index = 0; index < PW_MOST_PINNERS; index++) {
		if (context->being_pinned[index] == old) {
			context->being_pinned[index] = new;
			return;
		}
	}
}

/*
 * Whether the thread is in no system call, or in futex(), with which the library
 * faults a page in before Linux 6.11.
 */
static bool pw_can_only_fault(void)
{
	int call = syscall_get_nr(current, current_pt_regs());

	return call == -1 || (call == __NR_futex && !in_compat_syscall());
}

/*
 * The kernel reports a page fault as it reports a discard, and one in a huge page
 * reaches every watch in that page. An event is taken for a fault if a thread of
 * the process causes it that can do nothing else, or is pinning a part of it.
 */
static bool pw_is_fault(const struct pw_context *context,
			const struct mmu_notifier_range *changing)
{
	size_t index;

	if (changing->event != MMU_NOTIFY_CLEAR || current->mm != context->mm ||
	    (current->flags & (PF_KTHREAD | PF_IO_WORKER)))
		return false;
	if (pw_can_only_fault())
		return true;
	for (index = 0; index < PW_MOST_PINNERS; index++) {
		const struct pw_watch *other = context->being_pinned[index];

		if (other && other->pinner == current &&
		    other->pinning.start < changing->end &&
		    changing->start < other->pinning.end)
			return true;
	}
	return false;
}

/* Returns whether it has queued the watch. "range" is the watch's part. */
static bool pw_note_event(struct pw_watch *watch, struct pw_range range,
			  const struct mmu_notifier_range *changing)
{
	enum mmu_notifier_event event = changing->event;
	bool protects = event == MMU_NOTIFY_PROTECTION_VMA ||
			event == MMU_NOTIFY_PROTECTION_PAGE ||
			event == MMU_NOTIFY_SOFT_DIRTY;

	if (event == MMU_NOTIFY_UNMAP || event == MMU_NOTIFY_RELEASE) {
		pw_note_unmap(watch, range);
		return true;
	}
	if (watch->unmaps_only || (protects && !PW_WRITES_COPY_PINNED_PAGES))
		return false;
	if (watch->pinner && range.start >= watch->pinning.start &&
	    range.end <= watch->pinning.end) {
		if (watch->pinner == current) {
			watch->pinner_has_faulted = true;
			return false;
		}
		if (pw_is_fault(watch->context, changing)) {
			watch->others_have_faulted = true;
			return false;
		}
	}
	watch->events.write_protected |= protects;
	pw_widen(&watch->events.suspect, range);
	pw_queue(watch, 0);
	return true;
}

static bool pw_invalidate(struct mmu_interval_notifier *notifier,
			  const struct mmu_notifier_range *changing,
			  unsigned long sequence)
{
	struct pw_watch *watch =
		container_of(notifier, struct pw_watch, notifier);
	struct pw_context *context = watch->context;
	struct pw_range range = {
		max(changing->start, watch->range.start) & PAGE_MASK,
		PAGE_ALIGN(min(changing->end, watch->range.end)),
	};
	bool queued;

	spin_lock(&context->lock);
	mmu_interval_set_seq(notifier, sequence);
	queued = !pw_is_empty(range) && pw_note_event(watch, range, changing);
	spin_unlock(&context->lock);
	if (queued && wq_has_sleeper(&context->wait))
		wake_up_interruptible_poll(&context->wait,
					   EPOLLIN | EPOLLRDNORM);
	return true;
}

static const struct mmu_interval_notifier_ops pw_notifier_operations = {
	.invalidate = pw_invalidate,
};

static struct pw_watch *pw_get(struct pw_context *context, unsigned long slot)
{
	struct pw_watch *watch;

	xa_lock(&context->watches);
	watch = xa_load(&context->watches, slot);
	if (watch && !refcount_inc_not_zero(&watch->references))
		watch = NULL;
	xa_unlock(&context->watches);
	return watch;
}

static void pw_free_records(struct pw_watch *watch, unsigned long *records)
{
	if (!records)
		return;
	kvfree(records);
	pw_uncharge(watch->context->user, 0, pw_record_bytes(watch->range));
}

/* It undoes pw_allocate(), also one that has stopped halfway. */
static void pw_free(struct pw_watch *watch)
{
	struct pw_context *context = watch->context;

	if (watch->edges)
		pw_remove_edges(context->depths, watch->edges);
	if (watch->is_stacked)
		pw_uncharge_stacked(context->user);
	pw_uncharge(context->user, 1, PW_WATCH_BYTES);
	kfree(watch->edges);
	kfree(watch);
}

/* Returns a watch that counts against its user's limits, or an error pointer. */
static struct pw_watch *pw_allocate(struct pw_context *context,
				    struct pw_range range)
{
	struct pw_watch *watch;
	int error = -ENOMEM;

	if (!pw_charge(context->user, 1, PW_WATCH_BYTES))
		return ERR_PTR(-ENOSPC);
	watch = kzalloc(sizeof(*watch), GFP_KERNEL_ACCOUNT);
	if (!watch) {
		pw_uncharge(context->user, 1, PW_WATCH_BYTES);
		return ERR_PTR(error);
	}
	watch->context = context;
	watch->range = range;
	watch->edges = kmalloc(sizeof(*watch->edges), GFP_KERNEL_ACCOUNT);
	if (!watch->edges)
		goto free;
	if (pw_add_edges(context->depths, watch->edges, range) <=
	    PW_STACKED_DEPTH)
		return watch;
	watch->is_stacked = pw_charge_stacked(context->user);
	if (watch->is_stacked)
		return watch;
	error = -ENOSPC;
free:
	pw_free(watch);
	return ERR_PTR(error);
}

static void pw_put(struct pw_watch *watch)
{
	struct pw_context *context = watch->context;

	if (!refcount_dec_and_test(&watch->references))
		return;
	mmu_interval_notifier_remove(&watch->notifier);
	spin_lock(&context->lock);
	list_del(&watch->in_queue);
	if (watch->pinner)
		pw_replace_being_pinned(context, watch, NULL);
	WRITE_ONCE(*watch->mark, 0);
	spin_unlock(&context->lock);
	xa_erase(&context->watches, watch->slot);
	pw_free_records(watch, watch->records);
	pw_free(watch);
}

static bool pw_is_valid(const struct pw_watch_args *args)
{
	u64 ends = args->start | args->end | args->pin_start | args->pin_end;

	return !(ends & (PAGE_SIZE - 1)) && args->start < args->end &&
	       args->end <= TASK_SIZE && args->pin_start <= args->pin_end &&
	       (args->pin_start == args->pin_end ||
		(args->pin_start >= args->start && args->pin_end <= args->end));
}

int pw_watch(struct pw_context *context, const struct pw_watch_args *args)
{
	struct pw_watch *watch;
	int error;
	u32 slot;

	if (!pw_is_valid(args))
		return -EINVAL;
	watch = pw_allocate(context,
			    (struct pw_range){ args->start, args->end });
	if (IS_ERR(watch))
		return PTR_ERR(watch);
	watch->pinning = (struct pw_range){ args->pin_start, args->pin_end };
	watch->pinner = current;
	watch->cookie = args->cookie;
	INIT_LIST_HEAD(&watch->in_queue);
	/* An event can come as soon as the notifier is in, and PW_NEXT takes it. */
	refcount_set(&watch->references, 1);

	/* The slot is only reserved, so no other call can remove the watch yet. */
	error = xa_alloc(&context->watches, &slot, NULL,
			 XA_LIMIT(0, PW_SLOTS - 1), GFP_KERNEL_ACCOUNT);
	if (error)
		goto free;
	watch->slot = slot;
	watch->mark = pw_mapped_address(context, PW_MARKS_OFFSET + slot);
	error = PTR_ERR_OR_ZERO(watch->mark);
	if (!error)
		error = mmu_interval_notifier_insert(&watch->notifier,
						     context->mm, args->start,
						     args->end - args->start,
						     &pw_notifier_operations);
	if (error)
		goto erase;
	/* This waits for the changes that began too early to call back. */
	mmu_interval_read_begin(&watch->notifier);
	if (!pw_is_empty(watch->pinning)) {
		spin_lock(&context->lock);
		pw_replace_being_pinned(context, NULL, watch);
		spin_unlock(&context->lock);
	}
	/* A store to a reserved slot needs no memory, and so cannot fail. */
	xa_store(&context->watches, slot, watch, GFP_KERNEL_ACCOUNT);
	return (int)slot;

erase:
	xa_erase(&context->watches, slot);
free:
	pw_free(watch);
	/* Any signal stops an address space's first notifier, as it stops fork. */
	if (error == -EINTR)
		return -ERESTARTNOINTR;
	return error == -EBUSY ? -ENOSPC : error;
}

static unsigned long *pw_allocate_records(struct pw_watch *watch)
{
	size_t bytes = pw_record_bytes(watch->range);
	unsigned long *records;

	if (bytes > INT_MAX || !pw_charge(watch->context->user, 0, bytes))
		return NULL;
	records = kvzalloc(bytes, GFP_KERNEL_ACCOUNT | __GFP_NOWARN);
	if (!records)
		pw_uncharge(watch->context->user, 0, bytes);
	return records;
}

/*
 * Gives the watch the records if they are sure to be those of the pages that were
 * pinned. It needs the context's lock.
 */
static void pw_adopt_records(struct pw_watch *watch, unsigned long **records,
			     bool all_pinned, bool is_unshared)
{
	bool has_faults = watch->pinner_has_faulted ||
			  watch->others_have_faulted;
	/* What was taken for a fault may have been a discard. */
	bool is_uncertain = (has_faults && !all_pinned) ||
			    (watch->others_have_faulted && !is_unshared);

	/* After an event, these need not be the pages that were pinned. */
	if (!*watch->mark && !is_uncertain)
		swap(watch->records, *records);
	/* Another thread's fault may not have ended yet. PW_NEXT waits for it. */
	if (is_uncertain || watch->others_have_faulted) {
		pw_widen(&watch->events.suspect, watch->pinning);
		pw_queue(watch, 0);
	}
}

/* A watch that gets no records is still safe, because all its events count. */
int pw_record(struct pw_context *context, const struct pw_record_args *args)
{
	bool unmaps_only = args->flags & PW_RECORD_UNMAPS_ONLY;
	unsigned long *records = NULL;
	bool all_pinned = false;
	struct pw_watch *watch;
	int error = -EALREADY;

	if (args->flags & ~(PW_RECORD_UNMAPS_ONLY | PW_RECORD_UNSHARED))
		return -EINVAL;
	watch = pw_get(context, args->slot);
	if (!watch)
		return -ENOENT;
	if (!unmaps_only)
		records = pw_allocate_records(watch);
	if (records)
		all_pinned = pw_record_pages(records, watch->range);

	spin_lock(&context->lock);
	if (watch->pinner) {
		error = 0;
		watch->pinner = NULL;
		pw_replace_being_pinned(context, watch, NULL);
		watch->unmaps_only = unmaps_only;
		if (!unmaps_only)
			pw_adopt_records(watch, &records, all_pinned,
					 args->flags & PW_RECORD_UNSHARED);
	}
	spin_unlock(&context->lock);
	if (READ_ONCE(*watch->mark))
		wake_up_interruptible(&context->wait);
	pw_free_records(watch, records);
	pw_put(watch);
	return error;
}

int pw_unwatch(struct pw_context *context, unsigned long slot)
{
	struct pw_watch *watch = pw_get(context, slot);
	bool was_removed;

	if (!watch)
		return -ENOENT;
	spin_lock(&context->lock);
	was_removed = watch->removed;
	watch->removed = true;
	spin_unlock(&context->lock);
	if (!was_removed)
		refcount_dec(&watch->references);
	pw_put(watch);
	return was_removed ? -ENOENT : 0;
}

void pw_unwatch_all(struct pw_context *context)
{
	struct pw_watch *watch;
	unsigned long slot;

	if (context->reported)
		pw_put(context->reported);
	xa_for_each(&context->watches, slot, watch) {
		pw_put(watch);
		cond_resched();
	}
	xa_destroy(&context->watches);
}

/* Makes the oldest watch of the queue the one that is being reported. */
static struct pw_watch *pw_dequeue(struct pw_context *context, u64 until)
{
	struct pw_watch *watch;

	spin_lock(&context->lock);
	while (!context->reported && !list_empty(&context->queue)) {
		watch = list_first_entry(&context->queue, struct pw_watch,
					 in_queue);
		if (watch->queued_at > until)
			break;
		list_del_init(&watch->in_queue);
		/* pw_put() is removing it, and clears its mark. */
		if (!refcount_inc_not_zero(&watch->references))
			continue;
		context->reported = watch;
		context->unreported = watch->events;
		memset(&watch->events, 0, sizeof(watch->events));
	}
	watch = context->reported;
	spin_unlock(&context->lock);
	return watch;
}

/*
 * Takes the first run of pages with one verdict out of the suspect range, and
 * skips those that are kept. Each page is reported as lost only once.
 */
static enum pw_verdict pw_compare(struct pw_watch *watch,
				  unsigned long *records,
				  struct pw_events *events,
				  struct pw_range *run)
{
	struct pw_range *rest = &events->suspect;
	enum pw_verdict verdict = PW_KEPT;

	/* Until the change has ended, the old pages may still be mapped. */
	mmu_interval_read_begin(&watch->notifier);
	for (; !pw_is_empty(*rest); rest->start += PAGE_SIZE) {
		unsigned long *record =
			pw_record_at(records, watch, rest->start);
		enum pw_verdict next = PW_MAYBE_LOST;

		if (!fatal_signal_pending(current))
			next = pw_compare_page(&watch->notifier, rest->start,
					       *record,
					       &watch->context->patience);
		/* A key still works for a page that a write has only copied. */
		if (next == PW_LOST && events->write_protected)
			next = PW_MAYBE_LOST;
		if (verdict == PW_KEPT)
			run->start = rest->start;
		else if (next != verdict)
			break;
		verdict = next;
		if (verdict != PW_KEPT)
			*record = 0;
		cond_resched();
	}
	run->end = rest->start;
	return verdict;
}

static enum pw_verdict pw_take_change(struct pw_watch *watch,
				      struct pw_events *events,
				      struct pw_range *range)
{
	unsigned long *records;

	spin_lock(&watch->context->lock);
	records = watch->records;
	spin_unlock(&watch->context->lock);
	if (!pw_is_empty(events->unmapped)) {
		swap(*range, events->unmapped);
		if (records)
			memset(pw_record_at(records, watch, range->start), 0,
			       pw_record_bytes(*range));
		return PW_UNMAPPED;
	}
	if (pw_is_empty(events->suspect))
		return PW_KEPT;
	if (records)
		return pw_compare(watch, records, events, range);
	swap(*range, events->suspect);
	return PW_MAYBE_LOST;
}

int pw_next(struct pw_context *context, struct pw_next_args *args)
{
	enum pw_verdict verdict = PW_KEPT;
	struct pw_watch *watch;

	if (mutex_lock_killable(&context->reporting))
		return -EINTR;
	while (verdict == PW_KEPT &&
	       (watch = pw_dequeue(context, args->until))) {
		struct pw_events *events = &context->unreported;
		struct pw_range range = {};
		bool done;

		if (!READ_ONCE(watch->removed))
			verdict = pw_take_change(watch, events, &range);
		done = verdict == PW_KEPT || pw_is_empty(events->suspect);
		args->cookie = watch->cookie;
		args->start = range.start;
		args->end = range.end;
		args->slot = watch->slot;
		args->verdict = verdict;

		spin_lock(&context->lock);
		if (verdict != PW_KEPT)
			pw_set_mark(watch, PW_MARK_CHANGED);
		if (done && list_empty(&watch->in_queue))
			WRITE_ONCE(*watch->mark,
				   *watch->mark & ~PW_MARK_PENDING);
		if (done)
			context->reported = NULL;
		spin_unlock(&context->lock);
		if (done)
			pw_put(watch);
		if (fatal_signal_pending(current))
			break;
		cond_resched();
	}
	if (verdict == PW_KEPT)
		context->patience = PW_PATIENCE;
	mutex_unlock(&context->reporting);
	if (verdict == PW_KEPT && fatal_signal_pending(current))
		return -EINTR;
	return verdict != PW_KEPT;
}
