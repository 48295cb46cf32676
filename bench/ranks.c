/*
 * ranks WORK:SIZE...
 *
 * Times each piece of work between two MPI ranks, and prints "WORK:SIZE SECONDS" per message.
 *   latency  half a round trip
 *   stream   windows of messages from one buffer
 *   written  the same from a buffer each, which the sender writes first, as a program that has computed it would
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WINDOW 64
/* The most that a window of written buffers has. */
#define ROOM (8 << 20)

static char *out, *in;
static int rank;

static long latency(int size, int turn)
{
	if (rank)
		MPI_Recv(in, size, MPI_CHAR, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	*out = turn;
	MPI_Send(out, size, MPI_CHAR, !rank, 0, MPI_COMM_WORLD);
	if (!rank)
		MPI_Recv(in, size, MPI_CHAR, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	return 2;
}

static long window(int size, int turn, int is_written)
{
	int count = is_written && ROOM / size < WINDOW ? ROOM / size : WINDOW, stride = is_written * size;
	MPI_Request requests[WINDOW];
	MPI_Status statuses[WINDOW];

	*out = turn;
	for (int i = 0; i < count; i++) {
		if (rank)
			MPI_Irecv(in + i * stride, size, MPI_CHAR, 0, 0, MPI_COMM_WORLD, &requests[i]);
		else
			MPI_Isend(memset(out + i * stride, turn, stride), size, MPI_CHAR, 1, 0, MPI_COMM_WORLD, &requests[i]);
	}
	MPI_Waitall(count, requests, statuses);
	if (rank)
		MPI_Send(out, 0, MPI_CHAR, 0, 1, MPI_COMM_WORLD);
	else
		MPI_Recv(in, 0, MPI_CHAR, 1, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	return count;
}

/* Doubles the rounds until they take long enough to time. The shorter runs are the warm-up. */
static double measure(char work, int size)
{
	double seconds = 0;
	long messages = 0;

	for (int rounds = 1; seconds < 0.2; rounds *= 2) {
		messages = 0;
		seconds = MPI_Wtime();
		for (int turn = 0; turn < rounds; turn++) {
			messages += work == 'l' ? latency(size, turn) : window(size, turn, work == 'w');
			if (rank && in[work == 'w' ? size - 1 : 0] != (char)turn)
				MPI_Abort(MPI_COMM_WORLD, 1);
		}
		seconds = MPI_Wtime() - seconds;
		MPI_Bcast(&seconds, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
	}
	return seconds / messages;
}

int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	out = memset(aligned_alloc(4096, 2 * ROOM), 0, 2 * ROOM);
	in = out + ROOM;
	while (*++argv) {
		char *colon = strchr(*argv, ':');
		int size = colon ? atoi(colon + 1) : 0;

		if (size < 1 || size > ROOM)
			MPI_Abort(MPI_COMM_WORLD, 2);
		double seconds = measure(**argv, size);

		if (!rank)
			printf("%s %g\n", *argv, seconds);
	}
	return MPI_Finalize();
}
