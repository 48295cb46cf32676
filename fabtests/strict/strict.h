/*
 * The strict layer makes soft-RoCE behave like the card that $WEFT_STRICT names, and aborts a process that breaks
 * one of the card's rules. docs/testing.md lists the profiles and the rules. This is what a test sees of it.
 */
#pragma once
#include <infiniband/verbs.h>
#include <stdbool.h>

/* What this process has asked of the card. */
extern struct card_usage {
	long queue_pairs, registrations, cm_calls, path_queries;
	long immediates, bytes_read, bytes_written;
	long dropped;	       /* datagrams that the fabric would not have delivered */
	long reused_addresses; /* regions that a late write through a recycled rkey would reach */
	long most_receives;    /* that one queue has had posted */
	long longest_chain;    /* of sends in one call */
	long pinned, peak_pinned;
	long alive, peak_alive;	  /* reliable queue pairs */
	unsigned inline_size;	  /* of the latest reliable queue pair */
	unsigned vectors, levels; /* a bit for each completion vector and service level */
	bool classes[256];
} card_usage;

/* What goes wrong next. The numbers count down. */
extern volatile struct card_faults {
	int datagram_sends, creations, resolutions, requests;
	int chains; /* each is refused from its second request on */
	int doorbells; /* each chain of datagrams is queued, but its call fails and names no request */
	bool polls;
	bool hides_drains;    /* no event tells that a stopped queue pair has reached its last receive */
	bool slows_creations; /* each takes 20 ms, as with busy firmware */
	bool holds_dials;     /* rdma_connect waits, as siw's does for a host that is silent */
	bool moves_listeners; /* as when a bond fails over */
} card_faults;

/* Raises an asynchronous event on the first device, or on each of its queues that the event can be about. */
void raise_event(enum ibv_event_type type);
/* The access flags of each registration that covers the address, and'ed, or -1 if there is none. */
int access_at(const void *address);
/* How many queue pairs have written the program's memory with no read completed since. */
int unflushed_queue_pairs(void);
