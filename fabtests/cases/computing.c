/* Ranks that stop calling libfabric. One that waits in `hear` or `barrier` makes no call, and so stands for one that computes. */
#include "harness.h"
#include <glob.h>

enum { BURST = 20, LONG = 1000000 };

/* Polling leaves the progress thread disarmed. */
static void poll_together(void)
{
	idle(0.1);
	barrier();
}

static void send_then_compute(size_t len, size_t count)
{
	struct op ops[BURST] = { 0 };
	char *data = malloc(count * len);
	poll_together();
	EACH(i, count) {
		if (rank == 0)
			POST(fi_tsend(net.ep, fill(data + i * len, len, i), len, NULL, peers[1], i, &ops[i]));
		else
			receive_checked(peers[0], len, i);
	}
	barrier();
	EACH(i, rank == 0 ? count : 0)
		FINISH(&ops[i]);
	free(data);
}

static void sender_computes(bool manual)
{
	JOIN(.manual = manual);
	EQUAL(net.info->domain_attr->data_progress, manual ? FI_PROGRESS_MANUAL : FI_PROGRESS_AUTO);
	/* The first has no connection yet. */
	send_then_compute(8, BURST);
	warm_up();
	send_then_compute(8, BURST);
	send_then_compute(8 * KIB, BURST);
	send_then_compute(32 * KIB, 4);
	send_then_compute(LONG, 1);
}
CASE(computing_sender_delivers, .also = NO_DATAGRAMS | DEVICES) { sender_computes(false); }
CASE(computing_sender_delivers_under_manual_progress) { sender_computes(true); }

static void was_woken(void)
{
	COMPARE(counter(NULL, "wake_ups_sent"), >, 0);
}

static void target_computes(bool manual)
{
	struct remote_buffer remotes[2];
	uint64_t cell = 0, value, one = 1;
	JOIN(.manual = manual);
	warm_up();
	expose(&cell, sizeof cell, remotes);
	struct fi_rma_iov to = { remotes[1].address, 8, remotes[1].key };
	EACH(turn, 3) {
		poll_together();
		if (rank == 0) {
			value = 40 + turn;
			RUN(fi_writemsg(net.ep, &(struct fi_msg_rma){ &(struct iovec){ &value, 8 }, NULL, 1, peers[1], &to, 1, &op }, FI_DELIVERY_COMPLETE));
		}
		barrier();
		poll_together();
		if (rank == 0) {
			RUN(fi_fetch_atomic(net.ep, &one, 1, NULL, &value, NULL, peers[1], to.addr, to.key, FI_UINT64, FI_SUM, &op));
			EQUAL(value, 40 + turn);
		}
		barrier();
		poll_together();
		if (rank == 0)
			RUN(fi_read(net.ep, &value, 8, NULL, peers[1], to.addr, to.key, &op));
		barrier();
		EQUAL(rank ? cell : value, 41 + turn);
	}
}
CASE(computing_target_is_woken, .also = NO_DATAGRAMS | DEVICES, .after = was_woken) { target_computes(false); }
/* Left to the keep-alive, which comes once a second, the nine operations would miss this deadline. */
CASE(computing_target_is_woken_under_manual_progress, .on = SHM | TCP, .seconds = 6, .after = was_woken) { target_computes(true); }

CASE(computing_receiver_takes_an_announced_message, .also = NO_DATAGRAMS)
{
	struct op op = { 0 };
	char *data = pattern(LONG, rank);
	JOIN();
	warm_up();
	if (rank == 0)
		POST(fi_tsend(net.ep, data, LONG, NULL, peers[1], 0, &op));
	poll_together();
	if (rank == 0)
		FINISH(&op);
	else
		POST(fi_trecv(net.ep, data, LONG, NULL, ANY, 0, 0, &op));
	barrier();
	if (rank == 1)
		FINISH(&op);
	VERIFY(data, LONG, 0);
}

/* Under manual progress the sender wakes nobody while it makes no call. The message is too short for it to copy a half. */
CASE(computing_receiver_needs_one_poll_for_a_rendezvous, .on = SHM)
{
	enum { LEN = 80000 };
	JOIN(.manual = true);
	warm_up();
	EACH(turn, 5) {
		struct op op = { 0 };
		char *data = pattern(LEN, rank ? 99 : turn);
		if (rank == 1)
			POST(fi_trecv(net.ep, data, LEN, NULL, ANY, 0, 0, &op));
		poll_together();
		if (rank == 0)
			POST(fi_tsend(net.ep, data, LEN, NULL, peers[1], 0, &op));
		barrier();
		if (rank == 1) {
			progress();
			CHECK(op.done);
		}
		barrier();
		FINISH(&op);
		VERIFY(data, LEN, turn);
		free(data);
	}
}

/* How often the process's other threads have gone to sleep. */
static long sleeps(void)
{
	char line[256];
	long sum = 0, count;
	glob_t found;
	OK(glob("/proc/self/task/*/status", 0, NULL, &found));
	EACH(i, found.gl_pathc) {
		FILE *file = fopen(found.gl_pathv[i], "r");
		while (atoi(found.gl_pathv[i] + strlen("/proc/self/task/")) != getpid() && fgets(line, sizeof line, file))
			sum += sscanf(line, "voluntary_ctxt_switches: %ld", &count) == 1 ? count : 0;
		fclose(file);
	}
	globfree(&found);
	return sum;
}

/* A rank that loses its core for a while has its thread woken, so the best of a few tries counts. */
CASE(computing_has_no_tick)
{
	enum { SECONDS = 2, TRIES = 10 };
	JOIN();
	warm_up();
	EACH(polls, 2) {
		bool is_quiet[2] = { false, false };
		for (int tries = 0; !is_quiet[0] || !is_quiet[1]; tries++) {
			COMPARE(tries, <, TRIES);
			long before = sleeps();
			polls ? idle(SECONDS) : (void)sleep(SECONDS);
			bool mine = is_quiet[rank] || sleeps() - before <= 2 * SECONDS;
			gather(&mine, sizeof mine, is_quiet);
		}
	}
}
