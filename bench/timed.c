/*
 * timed [--listen PORT | --connect HOST PORT] WORK:SIZE...
 *
 * Times each piece of work between two processes, and prints "WORK:SIZE SECONDS" per operation.
 * With neither option it forks its partner. The work is listed in `works` below.
 */
#include "pair.h"

#define WINDOW 64
/* Every message of a window uses the same buffer, as in the OSU benchmarks. */
#define LONGEST (256 << 20)
#define LATE_MICROSECONDS 2000

static fi_addr_t group;
/* How long a run must be. Between emulated hosts one round can take this long, so there it is more. */
static double enough = 0.05;

static long latency(size_t size)
{
	ping_pong(size);
	return 2;
}

/* The receiver posts `count` receives and says so. The sender then sends, last tag first if `reverse`. */
static long burst(size_t size, int count, int reverse)
{
	int pending = 0;

	if (leader) {
		expect_one(0, count - 1);
		await(&me, &me.received, 1);
		for (int i = 0; i < count; i++)
			pending += send_one(size, reverse ? count - 1 - i : i);
		await(&me, &me.done, pending);
	} else {
		for (int i = 0; i < count; i++)
			expect_one(size, i);
		await(&me, &me.done, send_one(0, count - 1));
		await(&me, &me.received, count);
	}
	return count;
}

static long stream(size_t size)
{
	return burst(size, size <= 1 << 20 ? WINDOW : 2, 0);
}

/* As `stream`, but short enough for an emulated device. */
static long few(size_t size)
{
	return burst(size, 4, 0);
}

/* As `few`, with buffers that are in no region. */
static long unregistered(size_t size)
{
	static char *own;
	char *registered[] = { out, in };

	if (!own)
		own = calloc(1, LONGEST);
	out = in = own;
	burst(size, 4, 0);
	out = registered[0], in = registered[1];
	return 4;
}

static long single(size_t size)
{
	return burst(size, 1, 0);
}

static long match(size_t size)
{
	return burst(size, DEPTH, 1);
}

static long one_sided(size_t size, char kind, int count)
{
	for (int i = 0; leader && i < count; i++) {
		void *context = &contexts[1][i];

		if (kind == 'w')
			POST(&me, fi_write(me.ep, out, size, desc, peer, theirs.addr, theirs.key, context));
		else if (kind == 'r')
			POST(&me, fi_read(me.ep, in, size, desc, peer, theirs.addr, theirs.key, context));
		else
			POST(&me, fi_fetch_atomic(me.ep, out, 1, desc, in, desc, peer, theirs.addr + spare, theirs.key,
						  FI_UINT64, FI_SUM, context));
	}
	await(&me, &me.done, leader ? count : 0);
	return count;
}

static long put(size_t size) { return one_sided(size, 'w', 1); }
static long get(size_t size) { return one_sided(size, 'r', 1); }
static long add(size_t size) { return one_sided(size, 'a', 1); }
static long puts_(size_t size) { return one_sided(size, 'w', WINDOW); }
static long gets_(size_t size) { return one_sided(size, 'r', WINDOW); }
static long adds(size_t size) { return one_sided(size, 'a', WINDOW); }

static long put_with_data(size_t size)
{
	if (!leader)
		await(&me, &me.received, 1);
	POST(&me, fi_inject_writedata(me.ep, out, size, 1, peer, theirs.addr, theirs.key));
	if (leader)
		await(&me, &me.received, 1);
	return 2;
}

static long put_then_send(size_t size)
{
	expect_one(0, 0);
	if (!leader)
		await(&me, &me.received, 1);
	POST(&me, fi_write(me.ep, out, size, desc, peer, theirs.addr, theirs.key, contexts[1]));
	await(&me, &me.done, 1);
	send_one(0, 0);
	if (leader)
		await(&me, &me.received, 1);
	return 2;
}

/* The longest round trip of the latest `during`. A mean would hide one that waits for the whole transfer. */
static double longest_trip;

/* Makes 8-byte round trips for as long as one long transfer lasts. */
static long during(size_t size, int is_put)
{
	int goes_on = 1;

	longest_trip = 0;

	if (!leader && !is_put)
		expect_one(size, 1);
	if (leader && is_put)
		POST(&me, fi_write(me.ep, out, size, desc, peer, theirs.addr, theirs.key, contexts[1]));
	else if (leader)
		send_one(size, 1);
	for (char *word = in + spare; goes_on;) {
		double start = now();

		*word = 0;
		POST(&me, fi_trecv(me.ep, word, 8, desc, FI_ADDR_UNSPEC, 0, 0, contexts[0]));
		if (leader)
			POST(&me, fi_tinject(me.ep, me.done ? "last...." : "more....", 8, peer, 0));
		while (!*(volatile char *)word)
			poll_once(&me);
		await(&me, &me.received, 1);
		if (!leader)
			POST(&me, fi_tinject(me.ep, word, 8, peer, 0));
		goes_on = *word == 'm';
		if (now() - start > longest_trip)
			longest_trip = now() - start;
	}
	await(&me, leader ? &me.done : &me.received, leader || !is_put);
	return 1;
}

static long during_put(size_t size) { return during(size, 1); }
static long during_send(size_t size) { return during(size, 0); }

/* A size of 0 is a barrier. */
static long collective(size_t size)
{
	if (size)
		POST(&me, fi_allreduce(me.ep, out, size / 8, desc, in + spare, desc, group, FI_UINT64, FI_SUM, 0, contexts));
	else
		POST(&me, fi_barrier(me.ep, group, contexts));
	await(&me, &me.done, 1);
	return 1;
}

static long late(size_t size)
{
	for (double until = now() + LATE_MICROSECONDS * 1e-6; !leader && now() < until;)
		continue;
	return collective(size);
}

static const struct work {
	const char *name;
	/* Does one round, and returns how many operations that was. */
	long (*round)(size_t size);
	uint64_t caps;
	/* Whether the follower's buffer ends up with the leader's bytes. */
	int copies;
} works[] = {
	{ "latency", latency, 0, 1 }, { "first", latency, 0, 1 }, { "stream", stream, 0, 1 }, { "few", few, 0, 1 },
	{ "match", match, 0, 1 }, { "put", put, FI_RMA, 1 }, { "puts", puts_, FI_RMA, 1 }, { "get", get, FI_RMA, 0 },
	{ "gets", gets_, FI_RMA, 0 }, { "add", add, FI_ATOMIC, 0 }, { "adds", adds, FI_ATOMIC, 0 },
	{ "put-with-data", put_with_data, FI_RMA, 1 }, { "put-then-send", put_then_send, FI_RMA, 1 },
	{ "collective", collective, FI_COLLECTIVE, 0 }, { "late", late, FI_COLLECTIVE, 0 },
	{ "single", single, 0, 1 }, { "unregistered", unregistered, 0, 0 },
	{ "during-put", during_put, FI_RMA, 1 }, { "during-send", during_send, 0, 1 }, { 0 },
};

static const struct work *find(const char *text)
{
	const struct work *work = works;

	while (work->name && (strncmp(text, work->name, strlen(work->name)) || text[strlen(work->name)] != ':'))
		work++;
	EXPECT(work->name);
	return work;
}

/* Doubles the rounds until they take long enough to time. The shorter runs are the warm-up. */
static double measure(const struct work *work, size_t size)
{
	double seconds = 0, other;
	long operations = 0;

	memset(out, rand() % 255 + 1, size);
	for (long rounds = 1, again = 0; again++ < 2 || seconds < enough; rounds *= seconds < enough ? 2 : 1) {
		swap(&seconds, &other, sizeof(other));
		seconds = now();
		operations = 0;
		for (long i = 0; i < rounds; i++)
			operations += work->round(size);
		seconds = now() - seconds;
		swap(&seconds, &other, sizeof(other));
		if (!leader)
			seconds = other;
		if (!strcmp(work->name, "first"))
			break;
	}
	EXPECT(leader || !work->copies || !memcmp(in, out, size));
	return strncmp(work->name, "during", 6) ? seconds / operations : longest_trip;
}

static void join(void)
{
	struct fi_av_set_attr attr = { .count = 2, .start_addr = 0, .end_addr = 1, .stride = 1 };
	struct fi_eq_entry entry;
	struct fid_av_set *set;
	struct fid_mc *mc;
	uint32_t event;

	MUST(fi_av_set(me.av, &attr, &set, NULL));
	MUST(fi_av_set_addr(set, &group));
	MUST(fi_join_collective(me.ep, group, set, 0, &mc, NULL));
	while (fi_eq_read(me.eq, &event, &entry, sizeof(entry), 0) == -FI_EAGAIN)
		poll_once(&me);
	group = fi_mc_addr(mc);
}

int main(int argc, char **argv)
{
	size_t longest = 8, len;
	uint64_t caps = FI_TAGGED | FI_MSG;

	EXPECT(argc > 1);
	if (**++argv == '-')
		enough = 0.3;
	find_partner(&argv);
	alarm(600);
	for (char **item = argv; *item; item++) {
		caps |= find(*item)->caps;
		len = atol(strchr(*item, ':') + 1);
		longest = len > longest ? len : longest;
	}
	EXPECT(longest <= LONGEST);
	meet(caps, longest);
	if (caps & FI_COLLECTIVE)
		join();

	for (; *argv; argv++) {
		double seconds = measure(find(*argv), atol(strchr(*argv, ':') + 1));

		if (leader)
			printf("%s %g\n", *argv, seconds);
	}
	return part();
}
