/* What the parts of the strict layer share. */
#pragma once
#define _GNU_SOURCE
#include "strict.h"
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* profile.c */
enum fabric { ROCE, INFINIBAND, IWARP, EFA };
struct profile {
	const char *name;
	enum fabric fabric;
	uint32_t vendor, max_inline;
	bool has_immediates;
};
const struct profile *profile_of(const struct ibv_device *device);
bool has_option(const char *option);
bool has_option_for(const char *option, const struct ibv_device *device);
_Noreturn void broken_rule(const char *rule);
#define RULE(holds, rule) ((holds) ? (void)0 : broken_rule(rule))
bool strikes(volatile int *fault);

/* One lock guards all of the layer's state, until the end of the block. A thread may take it again. */
int lock(void);
void unlock(int *held);
#define LOCKED __attribute__((cleanup(unlock))) int held = lock()

/* Defines what weft gets when it looks up `name`, and `real_name` as the library's own. */
void add_wrapper(const char *name, void *wrapper, void *real);
#define WRAP(result, name, parameters)                           \
	static result(*real_##name) parameters;                  \
	static result wrap_##name parameters;                    \
	__attribute__((constructor)) static void add_##name(void) \
	{                                                        \
		add_wrapper(#name, wrap_##name, &real_##name);   \
	}                                                        \
	static result wrap_##name parameters

/* ports.c */
extern int lid_offset;
/* Checks a path and turns it into soft-RoCE's. Returns whether the fabric would deliver along it. */
bool translate(struct ibv_context *context, struct ibv_ah_attr *path, int *error);
bool is_deliverable(const struct ibv_ah *handle);

/* memory.c */
bool charge(long bytes); /* fails with ENOMEM past the limit on locked memory */
long whole_pages(long bytes);
int access_of(const struct ibv_pd *pd, uint32_t lkey);
bool is_on_device(const struct ibv_pd *pd, uint32_t lkey);
bool holds_a_ring(const struct ibv_pd *pd, uint32_t lkey);

/* events.c */
void take_over_events(struct ibv_context *context);
/* For a call that makes a queue, and so passes the context's descriptor to the kernel. */
void swap_descriptors(struct ibv_context *context);
#define WITH_OWN_DESCRIPTOR(context, call) \
	({ LOCKED; swap_descriptors(context); typeof(call) made = (call); swap_descriptors(context); made; })
void post_event(struct ibv_context *context, struct ibv_async_event event);
/* Before a queue is destroyed. Returns whether an event about it had not been read. */
bool withdraw_events(const void *queue);

/* queues.c has the queues' lives, and work.c what is posted to them. */
struct send {
	uint64_t wr_id, digest;
	struct ibv_sge source;
	enum ibv_wr_opcode opcode;
	bool is_watched; /* its source must not change */
	enum ibv_wc_status injected;
};
struct receives {
	size_t room, posted, taken;
	char **buffers; /* a ring */
};
struct srq {
	struct srq *next;
	struct ibv_srq *real;
	long bytes;
	int users;
	struct receives receives;
};
struct qp {
	struct qp *next;
	struct ibv_qp *real;
	uint32_t number, max_inline;
	struct cq *cq;
	struct srq *srq;
	long bytes;
	struct receives receives;
	struct send *sends;
	size_t send_room, send_count;
	bool is_srd, signals_all, is_connectable;
	bool is_limited;      /* a limited member of its partition */
	bool sends_stopped;   /* the SQE state */
	bool is_stopped;      /* the error state */
	bool is_at_last_entry; /* of its shared receive queue, and the event that says so has been read */
	bool is_drained;      /* its completion queue has been emptied since */
	bool must_listen;     /* an iWARP responder that has not been sent anything */
	bool is_unflushed;
};
struct cq {
	struct cq *next;
	struct ibv_cq *real;
	struct qp *qps;
	long bytes;
	size_t room, count;
	struct ibv_wc *entries; /* taken from soft-RoCE, and not yet by weft */
	bool is_broken;
};
extern struct cq *cqs;
extern struct srq *srqs;
struct cq *find_cq(const struct ibv_cq *real);
struct qp *find_qp(const struct ibv_qp *real);
struct srq *find_srq(const struct ibv_srq *real);
/* Around a call that makes a queue pair: the first says whether the card would, and the second takes the result. */
bool may_create(struct ibv_pd *pd, const struct ibv_qp_init_attr *attr);
struct ibv_qp *adopt(struct ibv_qp *real, const struct ibv_qp_init_attr *attr);
void forget(struct qp *qp); /* once it has been destroyed */

void take_over_work(struct ibv_context *context);
void discard_work(struct qp *qp);
bool is_named_by_work(const struct ibv_mr *mr);
