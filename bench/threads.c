/*
 * threads
 *
 * Prints the seconds for each 8-byte message of one thread, and then of two together. Each thread passes messages
 * between two endpoints of its own, each with its own queue. All are in one FI_THREAD_SAFE domain.
 */
#include "fabric.h"

#include <pthread.h>
#include <unistd.h>

#define SECONDS 0.5

static struct lane {
	struct side from, to;
	long messages;
} __attribute__((aligned(128))) lanes[2];

static void *run(void *argument)
{
	struct lane *lane = argument;
	struct fi_context2 context;
	long count = 0, got;

	for (double until = now() + SECONDS; count % 64 || now() < until; count++) {
		POST(&lane->to, fi_trecv(lane->to.ep, &got, sizeof(got), NULL, FI_ADDR_UNSPEC, 0, 0, &context));
		while (fi_tinject(lane->from.ep, &count, sizeof(count), 0, 0) == -FI_EAGAIN)
			poll_once(&lane->from), poll_once(&lane->to);
		while (!lane->to.received)
			poll_once(&lane->from), poll_once(&lane->to);
		lane->to.received--;
		EXPECT(got == count);
	}
	lane->messages = count;
	return NULL;
}

static double measure(int count)
{
	pthread_t threads[2];
	long messages = 0;

	for (int i = 0; i < count; i++)
		EXPECT(!pthread_create(&threads[i], NULL, run, &lanes[i]));
	for (int i = 0; i < count; i++) {
		pthread_join(threads[i], NULL);
		messages += lanes[i].messages;
	}
	return SECONDS / messages;
}

int main(void)
{
	struct side shared = { .threading = FI_THREAD_SAFE };

	alarm(60);
	for (struct lane *lane = lanes; lane < lanes + 2; lane++) {
		lane->from = shared;
		open_side(&lane->from, FI_TAGGED);
		shared = lane->to = lane->from;
		open_side(&lane->to, FI_TAGGED);
		insert(&lane->from, lane->to.name);
		insert(&lane->to, lane->from.name);
	}
	measure(2);
	printf("%g ", measure(1));
	printf("%g\n", measure(2));
	for (struct lane *lane = lanes; lane < lanes + 2; lane++)
		fi_close(&lane->from.ep->fid), fi_close(&lane->to.ep->fid);
	return 0;
}
