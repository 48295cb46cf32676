/* Dead, stopped and restarted peers, broken queue pairs, and strangers. */
#include "harness.h"
#include <netinet/in.h>
#include <rdma/fi_ext.h>
#include <sys/socket.h>

static void await_death(int of)
{
	while (!kill(*pid_of(of), 0))
		usleep(1000);
	excuse(of);
}

enum acquaintance { CONNECTED, BRIEF, EVICTED, NONE };

/* Ranks 0 and 1 meet. Later traffic with rank 2 takes the slot, if there is only one. */
static void meet(enum acquaintance how)
{
	JOIN();
	if (how == CONNECTED)
		warm_up();
	EACH(other, how == EVICTED ? 2 : how == BRIEF) {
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
	CHECK(outcome(&send) && outcome(&read) && outcome(&receive));
	COMPARE((now() - start) * 1000, <, 5000);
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
CASE(peer_killed_connected, .ranks = 3, .victims = 2) { killed(CONNECTED); }
CASE(peer_killed_after_one_message, .ranks = 3, .victims = 2) { killed(BRIEF); }
CASE(peer_killed_unmet, .ranks = 3, .victims = 2) { killed(NONE); }
CASE(peer_killed_evicted, .ranks = 3, .victims = 2, ONE_SLOT) { killed(EVICTED); }
CASE(peer_stopped_connected) { stopped(CONNECTED); }
CASE(peer_stopped_after_one_message) { stopped(BRIEF); }
CASE(peer_stopped_evicted, .ranks = 3, ONE_SLOT) { stopped(EVICTED); }

CASE(peer_killed_while_awaited, .victims = 2)
{
	struct op receive = { 0 };
	char in[8];
	meet(CONNECTED);
	POST(fi_trecv(net.ep, in, sizeof in, NULL, peers[!rank], 1, 0, &receive));
	barrier();
	if (rank == 1)
		raise(SIGKILL);
	await_death(1);
	CHECK(outcome(&receive));
}

/* Rank 2 takes over the port of rank 1, so both have the same socket address. */
CASE(peer_restarted, .ranks = 3, .victims = 2)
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
	CHECK(outcome(&old));
	send_checked(server, 1000, 2);
}

static void broke_often(void)
{
	COMPARE(counter(NULL, "connections_broken"), >=, SIZED(20, 1000));
}

CASE(broken_queue_pairs_lose_nothing, .on = VERBS, .env = "FI_WEFT_DATAGRAMS=0 FI_WEFT_IMITATE=faults:40", .after = broke_often, .seconds = 120)
{
	JOIN();
	checked_mix(SIZED(200, 7000));
}

static int key_warnings;

static int is_logged(const struct fi_provider *provider, enum fi_log_level level, enum fi_log_subsys subsystem, uint64_t flags)
{
	return level == FI_LOG_WARN;
}

static void on_log(const struct fi_provider *provider, enum fi_log_level level, enum fi_log_subsys subsystem, const char *function,
		   int line, const char *text)
{
	key_warnings += strstr(text, "turned away") && strcasestr(text, "key");
}

/* Rank 2 is the stranger. */
static void turned_away(struct wants wants)
{
	struct op stray = { 0 }, send = { 0 };
	char data[8] = "";
	struct iovec part = { data, sizeof data };
	static struct fi_ops_log ops = { .size = sizeof ops, .enabled = is_logged, .log = on_log };
	static struct fid_logging logging = { .ops = &ops };
	OK(fi_import_log(API, 0, &logging));
	join(wants);
	if (rank == 2) {
		POST(fi_tsendmsg(net.ep, &(struct fi_msg_tagged){ &part, NULL, 1, peers[0], 77, 0, &send, 0 }, FI_DELIVERY_COMPLETE));
		CHECK(outcome(&send));
	}
	POST(fi_trecv(net.ep, data, sizeof data, NULL, ANY, 77, 0, &stray));
	warm_up();
	idle(0.1);
	CHECK(!stray.done);
	if (rank == 0)
		EQUAL(key_warnings, 1);
}

CASE(stranger_with_wrong_job_key, .ranks = 3)
{
	setenv("FI_WEFT_JOB_KEY", rank == 2 ? "theirs" : "ours", 1);
	turned_away((struct wants){ 0 });
}

CASE(stranger_with_wrong_auth_key, .ranks = 3)
{
	turned_away((struct wants){ .auth_key = rank == 2 ? "theirs" : "ours" });
}

/* The noise goes to the port that rank 0 of this case listens on. */
CASE(stranger_with_random_bytes, .on = TCP)
{
	char name[NAME_ROOM];
	JOIN(.service = rank ? "7473" : "7472");
	name_of(net.ep, name);
	EACH(i, rank ? 0 : 100) {
		int stream = socket(AF_INET, SOCK_STREAM, 0);
		char noise[3000];
		OK(connect(stream, (struct sockaddr *)name, sizeof(struct sockaddr_in)));
		EQUAL(send(stream, fill(noise, sizeof noise, i), i * 30, MSG_NOSIGNAL), i * 30);
		/* The others stay open, as unfinished handshakes. */
		if (i % 2)
			close(stream);
	}
	checked_mix(20);
}
