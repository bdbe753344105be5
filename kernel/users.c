// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Limits what one user can have of the module, over all their processes. */
#include <linux/cred.h>
#include <linux/moduleparam.h>
#include <linux/slab.h>
#include <linux/user_namespace.h>

#include "module.h"

static unsigned int max_user_watches = 1U << 20;
module_param(max_user_watches, uint, 0644);
MODULE_PARM_DESC(max_user_watches, "The most watches of one user");

static unsigned int max_user_stacked_watches = 4096;
module_param(max_user_stacked_watches, uint, 0644);
MODULE_PARM_DESC(max_user_stacked_watches,
		 "The most watches of one user on pages that have 64 already");

static unsigned long max_user_bytes;
module_param(max_user_bytes, ulong, 0644);
MODULE_PARM_DESC(max_user_bytes,
		 "The most kernel memory of one user (0: 1/32 of RAM)");

struct pw_user {
	struct list_head link;
	kuid_t uid;
	unsigned long descriptors;
	atomic_long_t watches;
	atomic_long_t stacked_watches;
	atomic_long_t bytes;
};

static LIST_HEAD(pw_users);
static DEFINE_MUTEX(pw_users_lock); /* for the list and each "descriptors" */

/*
 * A user with subordinate uids can be any of them in a user namespace. So all
 * within the outermost namespace count as the user who made it. A container that
 * root has made counts as its own uid 0, so that it cannot use up the limits of
 * other containers.
 */
static kuid_t pw_accountable_uid(void)
{
	struct user_namespace *outermost = current_user_ns();
	kuid_t its_root;

	if (!outermost->parent)
		return current_uid();
	while (outermost->parent->parent)
		outermost = outermost->parent;
	its_root = make_kuid(outermost, 0);
	if (uid_eq(outermost->owner, GLOBAL_ROOT_UID) && uid_valid(its_root))
		return its_root;
	return outermost->owner;
}

struct pw_user *pw_get_user(void)
{
	kuid_t uid = pw_accountable_uid();
	struct pw_user *user;

	mutex_lock(&pw_users_lock);
	list_for_each_entry(user, &pw_users, link) {
		if (uid_eq(user->uid, uid))
			goto found;
	}
	user = kzalloc(sizeof(*user), GFP_KERNEL_ACCOUNT);
	if (!user)
		goto unlock;
	user->uid = uid;
	list_add(&user->link, &pw_users);
found:
	user->descriptors++;
unlock:
	mutex_unlock(&pw_users_lock);
	return user;
}

void pw_put_user(struct pw_user *user)
{
	mutex_lock(&pw_users_lock);
	if (!--user->descriptors) {
		WARN_ON_ONCE(atomic_long_read(&user->watches) ||
			     atomic_long_read(&user->stacked_watches) ||
			     atomic_long_read(&user->bytes));
		list_del(&user->link);
		kfree(user);
	}
	mutex_unlock(&pw_users_lock);
}

/* A request that does not fit never counts, or it could make another fail. */
static bool pw_add_within(atomic_long_t *count, unsigned long amount,
			  unsigned long limit)
{
	long old = atomic_long_read(count);

	do {
		if (amount && old + amount > limit)
			return false;
	} while (!atomic_long_try_cmpxchg(count, &old, old + amount));
	return true;
}

bool pw_charge(struct pw_user *user, unsigned long watches, size_t bytes)
{
	unsigned long max_bytes = READ_ONCE(max_user_bytes);

	if (!max_bytes)
		max_bytes = totalram_pages() / 32 * PAGE_SIZE;
	if (!pw_add_within(&user->bytes, bytes, max_bytes))
		return false;
	if (pw_add_within(&user->watches, watches, READ_ONCE(max_user_watches)))
		return true;
	atomic_long_sub(bytes, &user->bytes);
	return false;
}

void pw_uncharge(struct pw_user *user, unsigned long watches, size_t bytes)
{
	atomic_long_sub(watches, &user->watches);
	atomic_long_sub(bytes, &user->bytes);
}

bool pw_charge_stacked(struct pw_user *user)
{
	return pw_add_within(&user->stacked_watches, 1,
			     READ_ONCE(max_user_stacked_watches));
}

void pw_uncharge_stacked(struct pw_user *user)
{
	atomic_long_dec(&user->stacked_watches);
}
