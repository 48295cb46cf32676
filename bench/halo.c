/*
 * halo SIZE MICROSECONDS STEPS
 *
 * Prints the seconds for one step of a halo exchange under MPI. Each rank of a ring starts FACES messages of SIZE bytes
 * to and from its neighbours, computes, and waits for them. The ranks take turns to compute half as long again, as in
 * a job that is not quite balanced.
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FACES 12

/* A fixed amount of work, so that whatever else takes the core shows. */
static void compute(long turns)
{
	for (volatile long turn = 0; turn < turns; turn++)
		continue;
}

static long turns_in(double seconds)
{
	double least = 1;

	for (int i = 0; i < 20; i++) {
		double start = MPI_Wtime();

		compute(200000);
		start = MPI_Wtime() - start;
		least = start < least ? start : least;
	}
	return seconds / least * 200000;
}

int main(int argc, char **argv)
{
	MPI_Request requests[2 * FACES];
	MPI_Status statuses[2 * FACES];
	int rank, ranks;
	double start = 0;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	if (argc != 4)
		MPI_Abort(MPI_COMM_WORLD, 2);
	size_t size = atol(argv[1]);
	long turns = turns_in(atof(argv[2]) * 1e-6), steps = atol(argv[3]);
	char *out = calloc(FACES, size), *in = calloc(FACES, size);

	MPI_Bcast(&turns, 1, MPI_LONG, 0, MPI_COMM_WORLD);
	for (long step = -steps / 4; step < steps; step++) {
		if (!step)
			start = MPI_Wtime();
		for (int face = 0; face < FACES; face++) {
			int away = face % 2 ? 1 : ranks - 1;

			out[face * size + size - 1] = step;
			MPI_Irecv(in + face * size, size, MPI_CHAR, (rank + ranks - away) % ranks, face, MPI_COMM_WORLD, &requests[face]);
		}
		for (int face = 0; face < FACES; face++) {
			int away = face % 2 ? 1 : ranks - 1;

			MPI_Isend(out + face * size, size, MPI_CHAR, (rank + away) % ranks, face, MPI_COMM_WORLD, &requests[FACES + face]);
		}
		compute((step + rank) % 2 ? turns * 3 / 2 : turns);
		MPI_Waitall(2 * FACES, requests, statuses);
		for (int face = 0; face < FACES; face++)
			if (in[face * size + size - 1] != (char)step)
				MPI_Abort(MPI_COMM_WORLD, 1);
	}
	if (!rank)
		printf("%g\n", (MPI_Wtime() - start) / steps);
	return MPI_Finalize();
}
