/* scripts/demo's job: every rank sends to every other, at several sizes, and checks each word. */
#include "check.h"

int main(int count, char **arguments)
{
	enum { ROUNDS = 4, MOST = 65536 };
	int rank, ranks;
	long wrong = 0;
	MPI_Init(&count, &arguments);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	unsigned *out = new_words((size_t)ranks * MOST), *in = new_words((size_t)ranks * MOST);
	for (int words = 1; words <= MOST && !wrong; words *= 16) {
		for (int round = 0; round < ROUNDS; round++) {
			for (int i = 0; i < ranks * words; i++)
				out[i] = word(rank, i / words, round, i % words);
			MPI_Alltoall(out, words, MPI_UNSIGNED, in, words, MPI_UNSIGNED, MPI_COMM_WORLD);
			for (int i = 0; i < ranks * words; i++)
				wrong += in[i] != word(i / words, rank, round, i % words);
		}
		MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
		if (rank == 0)
			printf("all-to-all of %6zu bytes a pair, %d rounds: %ld wrong words\n", words * sizeof *out, ROUNDS, wrong);
	}
	free(out);
	free(in);
	MPI_Finalize();
	return wrong != 0;
}
