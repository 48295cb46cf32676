/* Two threads of each rank pass short and long messages round a ring, each on its own communicator. */
#include <pthread.h>

#include "check.h"

enum { THREADS = 2, ROUNDS = 4, MOST = 65536 };

struct thread {
	pthread_t id;
	int number;
	MPI_Comm comm;
	long wrong;
};

static int rank, ranks;

/* The threads use the same tags, so only the communicator keeps their messages apart. */
static void *exchange(void *argument)
{
	struct thread *own = argument;
	int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
	unsigned *out = new_words(MOST), *in = new_words(MOST);
	for (int words = 1; words <= MOST; words *= 16) {
		for (int round = 0; round < ROUNDS; round++) {
			int salt = round * THREADS + own->number, received;
			MPI_Status status;
			for (int i = 0; i < words; i++)
				out[i] = word(rank, next, salt, i);
			MPI_Sendrecv(out, words, MPI_UNSIGNED, next, round, in, MOST, MPI_UNSIGNED, previous, round, own->comm, &status);
			MPI_Get_count(&status, MPI_UNSIGNED, &received);
			own->wrong += received != words || status.MPI_SOURCE != previous;
			for (int i = 0; i < words; i++)
				own->wrong += in[i] != word(previous, rank, salt, i);
		}
	}
	free(out);
	free(in);
	return NULL;
}

int main(int count, char **arguments)
{
	struct thread threads[THREADS] = { 0 };
	long wrong = 0;
	int level;
	MPI_Init_thread(&count, &arguments, MPI_THREAD_MULTIPLE, &level);
	if (level != MPI_THREAD_MULTIPLE) {
		fprintf(stderr, "the library does not grant MPI_THREAD_MULTIPLE\n");
		MPI_Abort(MPI_COMM_WORLD, 2);
	}
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	for (int i = 0; i < THREADS; i++) {
		threads[i].number = i;
		MPI_Comm_dup(MPI_COMM_WORLD, &threads[i].comm);
	}
	for (int i = 0; i < THREADS; i++)
		if (pthread_create(&threads[i].id, NULL, exchange, &threads[i]))
			MPI_Abort(MPI_COMM_WORLD, 2);
	for (int i = 0; i < THREADS; i++) {
		pthread_join(threads[i].id, NULL);
		wrong += threads[i].wrong;
	}
	for (int i = 0; i < THREADS; i++)
		MPI_Comm_free(&threads[i].comm);
	printf("rank %d: %ld wrong words\n", rank, wrong);
	MPI_Finalize();
	return wrong != 0;
}
