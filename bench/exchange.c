/*
 * exchange RANKS ROUNDS [visits|memory]
 *
 * Every rank sends every other one message of each size in each round, and checks what it receives.
 * It prints the seconds from the first message to the last, connection set-up included.
 *
 * With "visits", rank 0 sends to each of the others in turn and waits for its answer. It prints the seconds for one.
 * With "memory", it prints by how many bytes the host's shared memory has grown, 3 s after the last message.
 */
#include "fabric.h"

#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define MOST_RANKS 128
#define LONGEST 300000

static const size_t sizes[] = { 0, 8, 300, 5000, 20000, LONGEST };
static struct side me;
static struct { atomic_int arrived; sem_t turns[MOST_RANKS]; char names[MOST_RANKS][NAME_LEN]; } *board;
static int rank, ranks;

static void meet(void)
{
	static int meetings;

	board->arrived++;
	for (meetings++; board->arrived < meetings * ranks; usleep(1000))
		poll_once(&me);
}

static void exchange(char *out, char *in, void *desc, size_t size, int turn)
{
	static struct fi_context2 contexts[2][MOST_RANKS];

	memset(out, turn + rank, size);
	for (int step = 1; step < ranks; step++) {
		int to = (rank + step) % ranks, from = (rank + ranks - step) % ranks;

		POST(&me, fi_trecv(me.ep, in + from * LONGEST, size, desc, FI_ADDR_UNSPEC, from, 0, &contexts[0][from]));
		POST(&me, fi_tsend(me.ep, out, size, desc, to, rank, &contexts[1][to]));
	}
	await(&me, &me.done, ranks - 1);
	await(&me, &me.received, ranks - 1);
	for (int from = 0; from < ranks && size; from++, in += LONGEST)
		EXPECT(from == rank || (*in == (char)(turn + from) && !memcmp(in, in + 1, size - 1)));
}

/* The others sleep until it is their turn, so that the two that work have a core each. */
static void visit(char *data, void *desc, int turn)
{
	static struct fi_context2 contexts[2];
	int host = 1 + turn % (ranks - 1), other = rank ? 0 : host;

	if (rank && rank != host)
		return;
	EXPECT(rank ? !sem_wait(&board->turns[host]) : !sem_post(&board->turns[host]));
	POST(&me, fi_trecv(me.ep, data + 8, 8, desc, FI_ADDR_UNSPEC, other, 0, &contexts[0]));
	if (rank)
		await(&me, &me.received, 1);
	POST(&me, fi_tsend(me.ep, memset(data, turn, 8), 8, desc, other, rank, &contexts[1]));
	await(&me, &me.done, 1);
	if (!rank)
		await(&me, &me.received, 1);
	EXPECT(!memcmp(data, data + 8, 8));
}

static double shared_bytes(void)
{
	FILE *file = fopen("/proc/meminfo", "r");
	char line[256];
	double kib = 0;

	while (fgets(line, sizeof(line), file) && sscanf(line, "Shmem: %lf", &kib) != 1)
		continue;
	fclose(file);
	return 1024 * kib;
}

int main(int argc, char **argv)
{
	EXPECT(argc >= 3 && atoi(argv[1]) <= MOST_RANKS);
	int weighs = argc > 3 && !strcmp(argv[3], "memory"), visits = argc > 3 && !weighs;
	double shared = shared_bytes();
	int turns = atoi(argv[2]) * (visits ? 1 : sizeof(sizes) / sizeof(*sizes)), status = 0;

	ranks = atoi(argv[1]);
	board = mmap(NULL, sizeof(*board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	for (int other = 0; other < ranks; other++)
		sem_init(&board->turns[other], 1, 0);
	for (rank = ranks - 1; rank && fork(); rank--)
		continue;
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	alarm(300);
	open_side(&me, FI_TAGGED);
	char *memory = calloc(ranks + 1, LONGEST);
	void *desc = fi_mr_desc(region(&me, memory, (ranks + 1) * LONGEST));

	memcpy(board->names[rank], me.name, NAME_LEN);
	meet();
	for (int other = 0; other < ranks; other++)
		insert(&me, board->names[other]);
	meet();
	double start = now();

	for (int turn = 0; turn < turns; turn++)
		if (visits)
			visit(memory, desc, turn);
		else
			exchange(memory, memory + LONGEST, desc, sizes[turn % (sizeof(sizes) / sizeof(*sizes))], turn);
	meet();
	sleep(3 * weighs);
	if (!rank)
		printf("%g\n", weighs ? shared_bytes() - shared : (now() - start) / (visits ? turns : 1));
	if (weighs)
		meet();
	fi_close(&me.ep->fid);
	while (!rank && !status && wait(&status) > 0)
		continue;
	return status != 0;
}
