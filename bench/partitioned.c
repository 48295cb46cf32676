/* partitioned [WORDS]: two ranks. Prints the seconds that one partitioned transfer of 256 pieces takes. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define PIECES 256
#define WARM_UP 20
#define ROUNDS 200

int main(int argc, char **argv)
{
	int words = argc > 1 ? atoi(argv[1]) : 8;
	long *data = calloc(PIECES * words, sizeof(*data));
	MPI_Request request;
	double start = 0;
	int rank;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	if (rank == 0)
		MPI_Psend_init(data, PIECES, words, MPI_LONG, 1, 0, MPI_COMM_WORLD, MPI_INFO_NULL, &request);
	else
		MPI_Precv_init(data, PIECES, words, MPI_LONG, 0, 0, MPI_COMM_WORLD, MPI_INFO_NULL, &request);
	for (long round = 0; round < WARM_UP + ROUNDS; round++) {
		if (round == WARM_UP)
			start = MPI_Wtime();
		MPI_Start(&request);
		for (int piece = 0; rank == 0 && piece < PIECES; piece++) {
			for (int at = piece * words; at < (piece + 1) * words; at++)
				data[at] = round + at;
			MPI_Pready(piece, request);
		}
		MPI_Wait(&request, MPI_STATUS_IGNORE);
		for (int at = 0; at < PIECES * words; at++)
			if (data[at] != round + at)
				MPI_Abort(MPI_COMM_WORLD, 1);
	}
	if (rank == 0)
		printf("%g\n", (MPI_Wtime() - start) / ROUNDS);
	MPI_Request_free(&request);
	return MPI_Finalize();
}
