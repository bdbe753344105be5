// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Counts the watches on each page of an address space, which is that page's
 * depth. The count is over all descriptors, because the kernel calls them all.
 */
#include <linux/hashtable.h>
#include <linux/sched.h>
#include <linux/slab.h>

#include "module.h"

struct pw_depths {
	struct hlist_node link;
	const struct mm_struct *mm;
	unsigned long descriptors;
	struct mutex lock; /* for the edges */
	struct rb_root edges;
};

static DEFINE_HASHTABLE(pw_all_depths, 8);
static DEFINE_MUTEX(pw_all_depths_lock); /* also for each "descriptors" */

/* The caller keeps the address space's structure until pw_put_depths(). */
struct pw_depths *pw_get_depths(const struct mm_struct *mm)
{
	struct pw_depths *fresh = kzalloc(sizeof(*fresh), GFP_KERNEL_ACCOUNT);
	struct pw_depths *depths;

	if (!fresh)
		return NULL;
	mutex_lock(&pw_all_depths_lock);
	hash_for_each_possible(pw_all_depths, depths, link, (unsigned long)mm)
	{
		if (depths->mm == mm)
			break;
	}
	if (!depths) {
		swap(depths, fresh);
		depths->mm = mm;
		mutex_init(&depths->lock);
		hash_add(pw_all_depths, &depths->link, (unsigned long)mm);
	}
	depths->descriptors++;
	mutex_unlock(&pw_all_depths_lock);
	kfree(fresh);
	return depths;
}

void pw_put_depths(struct pw_depths *depths)
{
	mutex_lock(&pw_all_depths_lock);
	if (!--depths->descriptors) {
		WARN_ON_ONCE(!RB_EMPTY_ROOT(&depths->edges));
		hash_del(&depths->link);
		kfree(depths);
	}
	mutex_unlock(&pw_all_depths_lock);
}

static struct pw_edge *pw_edge_of(struct rb_node *node)
{
	return rb_entry(node, struct pw_edge, node);
}

/* The new edge goes after its equals, and changes no depth yet. */
static void pw_insert_edge(struct pw_depths *depths, struct pw_edge *edge,
			   unsigned long key)
{
	struct rb_node **place = &depths->edges.rb_node;
	struct rb_node *parent = NULL;

	edge->key = key;
	edge->depth = 0;
	while (*place) {
		parent = *place;
		if (key < pw_edge_of(parent)->key) {
			place = &parent->rb_left;
		} else {
			edge->depth = pw_edge_of(parent)->depth;
			place = &parent->rb_right;
		}
	}
	rb_link_node(&edge->node, parent, place);
	rb_insert_color(&edge->node, &depths->edges);
}

/* Adds to each depth between the two edges, and returns the greatest. */
static long pw_deepen(struct pw_edges *edges, long step)
{
	struct pw_edge *edge = &edges->start;
	long greatest = 0;

	for (; edge != &edges->end; edge = pw_edge_of(rb_next(&edge->node))) {
		edge->depth += step;
		greatest = max(greatest, edge->depth);
		cond_resched();
	}
	return greatest;
}

/* Counts one more watch on the range, and returns the greatest depth in it. */
long pw_add_edges(struct pw_depths *depths, struct pw_edges *edges,
		  struct pw_range range)
{
	long greatest;

	mutex_lock(&depths->lock);
	/* At one address the ends come first, since neighbours share no page. */
	pw_insert_edge(depths, &edges->start, range.start + 1);
	pw_insert_edge(depths, &edges->end, range.end);
	greatest = pw_deepen(edges, 1);
	mutex_unlock(&depths->lock);
	return greatest;
}

void pw_remove_edges(struct pw_depths *depths, struct pw_edges *edges)
{
	mutex_lock(&depths->lock);
	pw_deepen(edges, -1);
	rb_erase(&edges->start.node, &depths->edges);
	rb_erase(&edges->end.node, &depths->edges);
	mutex_unlock(&depths->lock);
}
