// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Records the pages of a range of the current process, and compares them later.
 *
 * The module holds no page, since a reference would stop the migration that a
 * long-term pin may need. A frame number alone proves nothing, because a
 * discarded page can come back at the next fault. So a page counts as kept only
 * if it is also pinned. Frame numbers never leave this file.
 */
#include <linux/delay.h>
#include <linux/file.h>
#include <linux/fs.h>
#include <linux/memory_hotplug.h>
#include <linux/mmu_notifier.h>
#include <linux/sched/signal.h>

#include "compat.h"
#include "module.h"

/* A record is 0, or a frame number above these two bits. */
#define PW_WAS_PRESENT 1UL
#define PW_WAS_PINNED 2UL
#define PW_FRAME_SHIFT 2

#define PW_BATCH 32

static bool pw_is_pinned(struct page *page)
{
	return folio_maybe_dma_pinned(page_folio(page));
}

/*
 * Fills in the zeroed records of the pages that are present. It causes no fault.
 * Returns whether every page is pinned.
 */
bool pw_record_pages(unsigned long *records, struct pw_range range)
{
	struct page *pages[PW_BATCH];
	bool all_pinned = true;

	while (range.start < range.end && !fatal_signal_pending(current)) {
		unsigned long left = (range.end - range.start) >> PAGE_SHIFT;
		int wanted = min_t(unsigned long, left, PW_BATCH);
		int got =
			get_user_pages_fast_only(range.start, wanted, 0, pages);
		int index;

		for (index = 0; index < got; index++) {
			bool pinned = pw_is_pinned(pages[index]);

			records[index] =
				PW_WAS_PRESENT | (pinned ? PW_WAS_PINNED : 0) |
				page_to_pfn(pages[index]) << PW_FRAME_SHIFT;
			all_pinned &= pinned;
			put_page(pages[index]);
		}
		if (got < wanted) {
			all_pinned = false;
			index++;
		}
		records += index;
		range.start += (unsigned long)index << PAGE_SHIFT;
		cond_resched();
	}
	return all_pinned && range.start == range.end;
}

static bool pw_is_present(unsigned long address, const struct page *old,
			  unsigned int flags)
{
	struct page *page;

	if (get_user_pages_fast_only(address, 1, flags, &page) != 1)
		return false;
	put_page(page);
	return page == old;
}

/* The page may have been freed and used for anything since it was recorded. */
static pw_folio *pw_get_if_pinned(struct page *page)
{
	pw_folio *folio = page_folio(page);

	if (!folio_try_get(folio))
		return NULL;
	if (page_folio(page) == folio && folio_maybe_dma_pinned(folio))
		return folio;
	folio_put(folio);
	return NULL;
}

/* The caller holds mmap_lock. */
static struct vm_area_struct *pw_mapping_at(unsigned long address)
{
	struct vm_area_struct *vma = find_vma(current->mm, address);

	return vma && vma->vm_start <= address ? vma : NULL;
}

struct file *pw_get_file_at(unsigned long address)
{
	struct vm_area_struct *vma;
	struct file *file = NULL;

	if (mmap_read_lock_killable(current->mm))
		return NULL;
	vma = pw_mapping_at(address);
	if (vma && vma->vm_file)
		file = get_file(vma->vm_file);
	mmap_read_unlock(current->mm);
	return file;
}

/*
 * A wait has a limit, because a lock's holder may be waiting for the caller.
 * "patience" is the time that is left for all waits.
 */
static bool pw_pause(ktime_t *patience)
{
	ktime_t start = ktime_get();

	if (*patience <= 0 || fatal_signal_pending(current))
		return false;
	usleep_range(100, 200);
	*patience -= ktime_get() - start;
	return true;
}

/*
 * Looks the address up as a page fault would, which waits for a migration and
 * maps a file's page again. FOLL_DUMP keeps it out of a hole in anonymous
 * memory. FOLL_FORCE gets it past PROT_NONE, and past a huge page that NUMA
 * balancing has made inaccessible.
 */
static enum pw_verdict pw_look_up(struct vm_area_struct *vma,
				  unsigned long address, struct page *old,
				  bool is_anonymous)
{
	struct page *page;
	long got = pw_get_user_page(address, FOLL_DUMP, &page);

	if (got == -EFAULT)
		got = pw_get_user_page(address, FOLL_DUMP | FOLL_FORCE, &page);
	if (got != 1)
		return got == -EFAULT ? PW_LOST : PW_MAYBE_LOST;
	put_page(page);
	if (page != old)
		return PW_LOST;
	if (is_anonymous && pw_write_copies(old) &&
	    (vma->vm_flags & VM_WRITE) &&
	    !pw_is_present(address, old, FOLL_WRITE))
		return PW_MAYBE_LOST;
	return PW_KEPT;
}

/* What one attempt to find a page has shown. */
struct pw_finding {
	enum pw_verdict verdict;
	enum {
		PW_FINAL,
		PW_FINAL_WITHOUT_EVENT, /* if none came during the attempt */
		PW_TRY_AGAIN,
	} standing;
};

/*
 * A fault would allocate a page where the program has discarded one. So only a
 * page that is still mapped somewhere, or still in its file, is looked up.
 *
 * A huge page looks like a hole during a migration that its pin will defeat. A
 * migration locks the page and raises an event, so a loss counts only if there
 * was neither.
 */
static struct pw_finding pw_look_up_if_held(struct vm_area_struct *vma,
					    unsigned long address,
					    struct page *old, pw_folio *folio,
					    const struct address_space *file)
{
	struct pw_finding finding = { PW_LOST, PW_TRY_AGAIN };

	if (folio_trylock(folio)) {
		bool held = file ? folio->mapping == file : folio_mapped(folio);

		folio_unlock(folio);
		if (!held)
			return (struct pw_finding){ PW_LOST, PW_FINAL };
		finding.standing = PW_FINAL_WITHOUT_EVENT;
	}
	finding.verdict = pw_look_up(vma, address, old, !file);
	if (finding.verdict == PW_KEPT)
		finding.standing = PW_FINAL;
	return finding;
}

/*
 * A truncation first unmaps the pages, and only then takes them out of the file.
 * It holds the inode's lock for both, so the look-up needs that lock too.
 *
 * write() waits for mmap_lock under the inode's lock, and hugetlbfs's mmap waits
 * for the inode's lock under mmap_lock. So no order is safe for waiting: the
 * second lock is only tried, and the caller pauses with neither.
 */
static struct pw_finding pw_try_to_find(unsigned long address, struct page *old,
					pw_folio *folio)
{
	struct pw_finding finding = { PW_MAYBE_LOST, PW_TRY_AGAIN };
	bool is_anonymous = folio_test_anon(folio);
	struct vm_area_struct *vma;

	if (mmap_read_lock_killable(current->mm))
		return finding;
	vma = pw_mapping_at(address);
	if (!vma || (!is_anonymous && !vma->vm_file)) {
		finding = (struct pw_finding){ PW_LOST, PW_FINAL };
	} else if (is_anonymous) {
		finding = pw_look_up_if_held(vma, address, old, folio, NULL);
	} else {
		struct address_space *file = vma->vm_file->f_mapping;

		if (inode_trylock_shared(file->host)) {
			finding = pw_look_up_if_held(vma, address, old, folio,
						     file);
			inode_unlock_shared(file->host);
		}
	}
	mmap_read_unlock(current->mm);
	return finding;
}

static enum pw_verdict pw_find(struct mmu_interval_notifier *notifier,
			       unsigned long address, struct page *old,
			       pw_folio *folio, ktime_t *patience)
{
	do {
		unsigned long sequence = mmu_interval_read_begin(notifier);
		struct pw_finding finding = pw_try_to_find(address, old, folio);

		/* The callback stores the sequence before the page tables change. */
		smp_rmb();
		if (finding.standing == PW_FINAL ||
		    (finding.standing == PW_FINAL_WITHOUT_EVENT &&
		     !mmu_interval_check_retry(notifier, sequence)))
			return finding.verdict;
	} while (pw_pause(patience));
	return PW_MAYBE_LOST;
}

/* A page that is kept is present afterwards, so that its loss gives an event. */
enum pw_verdict pw_compare_page(struct mmu_interval_notifier *notifier,
				unsigned long address, unsigned long record,
				ktime_t *patience)
{
	struct page *old = NULL;
	enum pw_verdict verdict;
	pw_folio *folio = NULL;

	if (record)
		old = pfn_to_online_page(record >> PW_FRAME_SHIFT);
	if (old)
		folio = pw_get_if_pinned(old);
	if (!folio)
		return PW_MAYBE_LOST;
	if (pw_is_present(address, old,
			  PW_WRITES_COPY_PINNED_PAGES ? FOLL_WRITE : 0))
		verdict = PW_KEPT;
	else
		verdict = pw_find(notifier, address, old, folio, patience);
	folio_put(folio);
	/* The pin may be that of the page's next owner. */
	if (verdict == PW_LOST && !(record & PW_WAS_PINNED))
		return PW_MAYBE_LOST;
	return verdict;
}
