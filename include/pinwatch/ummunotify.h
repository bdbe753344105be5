/* The interface of /dev/ummunotify, which libpinwatch-ummunotify.so provides with no driver.
 *
 * read() gives events, and ends each run of them with one of type LAST. mmap() of one read-only
 * page gives a 64-bit counter: while that equals the last event's, nothing has changed. poll() and
 * SIGIO tell of an unread event. */
#ifndef PINWATCH_UMMUNOTIFY_H
#define PINWATCH_UMMUNOTIFY_H

#include <linux/ioctl.h>
#include <linux/types.h>

/* The range is half-open. Regions may overlap. */
struct ummunotify_register_ioctl {
  __u64 start;
  __u64 end;
  __u64 user_cookie;
  __u32 flags;
  __u32 reserved;
};

#define UMMUNOTIFY_MAGIC 'U'
/* There is no optional feature, so the mask comes back as 0. */
#define UMMUNOTIFY_EXCHANGE_FEATURES _IOWR(UMMUNOTIFY_MAGIC, 1, __u32)
/* EINVAL: the cookie is in use. */
#define UMMUNOTIFY_REGISTER_REGION _IOW(UMMUNOTIFY_MAGIC, 2, struct ummunotify_register_ioctl)
/* Takes a pointer to the cookie. EINVAL: there is no such cookie. */
#define UMMUNOTIFY_UNREGISTER_REGION _IOW(UMMUNOTIFY_MAGIC, 3, __u64)

enum { UMMUNOTIFY_EVENT_TYPE_INVAL = 0, UMMUNOTIFY_EVENT_TYPE_LAST = 1 };

/* Only the hinted bytes have changed. A second change before the event is read clears it. */
enum { UMMUNOTIFY_EVENT_FLAG_HINT = 1 };

struct ummunotify_event {
  __u32 type;
  __u32 flags;
  __u64 hint_start;
  __u64 hint_end;
  __u64 user_cookie_counter; /* a region's cookie, or in the last event the counter */
};

#endif
