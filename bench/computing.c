/*
 * computing WORK:SIZE...
 *
 * Times work between two processes of one host, of which one stops polling, and prints "WORK:SIZE SECONDS" for the
 * median round. Before each round both poll for 100 ms. The work is listed in `works` below.
 */
#include "pair.h"

#include <glob.h>
#include <stdatomic.h>
#include <sys/mman.h>

#define ROUNDS 9
/* A provider that needs the computing process's polls gets them after this long. */
#define LONGEST_COMPUTATION 0.05

static struct { _Atomic double start, seconds; atomic_int arrivals; } *board;

static void poll_for(double seconds)
{
	for (double until = now() + seconds; now() < until;)
		poll_once(&me);
}

static void spin_for(double seconds)
{
	for (double until = now() + seconds; now() < until;)
		continue;
}

/* A barrier that keeps polling, and has no system call to leave the two apart. */
static void agree(void)
{
	static int expected;

	expected += 2;
	for (board->arrivals++; board->arrivals < expected;)
		poll_once(&me);
}

static void begin(void)
{
	if (leader)
		board->seconds = 0;
	poll_for(0.1);
	agree();
}

/* Until the other process has its time, with a poll at this interval. */
static void compute(double interval)
{
	for (double next = now() + interval; !board->seconds;)
		if (now() > next) {
			poll_once(&me);
			next += interval < LONGEST_COMPUTATION ? interval : 0;
		}
}

/* Until the last of `count` messages has come from a sender that computes. */
static void sent(size_t size, int count)
{
	int pending = 0;

	for (int i = 0; !leader && i < count; i++)
		expect_one(size, i);
	begin();
	if (leader) {
		board->start = now();
		for (int i = 0; i < count; i++)
			pending += send_one(size, i);
		compute(LONGEST_COMPUTATION);
		await(&me, &me.done, pending);
	} else {
		await(&me, &me.received, count);
		board->seconds = now() - board->start;
		EXPECT(!memcmp(in, out, size));
	}
}

/* From posting the receive for a message that is announced, until its sender is done. The receiver computes. */
static void announced(size_t size, int unused)
{
	int pending = leader ? send_one(size, 0) : 0;

	(void)unused;
	begin();
	if (leader) {
		await(&me, &me.done, pending);
		while (!board->start)
			poll_once(&me);
		board->seconds = now() - board->start;
	} else {
		board->start = now();
		expect_one(size, 0);
		compute(LONGEST_COMPUTATION);
		await(&me, &me.received, 1);
		EXPECT(!memcmp(in, out, size));
	}
}

static double one_sided(size_t size, int kind)
{
	struct fi_rma_iov target = { theirs.addr, size, theirs.key };
	struct fi_msg_rma put = { &(struct iovec){ out, size }, &desc, 1, peer, &target, 1, contexts[1], 0 };
	double start = now();

	if (kind == 'w')
		POST(&me, fi_writemsg(me.ep, &put, FI_COMPLETION | FI_DELIVERY_COMPLETE));
	else if (kind == 'r')
		POST(&me, fi_read(me.ep, in, size, desc, peer, theirs.addr, theirs.key, contexts[1]));
	else
		POST(&me, fi_fetch_atomic(me.ep, out, 1, desc, in, desc, peer, theirs.addr + spare, theirs.key, FI_UINT64,
					  FI_SUM, contexts[1]));
	await(&me, &me.done, 1);
	return now() - start;
}

/* The mean of `count` operations, a little apart, on a target that polls at this interval. */
static void served(size_t size, int kind, int count, double interval)
{
	double sum = 0;

	begin();
	if (!leader)
		return compute(interval);
	for (int i = 0; i < count; i++) {
		spin_for(0.0007);
		sum += one_sided(size, kind);
	}
	board->seconds = sum / count;
}

static void first(size_t size, int kind) { served(size, kind, 1, LONGEST_COMPUTATION); }
static void seldom(size_t size, int kind) { served(size, kind, 20, 0.005); }
static void polled(size_t size, int kind) { served(size, kind, 20, 0); }

/* How often the process's other threads have gone to sleep. */
static long sleeps(void)
{
	char line[256];
	long sum = 0, count;
	glob_t found;

	EXPECT(!glob("/proc/self/task/*/status", 0, NULL, &found));
	for (size_t i = 0; i < found.gl_pathc; i++) {
		FILE *file = fopen(found.gl_pathv[i], "r");

		while (atoi(found.gl_pathv[i] + strlen("/proc/self/task/")) != getpid() && fgets(line, sizeof(line), file))
			sum += sscanf(line, "voluntary_ctxt_switches: %ld", &count) == 1 ? count : 0;
		fclose(file);
	}
	globfree(&found);
	return sum;
}

/* Prints a rate, and not a time: of a process that polls in vain, one that passes messages, or one that sleeps. */
static void wake_ups(size_t size, int kind)
{
	enum { SECONDS = 3 };
	long before;

	begin();
	before = sleeps();
	for (double until = now() + SECONDS; kind == 'm' && !(leader ? now() > until : *in == 0);)
		ping_pong(size);
	if (kind == 'm' && leader) {
		expect_one(size, 0);
		POST(&me, fi_tinject(me.ep, "", 1, peer, 0));
		await(&me, &me.received, 1);
	}
	if (kind == 'p')
		poll_for(SECONDS);
	if (kind == 's')
		sleep(SECONDS);
	if (leader)
		board->seconds = (sleeps() - before) / (double)SECONDS;
}

static const struct work {
	const char *name;
	void (*round)(size_t size, int argument);
	int argument;
} works[] = {
	{ "1 sent", sent, 1 }, { "4 sent", sent, 4 }, { "20 sent", sent, 20 }, { "announced", announced, 0 },
	{ "first put", first, 'w' }, { "first get", first, 'r' }, { "first add", first, 'a' },
	{ "seldom put", seldom, 'w' }, { "seldom get", seldom, 'r' }, { "seldom add", seldom, 'a' },
	{ "polled put", polled, 'w' }, { "polled get", polled, 'r' }, { "polled add", polled, 'a' },
	{ "wake-ups polling", wake_ups, 'p' }, { "wake-ups passing", wake_ups, 'm' }, { "wake-ups idle", wake_ups, 's' },
	{ 0 },
};

static int compare(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double measure(const struct work *work, size_t size)
{
	int rounds = work->round == wake_ups ? 1 : ROUNDS;
	double seconds[ROUNDS];

	for (int i = 0; i < rounds; i++) {
		memset(out, i + 1, size);
		*in = i + 2;
		board->start = 0;
		agree();
		work->round(size, work->argument);
		agree();
		seconds[i] = board->seconds;
		agree();
	}
	qsort(seconds, rounds, sizeof(*seconds), compare);
	return seconds[rounds / 2];
}

int main(int argc, char **argv)
{
	EXPECT(argc > 1);
	board = mmap(NULL, sizeof(*board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	argv++;
	find_partner(&argv);
	alarm(900);
	meet(FI_TAGGED | FI_MSG | FI_RMA | (getenv("WEFT_BENCH_NO_ATOMICS") ? 0 : FI_ATOMIC), 1 << 20);
	/* This earns a connection. */
	sent(1 << 20, 1);
	for (; *argv; argv++) {
		const char *size = strchr(*argv, ':');
		const struct work *work = works;
		double value;

		while (work->name && size && strncmp(*argv, work->name, size - *argv))
			work++;
		EXPECT(work->name && size && atol(size + 1) <= 1 << 20);
		value = measure(work, atol(size + 1));
		if (leader)
			printf("%s %g\n", *argv, value);
	}
	return part();
}
