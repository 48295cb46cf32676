/* Triggered operations, aliases, scalable endpoints and shared contexts. */
#include "harness.h"
#include <sched.h>

CASE(trigger_in_threshold_order)
{
	JOIN(.caps = FI_TRIGGER);
	struct fid_cntr *cntr = open_counter();
	struct fid_ep *alias = NULL;
	struct op ops[3] = { 0 };
	uint64_t values[] = { 3, 1, 2 }, got;
	OK(fi_ep_alias(net.ep, &alias, FI_TRANSMIT | FI_TRIGGER));
	own(&alias->fid);
	EQUAL(fi_close(&net.ep->fid), -FI_EBUSY);
	EACH(i, 3) {
		struct iovec part = { &values[i], 8 };
		ops[i].context.event_type = FI_TRIGGER_THRESHOLD;
		ops[i].context.trigger.threshold = (struct fi_trigger_threshold){ cntr, values[i] };
		OK(i ? fi_send(alias, &values[i], 8, NULL, peers[!rank], &ops[i]) :
		       fi_sendmsg(net.ep, &(struct fi_msg){ &part, NULL, 1, peers[!rank], &ops[i], 0 }, FI_TRIGGER));
	}
	struct op first = { 0 };
	POST(fi_recv(net.ep, &got, 8, NULL, ANY, &first));
	idle(0.1);
	CHECK(!first.done);
	barrier();
	OK(fi_cntr_add(cntr, 3));
	FINISH(&first);
	EACH(i, 3) {
		if (i)
			RUN(fi_recv(net.ep, &got, 8, NULL, ANY, &op));
		EQUAL(got, i + 1);
		FINISH(&ops[i]);
	}
}

/* Rank 1 returns a message while it sits in barrier(). */
CASE(trigger_deferred_work_needs_no_polling)
{
	static char data[5000];
	static struct op receive;
	JOIN(.caps = FI_TRIGGER, .counters = true);
	if (rank == 0) {
		barrier();
		send_checked(peers[1], sizeof data, 4);
		receive_checked(peers[1], sizeof data, 4);
		barrier();
		return;
	}
	struct iovec part = { data, sizeof data };
	struct fi_op_tagged reply = { net.ep, { &part, NULL, 1, peers[0], 4, 0, NULL, 0 }, 0 };
	struct fi_deferred_work work = { .threshold = 1, .triggering_cntr = net.counters[RECEIVED], .completion_cntr = open_counter(),
					 .op_type = FI_OP_TSEND, .op.tagged = &reply };
	OK(fi_control(&net.domain->fid, FI_QUEUE_WORK, &work));
	POST(fi_trecv(net.ep, data, sizeof data, NULL, ANY, 4, 0, &receive));
	barrier();
	barrier();
	OK(fi_cntr_wait(work.completion_cntr, 1, -1));
}

CASE(trigger_deferred_work_counts_on_the_endpoint_if_it_reports)
{
	static char data[100];
	struct iovec part = { fill(data, sizeof data, 5), sizeof data };
	struct op reported = { 0 };
	JOIN(.caps = FI_TRIGGER, .counters = true);
	struct fi_op_tagged sends[] = { { net.ep, { &part, NULL, 1, peers[!rank], 5, 0, NULL, 0 }, 0 },
					{ net.ep, { &part, NULL, 1, peers[!rank], 5, 0, &reported, 0 }, FI_COMPLETION } };
	struct fi_deferred_work works[2];
	EACH(i, 2) {
		works[i] = (struct fi_deferred_work){ .triggering_cntr = net.counters[READ], .op_type = FI_OP_TSEND, .op.tagged = &sends[i] };
		OK(fi_control(&net.domain->fid, FI_QUEUE_WORK, &works[i]));
		receive_checked(ANY, sizeof data, 5);
	}
	FINISH(&reported);
	CHECK(fi_cntr_read(net.counters[SENT]) == 1 && !notice_count);
}

CASE(trigger_counter_closed_under_deferred_work_passes_nothing_on)
{
	static char in[100];
	struct iovec part = { in, sizeof in };
	struct op op = { 0 };
	struct fid_cntr *closed;
	JOIN(.caps = FI_TRIGGER);
	struct fi_op_tagged receive = { net.ep, { &part, NULL, 1, ANY, 6, 0, &op, 0 }, FI_COMPLETION };
	struct fi_deferred_work work = { .triggering_cntr = open_counter(), .op_type = FI_OP_TRECV, .op.tagged = &receive };
	OK(fi_cntr_open(net.domain, &(struct fi_cntr_attr){ 0 }, &closed, NULL));
	work.completion_cntr = closed;
	OK(fi_control(&net.domain->fid, FI_QUEUE_WORK, &work));
	OK(fi_close(&closed->fid));
	struct fid_cntr *successor = open_counter();
	barrier();
	send_checked(peers[!rank], sizeof in, 6);
	FINISH(&op);
	VERIFY(in, sizeof in, 6);
	EQUAL(fi_cntr_read(successor), 0);
}

CASE(trigger_receive_needs_no_output_but_its_own_counter)
{
	static char in[100];
	struct iovec part = { in, sizeof in };
	struct fid_ep *ep;
	fi_addr_t others[2];
	JOIN(.caps = FI_TRIGGER);
	struct fi_deferred_work work = { .triggering_cntr = open_counter(), .completion_cntr = open_counter(), .op_type = FI_OP_TRECV };
	OK(fi_endpoint(net.domain, net.info, &ep, NULL));
	own(&ep->fid);
	OK(fi_ep_bind(ep, &net.av->fid, 0) || fi_ep_bind(ep, &net.cq->fid, FI_TRANSMIT) || fi_enable(ep));
	introduce(ep, others);
	EQUAL(fi_trecv(ep, in, sizeof in, NULL, ANY, 6, 0, NULL), -FI_ENOCQ);
	work.op.tagged = &(struct fi_op_tagged){ ep, { &part, NULL, 1, ANY, 6, 0, NULL, 0 }, 0 };
	OK(fi_control(&net.domain->fid, FI_QUEUE_WORK, &work));
	send_checked(others[!rank], sizeof in, 6);
	OK(fi_cntr_wait(work.completion_cntr, 1, -1));
	VERIFY(in, sizeof in, 6);
	barrier();
}

CASE(context_scalable_endpoint, .also = CAP_1)
{
	enum { CONTEXTS = 3 };
	struct fid_ep *tx[CONTEXTS], *rx[CONTEXTS];
	open_domain(&net, (struct wants){ .caps = FI_NAMED_RX_CTX, .contexts = CONTEXTS });
	OK(fi_scalable_ep(net.domain, net.info, &net.ep, NULL));
	OK(fi_scalable_ep_bind(net.ep, &net.av->fid, 0));
	EACH(i, CONTEXTS) {
		struct fi_tx_attr sending = { 0 };
		struct fi_rx_attr receiving = { 0 };
		OK(fi_tx_context(net.ep, i, i ? NULL : &sending, &tx[i], NULL));
		OK(fi_rx_context(net.ep, i, i ? NULL : &receiving, &rx[i], NULL));
		/* Attributes that are passed in come back with what the context has. */
		CHECK(i || (sending.size >= net.info->tx_attr->size && sending.inject_size == net.info->tx_attr->inject_size));
		CHECK(i || (receiving.size >= net.info->rx_attr->size && receiving.iov_limit >= net.info->rx_attr->iov_limit));
		OK(fi_ep_bind(tx[i], &net.cq->fid, FI_TRANSMIT) || fi_ep_bind(rx[i], &net.cq->fid, FI_RECV));
		OK(fi_enable(tx[i]) || fi_enable(rx[i]));
		own(&tx[i]->fid), own(&rx[i]->fid);
	}
	OK(fi_enable(net.ep));
	introduce(net.ep, peers);
	struct op sends[CONTEXTS] = { 0 };
	static char data[60000];
	EACH(i, CONTEXTS)
		POST(fi_send(tx[(i + 1) % CONTEXTS], pattern(30000 * i + 8 * !i, i), 30000 * i + 8 * !i, NULL, fi_rx_addr(peers[!rank], i, 4), &sends[i]));
	for (size_t i = CONTEXTS; i--;) {
		RUN(fi_recv(rx[i], data, sizeof data, NULL, ANY, &op));
		VERIFY(data, 30000 * i + 8 * !i, i);
	}
	EACH(i, CONTEXTS)
		FINISH(&sends[i]);
}

CASE(context_shared_by_endpoints, .also = CAP_1)
{
	struct fid_stx *tx;
	struct fid_ep *rx, *endpoints[2];
	fi_addr_t addresses[2][MAX_RANKS];
	static char data[50000];
	open_domain(&net, (struct wants){ .contexts = FI_SHARED_CONTEXT });
	OK(fi_stx_context(net.domain, NULL, &tx, NULL));
	OK(fi_srx_context(net.domain, NULL, &rx, NULL));
	own(&tx->fid), own(&rx->fid);
	EACH(i, 2) {
		OK(fi_endpoint(net.domain, net.info, &endpoints[i], NULL));
		struct fid_ep *ep = endpoints[i];
		OK(fi_ep_bind(ep, &tx->fid, 0) || fi_ep_bind(ep, &rx->fid, 0) || fi_ep_bind(ep, &net.av->fid, 0));
		OK(fi_ep_bind(ep, &net.cq->fid, FI_TRANSMIT | FI_RECV) || fi_enable(ep));
		own(&ep->fid);
		introduce(ep, addresses[i]);
	}
	EQUAL(fi_close(&tx->fid), -FI_EBUSY);
	EQUAL(fi_close(&rx->fid), -FI_EBUSY);
	EACH(i, 8) {
		struct op send = { 0 };
		size_t len = i < 4 ? 100 : sizeof data;
		POST(fi_tsend(endpoints[i % 2], pattern(len, i), len, NULL, addresses[i / 2 % 2][!rank], i, &send));
		RUN(fi_trecv(rx, data, sizeof data, NULL, ANY, i, 0, &op));
		VERIFY(data, len, i);
		FINISH(&send);
	}
}

enum { MOST_CONTEXTS = 18, CONTEXT_BITS = 5 };
static struct fid_ep *senders[MOST_CONTEXTS], *receivers[MOST_CONTEXTS];

/* A count of 0 gives a plain endpoint. */
static size_t join_with_contexts(size_t count, uint64_t caps)
{
	struct fi_info *hints = hints_for((struct wants){ .caps = FI_NAMED_RX_CTX | FI_SOURCE | caps, .contexts = count }), *info;
	OK(fi_getinfo(API, NULL, NULL, 0, hints, &info));
	open_domain_as(&net, info, (struct fi_av_attr){ .rx_ctx_bits = CONTEXT_BITS }, (struct fi_cq_attr){ .format = FI_CQ_FORMAT_TAGGED });
	if (count)
		OK(fi_scalable_ep(net.domain, info, &net.ep, NULL) || fi_scalable_ep_bind(net.ep, &net.av->fid, 0) || fi_enable(net.ep));
	else
		senders[0] = receivers[0] = net.ep = open_endpoint(&net);
	EACH(i, count) {
		OK(fi_tx_context(net.ep, i, NULL, &senders[i], NULL) || fi_rx_context(net.ep, i, NULL, &receivers[i], NULL));
		OK(fi_ep_bind(senders[i], &net.cq->fid, FI_TRANSMIT) || fi_ep_bind(receivers[i], &net.cq->fid, FI_RECV));
		OK(fi_enable(senders[i]) || fi_enable(receivers[i]));
		own(&senders[i]->fid), own(&receivers[i]->fid);
	}
	introduce(net.ep, peers);
	return count ?: 1;
}

/* The last transmit context of each rank reaches every receive context of the others. */
CASE(context_counts_may_differ_between_peers, .ranks = 3, .also = DEVICES)
{
	const size_t counts[] = { 0, 2, place == VERBS ? 3 : MOST_CONTEXTS };
	static struct op sends[3][MOST_CONTEXTS][2];
	size_t mine = join_with_contexts(counts[rank], 0);
	EACH(to, ranks) EACH(i, to == (size_t)rank ? 0 : counts[to] ?: 1) EACH(turn, 2)
		POST(fi_tsend(senders[mine - 1], pattern(100, rank << 16 | i << 8 | turn), 100, NULL, fi_rx_addr(peers[to], i, CONTEXT_BITS), 1, &sends[to][i][turn]));
	/* The first of each pair is taken by its source's name, and the second tells that. */
	EACH(i, mine) EACH(turn, 2) EACH(step, ranks - 1) {
		struct op op = { 0 };
		char data[100];
		fi_addr_t from = peers[(rank + 1 + step) % ranks];
		POST(fi_trecv(receivers[i], data, sizeof data, NULL, turn ? ANY : from, 1, 0, &op));
		FINISH(&op);
		CHECK(turn || op.source == from);
		VERIFY(data, sizeof data, op.source << 16 | i << 8 | turn);
	}
	EACH(to, ranks) EACH(i, to == (size_t)rank ? 0 : counts[to] ?: 1) EACH(turn, 2)
		FINISH(&sends[to][i][turn]);
	barrier();
}

/* Rank 0 has never reached the third context, so it must learn of the end from the first one's address. */
CASE(context_of_a_dead_peer_fails, .victims = 2, .also = DEVICES)
{
	char data[100];
	struct op receive = { 0 };
	join_with_contexts(3, 0);
	if (rank == 1) {
		RUN(fi_tsend(senders[1], fill(data, sizeof data, 1), sizeof data, NULL, fi_rx_addr(peers[0], 1, CONTEXT_BITS), 1, &op));
		barrier();
		raise(SIGKILL);
	}
	RUN(fi_trecv(receivers[1], data, sizeof data, NULL, peers[1], 1, 0, &op));
	VERIFY(data, sizeof data, 1);
	barrier();
	await_death(1);
	POST(fi_trecv(receivers[2], data, sizeof data, NULL, peers[1], 1, 0, &receive));
	ENDS(FI_ECONNRESET, fi_tsend(senders[0], data, sizeof data, NULL, fi_rx_addr(peers[1], 2, CONTEXT_BITS), 1, &op));
	EQUAL(outcome(&receive), FI_ECONNRESET);
}

/* Rank 1 learns of rank 0 from a message to its third context. Rank 0 has only the text of rank 1's name. */
CASE(context_is_reached_by_text_and_by_the_name_of_another, .except = QUICK_GUEST)
{
	char name[NAME_ROOM], texts[2][NAME_ROOM], data[100];
	struct fi_cq_err_entry stranger = { .err_data = name, .err_data_size = sizeof name };
	size_t len = NAME_ROOM;
	join_with_contexts(3, FI_SOURCE_ERR);
	name_of(net.ep, name);
	fi_av_straddr(net.av, name, texts[rank], &len);
	gather(texts[rank], NAME_ROOM, texts);
	OK(fi_av_remove(net.av, &peers[!rank], 1, 0));
	barrier();
	fi_addr_t peer = rank ? ANY : insert_service(texts[1], NULL);
	if (rank == 0) {
		RUN(fi_send(senders[0], NULL, 0, NULL, fi_rx_addr(peer, 2, CONTEXT_BITS), &op));
	} else {
		OK(fi_recv(receivers[2], NULL, 0, NULL, ANY, NULL));
		while (fi_cq_read(net.cq, data, 1) != -FI_EAVAIL)
			sched_yield();
		CHECK(fi_cq_readerr(net.cq, &stranger, 0) == 1 && stranger.err == FI_EADDRNOTAVAIL);
		peer = insert(&net, name);
	}
	EACH(i, 3) {
		if (rank == 1)
			RUN(fi_send(senders[i], pattern(sizeof data, i), sizeof data, NULL, fi_rx_addr(peer, i, CONTEXT_BITS), &op));
		if (rank == 0) {
			RUN(fi_recv(receivers[i], data, sizeof data, NULL, peer, &op));
			VERIFY(data, sizeof data, i);
		}
	}
	barrier();
}

/* Open MPI does this once a communicator with a context of its own has been freed. */
CASE(context_queue_that_has_closed_reads_as_empty, .ranks = 1, .links = "", .except = QUICK_GUEST)
{
	struct fid_cq *cq, *next;
	struct fi_cq_attr attr = { .format = FI_CQ_FORMAT_TAGGED };
	join_with_contexts(2, 0);
	OK(fi_cq_open(net.domain, &attr, &cq, NULL) || fi_close(&cq->fid) || fi_cq_open(net.domain, &attr, &next, NULL));
	own(&next->fid);
	CHECK(next != cq);
	EQUAL(fi_cq_read(cq, &(struct fi_cq_tagged_entry){ 0 }, 1), -FI_EAGAIN);
}
