/* What a program and its user learn when a peer cannot be reached. */
#include "harness.h"
#include <sched.h>

/* The line names the peer's address and host, and is there by the time of the entry. */
static void check_line(fi_addr_t peer, const char *host, const char *remedy)
{
	char name[NAME_ROOM], text[NAME_ROOM], wanted[2 * NAME_ROOM];
	size_t len = NAME_ROOM, room = NAME_ROOM;
	OK(fi_av_lookup(net.av, peer, name, &len));
	snprintf(wanted, sizeof wanted, "%s on %s failed", fi_av_straddr(net.av, name, text, &room), host);
	EQUAL(errors_with(wanted), 1);
	EQUAL(errors_with(remedy), 1);
	EQUAL(errors_with("weft: "), 1);
}

static const char *this_host(void)
{
	static char host[128];
	OK(gethostname(host, sizeof host));
	return host;
}

static void await_notices(size_t count)
{
	for (double end = now() + 10 * patience; notice_count < count; progress())
		if (now() > end)
			FAIL("%zu of %zu entries with no context have come", notice_count, count);
}

CASE(verdict_on_another_job_key_is_printed_once, .ranks = 3, .except = LIBFABRIC_2)
{
	setenv("FI_WEFT_JOB_KEY", rank == 2 ? "theirs" : "ours", 1);
	capture_errors();
	JOIN();
	warm_up();
	if (rank)
		return;
	POST(fi_tinject(net.ep, "x", 1, peers[2], 1));
	await_notices(1);
	EQUAL(notices[0].error, FI_ECONNREFUSED);
	check_line(peers[2], this_host(), "FI_WEFT_JOB_KEY");
	ENDS(FI_ECONNREFUSED, fi_tsend(net.ep, NULL, 0, NULL, peers[2], 1, &op));
	EQUAL(fi_tinject(net.ep, "x", 1, peers[2], 1), -FI_ECONNREFUSED);
	EQUAL(errors_with("weft: "), 1);
}

static void after_the_end(bool killed, bool connected)
{
	capture_errors();
	JOIN();
	if (connected)
		warm_up();
	(rank ? send_checked : receive_checked)(peers[!rank], 8, 1);
	if (rank == 1 && killed)
		raise(SIGKILL);
	if (rank == 1)
		close_port(&net), excuse(rank), exit(0);
	await_death(1);
	idle(0.2);
	EQUAL(errors_with("weft: "), 0);
	ENDS(FI_ECONNRESET, fi_trecv(net.ep, NULL, 0, NULL, peers[1], 2, 0, &op));
	ENDS(FI_ECONNRESET, fi_tsend(net.ep, NULL, 0, NULL, peers[1], 2, &op));
	if (killed)
		check_line(peers[1], this_host(), "look at its output");
	EQUAL(errors_with("weft: "), killed);
}

CASE(verdict_on_a_killed_peer_is_printed, .victims = 2, .except = LIBFABRIC_2) { after_the_end(true, true); }
CASE(verdict_on_a_peer_that_closed_is_not_printed, .except = LIBFABRIC_2) { after_the_end(false, true); }
CASE(verdict_on_a_brief_peer_that_closed_is_not_printed, .on = VERBS) { after_the_end(false, false); }

CASE(verdicts_on_many_peers_are_limited, .ranks = 1, .links = "", .env = "FI_WEFT_TIMEOUT=0.1")
{
	struct op ops[20] = { 0 };
	capture_errors();
	open_port(&net, (struct wants){ .service = "0" });
	EACH(i, COUNT(ops)) {
		char port[8];
		snprintf(port, sizeof port, "%zu", 7500 + i);
		POST(fi_tsend(net.ep, NULL, 0, NULL, insert_service("127.0.0.1", port), 1, &ops[i]));
	}
	EACH(i, COUNT(ops))
		EQUAL(outcome(&ops[i]), FI_ETIMEDOUT);
	EQUAL(errors_with("weft: "), 8);
	EQUAL(errors_with("further failures"), 1);
}

CASE(verdict_reaches_each_injected_operation, .victims = 2, .except = LIBFABRIC_2)
{
	static uint64_t word;
	JOIN();
	warm_up();
	if (rank == 1)
		pause();
	capture_errors();
	/* A new endpoint has no connection yet, and a stopped peer gives it none. */
	struct fid_ep *ep = open_endpoint(&net);
	own(&ep->fid);
	OK(kill(*pid_of(1), SIGSTOP) || usleep(100000));
	OK(fi_inject(ep, &word, 8, peers[1]));
	OK(fi_inject_write(ep, &word, 8, peers[1], 0, 1));
	OK(fi_inject_atomic(ep, &word, 1, peers[1], 0, 1, FI_UINT64, FI_SUM));
	OK(kill(*pid_of(1), SIGKILL));
	await_death(1);
	await_notices(3);
	uint64_t kinds = 0;
	EACH(i, 3) {
		EQUAL(notices[i].error, FI_ECONNRESET);
		kinds |= notices[i].entry.flags;
	}
	EQUAL(kinds, FI_MSG | FI_SEND | FI_RMA | FI_ATOMIC | FI_WRITE);
}

/* Each rank has a network of its own, and rank 1 pulls the cable between them. */
static void host_vanishes(bool sending)
{
	struct op op = { 0 };
	struct iovec data = { pattern(100, 1), 100 };
	OK(unshare(CLONE_NEWNET));
	barrier();
	if (rank == 0)
		shell("ip link add wire type veth peer name wire netns %d", *pid_of(1));
	barrier();
	raise_wire();
	capture_errors();
	JOIN();
	warm_up();
	idle(0.1);
	if (rank == 1)
		shell("ip address flush dev wire");
	barrier();
	if (rank == 1)
		return;
	POST(sending ? fi_tsendmsg(net.ep, &(struct fi_msg_tagged){ &data, NULL, 1, peers[1], 1, 0, &op, 0 }, FI_DELIVERY_COMPLETE) :
		       fi_trecv(net.ep, NULL, 0, NULL, peers[1], 1, 0, &op));
	EQUAL(outcome_within(15, &op), FI_ETIMEDOUT);
	check_line(peers[1], "198.18.9.2", "check the network");
}

CASE(verdict_on_a_host_that_vanishes_under_a_send, .on = TCP, .env = "FI_WEFT_TIMEOUT=1") { host_vanishes(true); }
CASE(verdict_on_a_host_that_vanishes_under_a_receive, .on = TCP, .env = "FI_WEFT_TIMEOUT=1") { host_vanishes(false); }

CASE(verdict_on_a_pulled_cable_names_the_host, .on = TWO_GUESTS, .env = "FI_WEFT_DEVICES=rxe0 FI_WEFT_TIMEOUT=1")
{
	struct op op = { 0 };
	struct iovec data = { pattern(100, 1), 100 };
	capture_errors();
	JOIN();
	warm_up();
	if (rank == 1)
		return;
	shell("tc qdisc replace dev rail0 root netem loss 100%%");
	POST(fi_tsendmsg(net.ep, &(struct fi_msg_tagged){ &data, NULL, 1, peers[1], 1, 0, &op, 0 }, FI_DELIVERY_COMPLETE));
	int error = outcome(&op);
	shell("tc qdisc del dev rail0 root");
	EQUAL(error, FI_ETIMEDOUT);
	check_line(peers[1], "guest1", "check the network");
}
