/* Threads of one domain, each with an endpoint and a queue of its own. */
#include "harness.h"
#include <pthread.h>
#include <sched.h>

enum { LANES = 2 };

static struct lane {
	struct port port;
	fi_addr_t peers[MAX_RANKS];
	pthread_t thread;
} lanes[LANES];
static struct remote_buffer sums[2];

static void await_entries(struct lane *lane, size_t count)
{
	struct fi_cq_tagged_entry entry;
	while (count) {
		ssize_t got = fi_cq_read(lane->port.cq, &entry, 1);
		CHECK(got == 1 || got == -FI_EAGAIN);
		if (got == 1)
			count--;
		else
			sched_yield();
	}
}

static size_t rounds(void)
{
	return place == VERBS ? SIZED(40, 1000) : SIZED(1000, 20000);
}

/* Messages of every protocol, regions that come and go, and sums that all threads add to. */
static void *exchange(void *argument)
{
	const size_t lengths[] = { 8, 3 * KIB, 20 * KIB, 200 * KIB };
	struct lane *lane = argument;
	struct fid_ep *ep = lane->port.ep;
	char *out = malloc(200 * KIB), *in = malloc(200 * KIB);
	uint64_t one = 1, earlier;
	EACH(i, rounds()) {
		size_t len = lengths[i % COUNT(lengths)], seed = i * LANES + (lane - lanes);
		struct fid_mr *mr;
		OK(fi_mr_reg(net.domain, out, len, FI_SEND, 0, 1000 + seed, 0, &mr, NULL));
		OK(fi_trecv(ep, in, len, NULL, ANY, seed, 0, NULL));
		OK(fi_tsend(ep, fill(out, len, seed), len, fi_mr_desc(mr), lane->peers[!rank], seed, NULL));
		OK(fi_fetch_atomic(ep, &one, 1, NULL, &earlier, NULL, lane->peers[!rank], sums[!rank].address, sums[!rank].key, FI_UINT64, FI_SUM, NULL));
		await_entries(lane, 3);
		VERIFY(in, len, seed);
		OK(fi_close(&mr->fid));
	}
	free(out), free(in);
	return NULL;
}

static void in_lanes(enum fi_threading threading)
{
	uint64_t sum = 0;
	open_port(&net, (struct wants){ .threading = threading, .provider_keys = true });
	EQUAL(net.info->domain_attr->threading, threading);
	expose(&sum, sizeof sum, sums);
	EACH(i, LANES) {
		struct port *port = &lanes[i].port;
		*port = net;
		OK(fi_cq_open(net.domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_TAGGED }, &port->cq, NULL));
		own(&port->cq->fid);
		port->ep = open_endpoint(port);
		own(&port->ep->fid);
		introduce(port->ep, lanes[i].peers);
	}
	EACH(i, LANES)
		OK(pthread_create(&lanes[i].thread, NULL, exchange, &lanes[i]));
	EACH(i, LANES)
		OK(pthread_join(lanes[i].thread, NULL));
	barrier();
	close_port(&net);
	EQUAL(sum, LANES * rounds());
}
CASE(threads_have_endpoints_of_their_own, .also = THREAD_SAFE) { in_lanes(as_mpi ? FI_THREAD_COMPLETION : FI_THREAD_SAFE); }
