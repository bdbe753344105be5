// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* /dev/pinwatch: tells a process when ranges of its own memory lose their pages. */
#include <linux/file.h>
#include <linux/fs.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/poll.h>
#include <linux/sched/mm.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "module.h"

#ifndef CONFIG_MMU_NOTIFIER
#error "pinwatch needs a kernel with CONFIG_MMU_NOTIFIER"
#endif

static int pw_open(struct inode *inode, struct file *file)
{
	struct pw_context *context;
	int error = -ENOMEM;

	if (!current->mm)
		return -EPERM;
	context = kzalloc(sizeof(*context), GFP_KERNEL_ACCOUNT);
	if (!context)
		return error;
	context->user = pw_get_user();
	if (!context->user)
		goto free_context;
	context->depths = pw_get_depths(current->mm);
	if (!context->depths)
		goto put_user;
	context->counter = pw_mapped_address(context, 0);
	if (IS_ERR(context->counter)) {
		error = PTR_ERR(context->counter);
		goto put_depths;
	}
	context->mm = current->mm;
	mmgrab(context->mm);
	xa_init_flags(&context->watches, XA_FLAGS_ALLOC | XA_FLAGS_ACCOUNT);
	init_waitqueue_head(&context->wait);
	spin_lock_init(&context->lock);
	INIT_LIST_HEAD(&context->queue);
	mutex_init(&context->reporting);
	context->patience = PW_PATIENCE;
	file->private_data = context;
	return nonseekable_open(inode, file);

put_depths:
	pw_put_depths(context->depths);
put_user:
	pw_put_user(context->user);
free_context:
	kfree(context);
	return error;
}

static int pw_release(struct inode *inode, struct file *file)
{
	struct pw_context *context = file->private_data;

	pw_unwatch_all(context);
	pw_free_marks(context);
	pw_put_depths(context->depths);
	pw_put_user(context->user);
	mmdrop(context->mm);
	kfree(context);
	return 0;
}

static __poll_t pw_poll(struct file *file, poll_table *table)
{
	struct pw_context *context = file->private_data;
	bool readable;

	if (current->mm != context->mm)
		return EPOLLERR;
	poll_wait(file, &context->wait, table);
	spin_lock(&context->lock);
	readable = !list_empty(&context->queue) || context->reported;
	spin_unlock(&context->lock);
	return readable ? EPOLLIN | EPOLLRDNORM : 0;
}

static int pw_reopen(const struct file *ours, unsigned long address)
{
	struct file *file = pw_get_file_at(address);
	int descriptor = -EINVAL;

	if (!file)
		return descriptor;
	if (file->f_op == ours->f_op &&
	    ((struct pw_context *)file->private_data)->mm == current->mm)
		descriptor = get_unused_fd_flags(O_CLOEXEC);
	if (descriptor < 0)
		fput(file);
	else
		fd_install(descriptor, file);
	return descriptor;
}

static long pw_ioctl(struct file *file, unsigned int command,
		     unsigned long argument)
{
	struct pw_context *context = file->private_data;
	void __user *theirs = (void __user *)argument;
	union {
		struct pw_watch_args watch;
		struct pw_record_args record;
		struct pw_next_args next;
	} args;
	int found;

	if (current->mm != context->mm)
		return -EPERM;
	switch (command) {
	case PW_GET_VERSION:
		return PW_VERSION;
	case PW_WATCH:
		if (copy_from_user(&args.watch, theirs, sizeof(args.watch)))
			return -EFAULT;
		return pw_watch(context, &args.watch);
	case PW_RECORD:
		if (copy_from_user(&args.record, theirs, sizeof(args.record)))
			return -EFAULT;
		return pw_record(context, &args.record);
	case PW_NEXT:
		/* The first write shows a bad pointer before a change is taken. */
		if (copy_from_user(&args.next, theirs, sizeof(args.next)) ||
		    copy_to_user(theirs, &args.next, sizeof(args.next)))
			return -EFAULT;
		found = pw_next(context, &args.next);
		if (found > 0 &&
		    copy_to_user(theirs, &args.next, sizeof(args.next)))
			return -EFAULT;
		return found;
	case PW_UNWATCH:
		return pw_unwatch(context, argument);
	case PW_REOPEN:
		return pw_reopen(file, argument);
	default:
		return -ENOTTY;
	}
}

static const struct file_operations pw_file_operations = {
	.owner = THIS_MODULE,
	.open = pw_open,
	.release = pw_release,
	.poll = pw_poll,
	.unlocked_ioctl = pw_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
	.mmap = pw_mmap,
};

static struct miscdevice pw_device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "pinwatch",
	.fops = &pw_file_operations,
	.mode = 0666,
};

static int __init pw_init(void)
{
	int error = pw_marks_init();

	if (error)
		return error;
	error = misc_register(&pw_device);
	if (error)
		pw_marks_exit();
	return error;
}
module_init(pw_init);

static void __exit pw_exit(void)
{
	misc_deregister(&pw_device);
	pw_marks_exit();
}
module_exit(pw_exit);

MODULE_DESCRIPTION("Tells a process when its pinned memory loses its pages");
MODULE_LICENSE("Dual MIT/GPL");
