/* A rank that takes nothing in holds its senders back, and loses nothing. */
#include "harness.h"
#include <sys/resource.h>

#define WARNING "FI_WEFT_MAX_UNEXPECTED"

/* Repeats `post` with rising numbers until it has been refused for a second on end. Returns how many it took. */
static size_t flood(ssize_t (*post)(size_t number), size_t most)
{
	size_t count = 0;
	for (double taken_at = now(); now() < taken_at + patience; progress()) {
		ssize_t result;
		for (; !(result = post(count)); taken_at = now())
			COMPARE(++count, <=, most);
		EQUAL(result, -FI_EAGAIN);
	}
	return count;
}

/* Rank 0 floods, while rank 1 sleeps. Returns the count to both. */
static size_t flood_sleeper(ssize_t (*post)(size_t number), size_t most)
{
	size_t counts[2], mine = rank == 0 ? flood(post, most) : 0;
	gather(&mine, sizeof mine, counts);
	return counts[0];
}

static size_t length;

static ssize_t inject(size_t number)
{
	char data[8 * KIB];
	return fi_tinjectdata(net.ep, fill(data, length, number), length, number, peers[1], 1);
}

static void receive_in_order(size_t count)
{
	char data[8 * KIB];
	struct op op = { 0 };
	EACH(i, rank == 1 ? count : 0) {
		POST(fi_trecv(net.ep, data, length, NULL, ANY, 1, 0, &op));
		FINISH(&op);
		EQUAL(op.entry.data, i);
		VERIFY(data, length, i);
	}
}

CASE(flood_ends_within_the_memory_limit, .seconds = 180, .except = LIBFABRIC_2 | QUICK_GUEST)
{
	struct rlimit memory = { 600000 * KIB, 600000 * KIB };
	OK(setrlimit(RLIMIT_AS, &memory));
	capture_errors();
	JOIN();
	length = 8 * KIB;
	/* What the receiver holds, and what waits at the sender. */
	size_t count = flood_sleeper(inject, memory.rlim_cur / 4 / length + 4096);
	COMPARE(count * length, >, memory.rlim_cur / 8);
	receive_in_order(count);
	EQUAL(errors_with(WARNING), rank);
}

/* The target is full, yet it serves one-sided operations. */
static void flood_of(size_t len)
{
	struct remote_buffer remotes[2];
	uint64_t cell = 7, one = 1, value;
	capture_errors();
	JOIN();
	expose(&cell, sizeof cell, remotes);
	length = len;
	size_t count = flood_sleeper(inject, 2 * MIB / (len + 64) + 8192);
	if (rank == 0) {
		RUN(fi_fetch_atomic(net.ep, &one, 1, NULL, &value, NULL, peers[1], remotes[1].address, remotes[1].key, FI_UINT64, FI_SUM, &op));
		EQUAL(value, 7);
		RUN(fi_read(net.ep, &value, 8, NULL, peers[1], remotes[1].address, remotes[1].key, &op));
		EQUAL(value, 8);
	}
	barrier();
	receive_in_order(count);
	EQUAL(errors_with(WARNING), rank);
}
CASE(flood_of_long_injects, .env = "FI_WEFT_MAX_UNEXPECTED=2m", .also = NO_DATAGRAMS | DEVICES) { flood_of(8 * KIB); }
CASE(flood_of_empty_messages, .env = "FI_WEFT_MAX_UNEXPECTED=2m") { flood_of(0); }

CASE(flood_holds_back_only_the_triggers_that_send_messages, .env = "FI_WEFT_MAX_UNEXPECTED=1m")
{
	struct remote_buffer remotes[2];
	static char last[8 * KIB];
	uint64_t cell = 0, value = 5;
	JOIN(.caps = FI_TRIGGER);
	expose(&cell, sizeof cell, remotes);
	length = sizeof last;
	size_t count = flood_sleeper(inject, 8192);
	struct op ops[2] = { 0 };
	if (rank == 0) {
		struct fid_cntr *cntr = open_counter();
		EACH(i, 2) {
			ops[i].context.event_type = FI_TRIGGER_THRESHOLD;
			ops[i].context.trigger.threshold = (struct fi_trigger_threshold){ cntr, 1 + i };
		}
		struct iovec message = { fill(last, length, count), length }, word = { &value, 8 };
		struct fi_rma_iov to = { remotes[1].address, 8, remotes[1].key };
		OK(fi_tsendmsg(net.ep, &(struct fi_msg_tagged){ &message, NULL, 1, peers[1], 1, 0, &ops[0], count }, FI_TRIGGER | FI_REMOTE_CQ_DATA));
		OK(fi_writemsg(net.ep, &(struct fi_msg_rma){ &word, NULL, 1, peers[1], &to, 1, &ops[1] }, FI_TRIGGER | FI_DELIVERY_COMPLETE));
		OK(fi_cntr_add(cntr, 2));
		FINISH(&ops[1]);
	}
	barrier();
	EQUAL(cell, rank == 1 ? value : 0);
	receive_in_order(count + 1);
	if (rank == 0)
		FINISH(&ops[0]);
}

static struct remote_buffer targets[2];

static ssize_t write_with_data(size_t number)
{
	return fi_inject_writedata(net.ep, &number, 8, number, peers[1], targets[1].address, targets[1].key);
}

CASE(flood_of_completion_entries, .env = "FI_WEFT_MAX_UNEXPECTED=2m")
{
	struct fi_cq_tagged_entry entry;
	uint64_t cell = 0;
	JOIN();
	expose(&cell, sizeof cell, targets);
	size_t count = flood_sleeper(write_with_data, 2 * MIB / sizeof entry + 8192);
	EACH(i, rank == 1 ? count : 0) {
		ssize_t got;
		while ((got = fi_cq_read(net.cq, &entry, 1)) == -FI_EAGAIN)
			;
		EQUAL(got, 1);
		EQUAL(entry.data, i);
	}
	EQUAL(cell, rank == 1 ? count - 1 : 0);
}

static char *announced;

static ssize_t announce(size_t number)
{
	return fi_tsendmsg(net.ep, &(struct fi_msg_tagged){ &(struct iovec){ announced, 128 * KIB }, NULL, 1, peers[1], number }, 0);
}

CASE(flood_of_announcements, .env = "FI_WEFT_MAX_UNEXPECTED=1m", .seconds = 120, .except = QUICK_GUEST)
{
	struct op op = { 0 };
	JOIN(.bind_flags = rank == 0 ? FI_SELECTIVE_COMPLETION : 0);
	announced = pattern(128 * KIB, 5);
	size_t count = flood_sleeper(announce, MIB / 64 + 8192);
	char *data = calloc(1, 64);
	/* Only the start of each is wanted. */
	EACH(i, rank == 1 ? count : 0) {
		POST(fi_trecv(net.ep, data, 64, NULL, ANY, 0, ~0ul, &op));
		EQUAL(outcome(&op), FI_ETRUNC);
		EQUAL(op.entry.tag, i);
		VERIFY(data, 64, 5);
	}
}
