/* Dead, stopped and restarted peers, and broken queue pairs. */
#include "harness.h"

enum acquaintance { CONNECTED, BRIEF, EVICTED, DATAGRAMS, NONE };

/* Ranks 0 and 1 meet. Later traffic with rank 2 takes the slot, if there is only one. */
static void meet(enum acquaintance how)
{
	if (how == DATAGRAMS)
		join_by_datagram((struct wants){ 0 });
	else
		JOIN();
	if (how == CONNECTED)
		warm_up();
	EACH(other, how == EVICTED ? 2 : how == BRIEF || how == DATAGRAMS) {
		int partner = rank ? 0 : other + 1;
		if (rank == 0 || rank == (int)other + 1) {
			send_checked(peers[partner], 8, 0);
			receive_checked(peers[partner], 8, 0);
		}
	}
	barrier();
}

static void killed(enum acquaintance how)
{
	struct op receive = { 0 }, send = { 0 }, read = { 0 };
	static char in[8], out[100000];
	meet(how);
	if (rank == 1)
		raise(SIGKILL);
	await_death(1);
	if (rank == 2)
		return receive_checked(ANY, 100000, 3);
	double start = now();
	POST(fi_trecv(net.ep, in, sizeof in, NULL, peers[1], 1, 0, &receive));
	POST(fi_tsend(net.ep, out, sizeof out, NULL, peers[1], 1, &send));
	POST(fi_read(net.ep, in, sizeof in, NULL, peers[1], 0, 1, &read));
	EQUAL(outcome(&send), FI_ECONNRESET);
	EQUAL(outcome(&read), FI_ECONNRESET);
	EQUAL(outcome(&receive), FI_ECONNRESET);
	COMPARE((now() - start) * 1000, <, 5000);
	if (getenv("WEFT_TEST_VERBOSE"))
		printf("  an error after %.1f s\n", now() - start);
	send_checked(peers[2], 100000, 3);
}

static void stopped(enum acquaintance how)
{
	enum { MESSAGES = 60 };
	struct op sends[MESSAGES] = { 0 };
	meet(how);
	if (rank == 1)
		EACH(i, MESSAGES)
			receive_checked(peers[0], i * i * 20, i);
	if (rank)
		return;
	OK(kill(*pid_of(1), SIGSTOP));
	EACH(i, MESSAGES)
		POST(fi_tsend(net.ep, pattern(i * i * 20, i), i * i * 20, NULL, peers[1], i, &sends[i]));
	/* On verbs, longer than a dead peer takes to fail. */
	for (double end = now() + SIZED(place == VERBS ? 6 : 1, 60); now() < end; usleep(5000))
		progress();
	OK(kill(*pid_of(1), SIGCONT));
	EACH(i, MESSAGES)
		FINISH(&sends[i]);
}

#define ONE_SLOT .env = "FI_WEFT_DATAGRAMS=0 FI_WEFT_MAX_CONNS=1", .on = TCP | VERBS
#define DATAGRAM_ONLY .on = VERBS, .needs = UD, .after = used_datagrams
CASE(peer_killed_connected, .ranks = 3, .victims = 2, .also = THREAD_SAFE | CAP_1 | DEVICES) { killed(CONNECTED); }
CASE(peer_killed_after_one_message, .ranks = 3, .victims = 2, .also = THREAD_SAFE) { killed(BRIEF); }
CASE(peer_killed_unmet, .ranks = 3, .victims = 2, .also = THREAD_SAFE | NO_DATAGRAMS | DEVICES) { killed(NONE); }
CASE(peer_killed_evicted, .ranks = 3, .victims = 2, ONE_SLOT, .also = THREAD_SAFE) { killed(EVICTED); }
CASE(peer_killed_datagram_only, .ranks = 3, .victims = 2, DATAGRAM_ONLY, .also = THREAD_SAFE) { killed(DATAGRAMS); }
CASE(peer_stopped_datagram_only, DATAGRAM_ONLY) { stopped(DATAGRAMS); }
CASE(peer_stopped_connected, .also = THREAD_SAFE) { stopped(CONNECTED); }
CASE(peer_stopped_after_one_message) { stopped(BRIEF); }
CASE(peer_stopped_evicted, .ranks = 3, ONE_SLOT) { stopped(EVICTED); }

CASE(peer_killed_while_awaited, .victims = 2, .also = THREAD_SAFE | NO_DATAGRAMS)
{
	struct op receive = { 0 };
	char in[8];
	meet(CONNECTED);
	POST(fi_trecv(net.ep, in, sizeof in, NULL, peers[!rank], 1, 0, &receive));
	barrier();
	if (rank == 1)
		raise(SIGKILL);
	await_death(1);
	EQUAL(outcome(&receive), FI_ECONNRESET);
}

/* Rank 2 takes over the port of rank 1, so both have the same socket address. */
CASE(peer_restarted, .ranks = 3, .victims = 2, .also = NO_DATAGRAMS)
{
	char name[NAME_ROOM];
	struct op old = { 0 };
	if (rank == 2)
		hear(0, 0, NULL, 0);
	open_port(&net, (struct wants){ .service = rank ? "7471" : "7470" });
	if (rank) {
		name_of(net.ep, name);
		tell(0, name, sizeof name);
		receive_checked(ANY, 1000, rank);
		if (rank == 1)
			hear(0, 1, NULL, 0), raise(SIGKILL);
		POST(fi_trecv(net.ep, name, sizeof name, NULL, ANY, 0, ~0ul, &old));
		idle(0.5);
		CHECK(!old.done);
		return;
	}
	hear(1, 0, name, sizeof name);
	fi_addr_t server = insert(&net, name);
	struct iovec data = { pattern(1000, 1), 1000 };
	RUN(fi_tsendmsg(net.ep, &(struct fi_msg_tagged){ &data, NULL, 1, server, 1, 0, &op, 0 }, FI_MATCH_COMPLETE));
	POST(fi_tsendmsg(net.ep, &(struct fi_msg_tagged){ &data, NULL, 1, server, 9, 0, &old, 0 }, FI_MATCH_COMPLETE));
	tell(1, NULL, 0);
	await_death(1);
	tell(0, NULL, 0);
	hear(2, 0, name, sizeof name);
	EQUAL(outcome(&old), FI_ECONNRESET);
	send_checked(server, 1000, 2);
}

/* The request that rank 2 leaves behind cannot be given a queue pair, which is no sign of a shortage. */
CASE(peer_gives_up_before_it_is_answered, .ranks = 3, .cap = 4, .on = TCP | VERBS, .env = "FI_WEFT_DATAGRAMS=0")
{
	if (rank == 2)
		setenv("FI_WEFT_TIMEOUT", "1", 1);
	meet(CONNECTED);
	if (rank == 2) {
		OK(kill(*pid_of(0), SIGSTOP));
		usleep(200000);
		ENDS(FI_ETIMEDOUT, fi_tsend(net.ep, NULL, 0, NULL, peers[0], 1, &op));
		usleep(200000);
		OK(kill(*pid_of(0), SIGCONT));
	}
	barrier();
	idle(0.3);
	/* The timeout has reset the stream, which would fail a receive that named rank 2. */
	if (rank == 0)
		receive_checked(ANY, 1000, 2);
	if (rank == 2)
		send_checked(peers[0], 1000, 2);
	barrier();
	close_port(&net);
	EQUAL(own_counter(NULL, "max_conns"), 4);
}

static void broke_often(void)
{
	COMPARE(counter(NULL, "connections_broken"), >=, SIZED(20, 1000));
}

CASE(broken_queue_pairs_lose_nothing, .on = VERBS, .needs = RC, .env = "FI_WEFT_DATAGRAMS=0 FI_WEFT_IMITATE=faults:40", .after = broke_often, .seconds = 120, .also = THREAD_SAFE | DEVICES)
{
	JOIN();
	checked_mix(SIZED(200, 7000));
}
