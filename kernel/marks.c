// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* The pages that hold the counter and the marks, and the mapping that shows them. */
#include <linux/fs.h>
#include <linux/gfp.h>

#include "module.h"

/*
 * What the child of a fork sees in place of its parent's pages. fork copies no
 * page table of a mapping that has only these pages, so the child faults.
 */
static struct page *pw_blank_page;

int __init pw_marks_init(void)
{
	pw_blank_page = alloc_page(GFP_KERNEL | __GFP_ZERO);
	return pw_blank_page ? 0 : -ENOMEM;
}

void pw_marks_exit(void)
{
	put_page(pw_blank_page);
}

/* It takes no lock, because a page fault inside PW_NEXT may come here. */
static struct page *pw_marks_page(struct pw_context *context, pgoff_t index)
{
	/* Pairs with the cmpxchg() below. */
	struct page *page = smp_load_acquire(&context->pages[index]);
	struct page *other;

	if (page)
		return page;
	if (!pw_charge(context->user, 0, PAGE_SIZE))
		return ERR_PTR(-ENOSPC);
	page = alloc_page(GFP_KERNEL_ACCOUNT | __GFP_ZERO);
	other = page ? cmpxchg(&context->pages[index], NULL, page) :
		       ERR_PTR(-ENOMEM);
	if (!other)
		return page;
	if (page)
		put_page(page);
	pw_uncharge(context->user, 0, PAGE_SIZE);
	return other;
}

/* The kernel's address of a byte of the mapping, or an error pointer. */
void *pw_mapped_address(struct pw_context *context, unsigned long offset)
{
	struct page *page = pw_marks_page(context, offset >> PAGE_SHIFT);

	if (IS_ERR(page))
		return ERR_CAST(page);
	return page_address(page) + offset_in_page(offset);
}

void pw_free_marks(struct pw_context *context)
{
	size_t index;

	for (index = 0; index < ARRAY_SIZE(context->pages); index++) {
		if (!context->pages[index])
			continue;
		put_page(context->pages[index]);
		pw_uncharge(context->user, 0, PAGE_SIZE);
	}
}

static vm_fault_t pw_fault(struct vm_fault *fault)
{
	struct pw_context *context = fault->vma->vm_file->private_data;
	struct page *page = pw_blank_page;

	if (fault->pgoff >= ARRAY_SIZE(context->pages))
		return VM_FAULT_SIGBUS;
	if (fault->vma->vm_mm == context->mm)
		page = pw_marks_page(context, fault->pgoff);
	if (IS_ERR(page))
		return vmf_error(PTR_ERR(page));
	get_page(page);
	fault->page = page;
	return 0;
}

static const struct vm_operations_struct pw_vm_operations = {
	.fault = pw_fault,
};

int pw_mmap(struct file *file, struct vm_area_struct *vma)
{
	const struct pw_context *context = file->private_data;

	if (vma->vm_mm != context->mm || (vma->vm_flags & VM_WRITE))
		return -EPERM;
	if (vma->vm_pgoff || vma->vm_end - vma->vm_start > PW_MAP_BYTES)
		return -EINVAL;
#ifdef PW_HAS_VM_FLAGS_MOD
	vm_flags_mod(vma, VM_DONTEXPAND | VM_DONTDUMP, VM_MAYWRITE);
#else
	vma->vm_flags |= VM_DONTEXPAND | VM_DONTDUMP;
	vma->vm_flags &= ~VM_MAYWRITE;
#endif
	vma->vm_ops = &pw_vm_operations;
	return 0;
}
