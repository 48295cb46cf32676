/* Setting up endpoints of any RDM provider, and the calls that the benchmarks share. */
#pragma once
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_collective.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#define NAME_LEN 256

struct side {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_eq *eq;
	struct fid_ep *ep;
	/* Set before open_side: the format of addresses, a threading model other than FI_THREAD_DOMAIN, and whether to bind
	 * a counter and to bind the queue selectively. */
	uint32_t addr_format;
	enum fi_threading threading;
	int counts, selective;
	struct fid_cntr *cntr;
	char name[NAME_LEN];
	/* Completions that have been read and not yet waited for, of receives and of the rest. */
	long received, done;
};

static inline long must(long result, const char *call)
{
	if (result < 0) {
		fprintf(stderr, "%s: %s\n", call, fi_strerror(-result));
		exit(1);
	}
	return result;
}

#define MUST(call) must(call, #call)
#define EXPECT(condition) must((condition) ? 0 : -FI_EIO, #condition)

static inline double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec * 1e-9;
}

static inline void poll_once(struct side *side)
{
	struct fi_cq_tagged_entry entries[64];
	long count = fi_cq_read(side->cq, entries, 64);

	if (count == -FI_EAVAIL) {
		struct fi_cq_err_entry error = { 0 };

		fi_cq_readerr(side->cq, &error, 0);
		must(-error.err, "a completion");
	}
	for (long i = 0; i < count; i++)
		++*(entries[i].flags & (FI_RECV | FI_REMOTE_WRITE) ? &side->received : &side->done);
}

static inline void await(struct side *side, long *counter, long count)
{
	while (*counter < count)
		poll_once(side);
	*counter -= count;
}

#define POST(side, call) do { \
	long result_; \
	while ((result_ = (call)) == -FI_EAGAIN) \
		poll_once(side); \
	must(result_, #call); \
} while (0)

/* The provider comes from FI_PROVIDER. A side that has a domain already keeps it. */
static inline void open_side(struct side *side, uint64_t caps)
{
	struct fi_cq_attr cq = { .format = FI_CQ_FORMAT_TAGGED, .size = 4096 };
	struct fi_av_attr av = { .type = FI_AV_TABLE, .count = 16 };
	struct fi_eq_attr eq = { 0 };
	size_t len = NAME_LEN;

	if (!side->domain) {
		struct fi_info *hints = fi_allocinfo();

		hints->caps = caps;
		hints->addr_format = side->addr_format;
		hints->mode = FI_CONTEXT | FI_CONTEXT2;
		hints->ep_attr->type = FI_EP_RDM;
		hints->domain_attr->threading = side->threading ? side->threading : FI_THREAD_DOMAIN;
		hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
		MUST(fi_getinfo(fi_version(), NULL, NULL, 0, hints, &side->info));
		MUST(fi_fabric(side->info->fabric_attr, &side->fabric, NULL));
		MUST(fi_domain(side->fabric, side->info, &side->domain, NULL));
	}
	MUST(fi_av_open(side->domain, &av, &side->av, NULL));
	MUST(fi_cq_open(side->domain, &cq, &side->cq, NULL));
	MUST(fi_endpoint(side->domain, side->info, &side->ep, NULL));
	MUST(fi_ep_bind(side->ep, &side->av->fid, 0));
	MUST(fi_ep_bind(side->ep, &side->cq->fid, FI_TRANSMIT | FI_RECV | (side->selective ? FI_SELECTIVE_COMPLETION : 0)));
	if (caps & FI_COLLECTIVE) {
		MUST(fi_eq_open(side->fabric, &eq, &side->eq, NULL));
		MUST(fi_ep_bind(side->ep, &side->eq->fid, 0));
	}
	if (side->counts) {
		MUST(fi_cntr_open(side->domain, &(struct fi_cntr_attr){ 0 }, &side->cntr, NULL));
		MUST(fi_ep_bind(side->ep, &side->cntr->fid, FI_SEND | FI_RECV));
	}
	MUST(fi_enable(side->ep));
	MUST(fi_getname(&side->ep->fid, side->name, &len));
}

static inline fi_addr_t insert(struct side *side, const char *name)
{
	fi_addr_t address;

	EXPECT(fi_av_insert(side->av, name, 1, &address, 0, NULL) == 1);
	return address;
}

static inline struct fid_mr *region(struct side *side, void *memory, size_t len)
{
	uint64_t access = FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
	static uint64_t key;
	struct fid_mr *mr;

	MUST(fi_mr_reg(side->domain, memory, len, access, 0, ++key, 0, &mr, NULL));
	return mr;
}
