/* Each rank puts to the next rank's window, gets the words back and sends them as a message too. All count on rank 0. */
#include "check.h"

enum { MOST = 65536, ADDITIONS = 20 };

static int rank, ranks;

static long put_and_get(void)
{
	int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
	unsigned *exposed = new_words(MOST), *out = new_words(MOST), *back = new_words(MOST);
	long wrong = 0;
	MPI_Win window;
	MPI_Win_create(exposed, MOST * sizeof *exposed, sizeof *exposed, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
	for (int words = 1; words <= MOST; words *= 16) {
		for (int i = 0; i < words; i++)
			out[i] = word(rank, next, words, i);
		MPI_Win_fence(0, window);
		MPI_Put(out, words, MPI_UNSIGNED, next, 0, words, MPI_UNSIGNED, window);
		MPI_Win_fence(0, window);
		MPI_Get(back, words, MPI_UNSIGNED, next, 0, words, MPI_UNSIGNED, window);
		MPI_Win_fence(0, window);
		for (int i = 0; i < words; i++)
			wrong += (exposed[i] != word(previous, rank, words, i)) + (back[i] != out[i]);
		MPI_Sendrecv(out, words, MPI_UNSIGNED, next, 0, back, words, MPI_UNSIGNED, previous, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		for (int i = 0; i < words; i++)
			wrong += back[i] != word(previous, rank, words, i);
	}
	MPI_Win_free(&window);
	free(exposed);
	free(out);
	free(back);
	return wrong;
}

/* Every value from 0 up must be fetched once, so the sum of those fetched is known. */
static long fetch_and_add(void)
{
	static _Alignas(64) long counter;
	long one = 1, fetched, sum = 0, total = (long)ranks * ADDITIONS;
	MPI_Info info;
	MPI_Win window;
	MPI_Info_create(&info);
	MPI_Info_set(info, "accumulate_ops", "same_op");
	MPI_Win_create(&counter, sizeof counter, sizeof counter, info, MPI_COMM_WORLD, &window);
	MPI_Info_free(&info);
	MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
	for (int i = 0; i < ADDITIONS; i++) {
		MPI_Fetch_and_op(&one, &fetched, MPI_LONG, 0, 0, MPI_SUM, window);
		MPI_Win_flush(0, window);
		sum += fetched;
	}
	MPI_Win_unlock(0, window);
	MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
	MPI_Win_free(&window);
	return (sum != total * (total - 1) / 2) + (rank == 0 && counter != total);
}

int main(int count, char **arguments)
{
	MPI_Init(&count, &arguments);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	long wrong = put_and_get();
	wrong += fetch_and_add();
	printf("rank %d: %ld wrong words\n", rank, wrong);
	MPI_Finalize();
	return wrong != 0;
}
