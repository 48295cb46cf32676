/* Operations that are taken back: by fi_cancel, or by closing their context. */
#include "harness.h"

static void expect_nothing(void)
{
	static struct op op;
	POST(fi_trecv(net.ep, NULL, 0, NULL, ANY, 0, ~0ul, &op));
	idle(0.2);
	CHECK(!op.done);
}

CASE(cancel_operations_to_a_server_that_has_not_started)
{
	struct op ops[3] = { 0 }, kept = { 0 };
	uint64_t word = 0;
	if (rank == 1) {
		hear(0, 0, NULL, 0);
		open_port(&net, (struct wants){ .service = "7477" });
		receive_checked(ANY, 100, 2);
		return expect_nothing();
	}
	open_port(&net, (struct wants){ .service = "0" });
	fi_addr_t server = insert_service("127.0.0.1", "7477");
	POST(fi_tsend(net.ep, &word, 8, NULL, server, 1, &ops[0]));
	POST(fi_tsend(net.ep, pattern(100, 2), 100, NULL, server, 2, &kept));
	POST(fi_write(net.ep, &word, 8, NULL, server, 0, 1, &ops[1]));
	POST(fi_read(net.ep, &word, 8, NULL, server, 0, 1, &ops[2]));
	idle(0.1);
	EACH(i, COUNT(ops)) {
		OK(fi_cancel(&net.ep->fid, &ops[i]));
		EQUAL(outcome_within(5, &ops[i]), FI_ECANCELED);
	}
	tell(0, NULL, 0);
	FINISH(&kept);
}

CASE(cancel_a_long_send_that_nobody_receives, .also = NO_DATAGRAMS)
{
	struct op op = { 0 };
	JOIN();
	warm_up();
	if (rank == 0) {
		POST(fi_tsend(net.ep, pattern(8 * MIB, 1), 8 * MIB, NULL, peers[1], 1, &op));
		idle(0.2);
		OK(fi_cancel(&net.ep->fid, &op));
		EQUAL(outcome_within(5, &op), FI_ECANCELED);
	}
	barrier();
	(rank ? receive_checked : send_checked)(peers[!rank], MIB, 2);
	expect_nothing();
}

/* Whichever wins, each message is either cancelled and never seen, or complete and whole. */
CASE(cancel_races_with_the_receive)
{
	enum { ROUNDS = 40, LEN = 200000 };
	static char in[LEN];
	JOIN();
	warm_up();
	EACH(i, ROUNDS) {
		struct op op = { 0 };
		int error, errors[2];
		if (rank == 0) {
			POST(fi_tsend(net.ep, fill(in, LEN, i), LEN, NULL, peers[1], i, &op));
			usleep(i % 4 * 200);
			OK(fi_cancel(&net.ep->fid, &op));
			error = outcome_within(10, &op);
		} else {
			usleep(i % 5 * 200);
			POST(fi_trecv(net.ep, in, LEN, NULL, ANY, i, 0, &op));
		}
		barrier();
		if (rank == 1) {
			OK(fi_cancel(&net.ep->fid, &op));
			if (!(error = outcome_within(10, &op)))
				VERIFY(in, LEN, i);
		}
		gather(&error, sizeof error, errors);
		CHECK(errors[0] == errors[1] && (!error || error == FI_ECANCELED));
	}
	expect_nothing();
}

CASE(cancel_a_send_that_waits_behind_others)
{
	enum { MESSAGES = 200, LEN = 8000, LAST = MESSAGES - 1 };
	static struct op ops[MESSAGES];
	JOIN();
	warm_up();
	if (rank == 1) {
		EACH(i, LAST)
			receive_checked(peers[0], LEN, i);
		return expect_nothing();
	}
	OK(kill(*pid_of(1), SIGSTOP));
	usleep(100000);
	EACH(i, MESSAGES)
		POST(fi_tsend(net.ep, pattern(LEN, i), LEN, NULL, peers[1], i, &ops[i]));
	OK(fi_cancel(&net.ep->fid, &ops[LAST]));
	EQUAL(outcome_within(5, &ops[LAST]), FI_ECANCELED);
	OK(kill(*pid_of(1), SIGCONT));
	EACH(i, LAST)
		FINISH(&ops[i]);
}

static struct fid_ep *tx[2], *rx[2];

static void open_contexts(void)
{
	open_domain(&net, (struct wants){ .caps = FI_NAMED_RX_CTX, .contexts = 2 });
	OK(fi_scalable_ep(net.domain, net.info, &net.ep, NULL));
	OK(fi_scalable_ep_bind(net.ep, &net.av->fid, 0));
	EACH(i, 2) {
		OK(fi_tx_context(net.ep, i, NULL, &tx[i], NULL) || fi_rx_context(net.ep, i, NULL, &rx[i], NULL));
		OK(fi_ep_bind(tx[i], &net.cq->fid, FI_TRANSMIT) || fi_ep_bind(rx[i], &net.cq->fid, FI_RECV));
		OK(fi_enable(tx[i]) || fi_enable(rx[i]));
	}
	own(&tx[1]->fid), own(&rx[1]->fid);
	OK(fi_enable(net.ep));
	introduce(net.ep, peers);
	for (size_t i = 0; i < 64; i++) {
		static char data[32 * KIB];
		RUN(i % 2 == (size_t)rank ? fi_send(tx[1], data, sizeof data, NULL, fi_rx_addr(peers[!rank], 1, 4), &op) :
					    fi_recv(rx[1], data, sizeof data, NULL, ANY, &op));
	}
	barrier();
}

enum { SIBLINGS = 60, LONG = 4 * MIB };

static size_t sibling_len(size_t i)
{
	return i % 20 == 1 ? 300000 : 6000;
}

static void send_from_sibling(struct op *ops)
{
	EACH(i, SIBLINGS)
		POST(fi_tsend(tx[1], pattern(sibling_len(i), i), sibling_len(i), NULL, fi_rx_addr(peers[1], 1, 4), i, &ops[i]));
}

static void receive_at_sibling(void)
{
	static char data[300000];
	EACH(i, SIBLINGS) {
		struct op op = { 0 };
		POST(fi_trecv(rx[1], data, sizeof data, NULL, ANY, i, 0, &op));
		OK(outcome_within(20, &op));
		VERIFY(data, sibling_len(i), i);
	}
}

/* With `stopped`, the receiver has matched the long message and cannot answer. It must not read the buffer later. */
static void close_transmit_context(bool stopped)
{
	static struct op ops[SIBLINGS], dropped;
	char *data = pattern(LONG, 1);
	open_contexts();
	own(&rx[0]->fid);
	if (rank == 1) {
		own(&tx[0]->fid);
		POST(fi_trecv(rx[0], data, LONG, NULL, ANY, stopped ? 100 : 101, 0, &dropped));
		barrier();
		hear(0, 0, NULL, 0);
		receive_at_sibling();
		CHECK(!dropped.done || dropped.error == FI_ECANCELED);
		return;
	}
	barrier();
	if (stopped)
		OK(kill(*pid_of(1), SIGSTOP) || usleep(100000));
	POST(fi_tsend(tx[0], data, LONG, NULL, fi_rx_addr(peers[1], 0, 4), 100, &dropped));
	send_from_sibling(ops);
	OK(fi_close(&tx[0]->fid));
	fill(data, LONG, 2);
	OK(kill(*pid_of(1), SIGCONT));
	tell(0, NULL, 0);
	EACH(i, SIBLINGS)
		FINISH(&ops[i]);
	CHECK(!dropped.done && !notice_count);
}

CASE(context_closes_with_an_unmatched_send) { close_transmit_context(false); }
CASE(context_closes_while_its_peer_is_stopped, .also = CAP_1) { close_transmit_context(true); }

/* The sender is stopped once the receiver knows of its long message, which has several parts and so waits for a CTS. */
CASE(context_closes_in_mid_receive)
{
	static struct op ops[SIBLINGS], dropped;
	char *data = pattern(LONG, 1);
	struct iovec parts[] = { { data, LONG / 2 }, { data + LONG / 2, LONG / 2 } };
	open_contexts();
	own(&tx[0]->fid);
	if (rank == 0) {
		own(&rx[0]->fid);
		POST(fi_tsendv(tx[0], parts, NULL, 2, fi_rx_addr(peers[1], 0, 4), 100, &dropped));
		send_from_sibling(ops);
		FINISH(&ops[0]);
		barrier();
		EACH(i, SIBLINGS - 1)
			FINISH(&ops[i + 1]);
		FINISH(&dropped);
		barrier();
		return;
	}
	barrier();
	idle(0.2);
	OK(kill(*pid_of(0), SIGSTOP) || usleep(100000));
	POST(fi_trecv(rx[0], data, LONG, NULL, ANY, 100, 0, &dropped));
	OK(fi_close(&rx[0]->fid));
	fill(data, LONG, 2);
	OK(kill(*pid_of(0), SIGCONT));
	receive_at_sibling();
	barrier();
	VERIFY(data, LONG, 2);
	CHECK(!dropped.done);
}
