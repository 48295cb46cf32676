/* Threads of one domain, each with an endpoint or a pair of contexts, and a queue, of its own. */
#include "harness.h"
#include <pthread.h>
#include <sched.h>

enum { LANES = 2 };

static struct lane {
	struct port port;
	struct fid_ep *rx;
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
		OK(fi_trecv(lane->rx, in, len, NULL, lane->peers[!rank], seed, 0, NULL));
		OK(fi_tsend(ep, fill(out, len, seed), len, fi_mr_desc(mr), lane->peers[!rank], seed, NULL));
		OK(fi_fetch_atomic(ep, &one, 1, NULL, &earlier, NULL, lane->peers[!rank], sums[!rank].address, sums[!rank].key, FI_UINT64, FI_SUM, NULL));
		await_entries(lane, 3);
		VERIFY(in, len, seed);
		OK(fi_close(&mr->fid));
	}
	free(out), free(in);
	return NULL;
}

static void open_endpoints(enum fi_threading threading)
{
	open_port(&net, (struct wants){ .threading = threading, .provider_keys = true });
	EACH(i, LANES) {
		struct port *port = &lanes[i].port;
		*port = net;
		OK(fi_cq_open(net.domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_TAGGED }, &port->cq, NULL));
		own(&port->cq->fid);
		lanes[i].rx = port->ep = open_endpoint(port);
		own(&port->ep->fid);
		introduce(port->ep, lanes[i].peers);
	}
}

/* As Open MPI does, it hands out its name before it has any context. */
static void open_contexts(enum fi_threading threading)
{
	open_domain(&net, (struct wants){ .caps = FI_NAMED_RX_CTX, .contexts = LANES, .threading = threading, .provider_keys = true });
	OK(fi_scalable_ep(net.domain, net.info, &net.ep, NULL) || fi_scalable_ep_bind(net.ep, &net.av->fid, 0) || fi_enable(net.ep));
	introduce(net.ep, peers);
	EACH(i, LANES) {
		struct port *port = &lanes[i].port;
		OK(fi_cq_open(net.domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_TAGGED }, &port->cq, NULL));
		OK(fi_tx_context(net.ep, i, NULL, &port->ep, NULL) || fi_rx_context(net.ep, i, NULL, &lanes[i].rx, NULL));
		OK(fi_ep_bind(port->ep, &port->cq->fid, FI_TRANSMIT) || fi_ep_bind(lanes[i].rx, &port->cq->fid, FI_RECV));
		OK(fi_enable(port->ep) || fi_enable(lanes[i].rx));
		own(&port->cq->fid), own(&port->ep->fid), own(&lanes[i].rx->fid);
		lanes[i].peers[!rank] = fi_rx_addr(peers[!rank], i, 4);
	}
}

static void in_lanes(void (*open)(enum fi_threading))
{
	enum fi_threading threading = as_mpi ? FI_THREAD_COMPLETION : FI_THREAD_SAFE;
	uint64_t sum = 0;
	open(threading);
	EQUAL(net.info->domain_attr->threading, threading);
	expose(&sum, sizeof sum, sums);
	EACH(i, LANES)
		OK(pthread_create(&lanes[i].thread, NULL, exchange, &lanes[i]));
	EACH(i, LANES)
		OK(pthread_join(lanes[i].thread, NULL));
	barrier();
	close_port(&net);
	EQUAL(sum, LANES * rounds());
}
CASE(threads_have_endpoints_of_their_own, .also = THREAD_SAFE) { in_lanes(open_endpoints); }

/* A report is a worker's, and so a lock's. */
static void each_lane_had_a_worker(void)
{
	shell("test $(grep -l '\"messages_sent\":[1-9]' %s/stats/*.json | wc -l) = %d", folder, 2 * LANES);
}
CASE(threads_have_contexts_of_their_own, .also = CAP_1 | DEVICES, .after = each_lane_had_a_worker) { in_lanes(open_contexts); }
