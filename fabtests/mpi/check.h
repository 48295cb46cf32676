/* What the checked jobs share. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

/* The word that one rank has for another. No two places or rounds are likely to agree. */
static inline unsigned word(int from, int to, int round, int index)
{
	return (((from * 31u + to) * 31u + round) * 1000003u + index) * 2654435761u;
}

static inline unsigned *new_words(size_t count)
{
	unsigned *words = (unsigned *)calloc(count, sizeof *words);
	if (!words)
		MPI_Abort(MPI_COMM_WORLD, 2);
	return words;
}
