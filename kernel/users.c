// SPDX-License-Identifier: MIT OR GPL-2.0-only
/* Limits what one user can have of the module, over all their processes. */
#include <linux/cred.h>
#include <linux/moduleparam.h>
#include <linux/slab.h>

#include "module.h"

static unsigned int max_user_watches = 1U << 20;
module_param(max_user_watches, uint, 0644);
MODULE_PARM_DESC(max_user_watches, "The most watches of one user");

static unsigned long max_user_bytes;
module_param(max_user_bytes, ulong, 0644);
MODULE_PARM_DESC(max_user_bytes,
		 "The most kernel memory of one user (0: 1/32 of RAM)");

struct pw_user {
	struct list_head link;
	kuid_t uid;
	unsigned long descriptors;
	atomic_long_t watches;
	atomic_long_t bytes;
};

static LIST_HEAD(pw_users);
static DEFINE_MUTEX(pw_users_lock); /* for the list and each "descriptors" */

struct pw_user *pw_get_user(void)
{
	struct pw_user *user;

	mutex_lock(&pw_users_lock);
	list_for_each_entry(user, &pw_users, link) {
		if (uid_eq(user->uid, current_uid()))
			goto found;
	}
	user = kzalloc(sizeof(*user), GFP_KERNEL_ACCOUNT);
	if (!user)
		goto unlock;
	user->uid = current_uid();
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
