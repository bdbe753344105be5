/* SPDX-License-Identifier: MIT OR GPL-2.0-only */
/*
 * What differs between Linux 5.10 and the newest. Kbuild sets the PW_HAS_ names
 * from the kernel's headers, so that a distribution's backports count.
 */
#ifndef PINWATCH_KERNEL_COMPAT_H
#define PINWATCH_KERNEL_COMPAT_H

#include <linux/mm.h>
#include <linux/pagemap.h>

#ifdef PW_HAS_ANON_EXCLUSIVE
/* From Linux 5.19, a write to a write-protected page never copies a pinned one. */
#define PW_WRITES_COPY_PINNED_PAGES false
typedef struct folio pw_folio;
#else
#define PW_WRITES_COPY_PINNED_PAGES true
/* The head of a compound page stands for its folio. */
typedef struct page pw_folio;
#undef page_folio
#define page_folio(page) compound_head(page)
#define folio_try_get get_page_unless_zero
#define folio_put put_page
#define folio_maybe_dma_pinned page_maybe_dma_pinned
#define folio_mapped page_mapped
#define folio_test_anon PageAnon
#define folio_trylock trylock_page
#define folio_unlock unlock_page
#endif

/* Whether a write would copy this pinned page, if it is write-protected. */
static inline bool pw_write_copies(struct page *page)
{
#ifdef PW_HAS_HUGE_PAGE_REUSE
	/* Before Linux 5.18, it does not if one PMD is all that maps the page. */
	if (PageCompound(page) && compound_mapcount(page) == 1 &&
	    !PageDoubleMap(compound_head(page)))
		return false;
#endif
	return PW_WRITES_COPY_PINNED_PAGES;
}

/* The caller holds mmap_lock. The remote form ignores its protection keys. */
static inline long pw_get_user_page(unsigned long address, unsigned int flags,
				    struct page **page)
{
#ifdef PW_HAS_GUP_VMAS
	return get_user_pages_remote(current->mm, address, 1, flags, page, NULL,
				     NULL);
#else
	return get_user_pages_remote(current->mm, address, 1, flags, page,
				     NULL);
#endif
}

#endif
