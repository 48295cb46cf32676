/*
 * Usage: gpu LIBCUDA BYTES
 *
 * Times one message between two processes' host memory and one between their device memory, and the plain copies to
 * compare them with. The stand-in's copies are made as slow as the link, and take no CPU.
 */
#include "pair.h"

#include <dlfcn.h>

#include "../fabtests/cuda/stand_in.h"

enum { ROUNDS = 15 };
static struct cuda cuda;
static size_t size;

static int ascending(const void *a, const void *b)
{
	return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

#define MEDIAN(work) ({                                 \
	double times[ROUNDS];                           \
	for (int round = 0; round < ROUNDS; round++) {  \
		double start = now();                   \
		work;                                   \
		times[round] = now() - start;           \
	}                                               \
	qsort(times, ROUNDS, sizeof *times, ascending); \
	times[ROUNDS / 2];                              \
})

/* From the leader, until it hears that the message is there. */
static void pass(char *buffer)
{
	if (leader) {
		expect_one(8, 2);
		POST(&me, fi_tsend(me.ep, buffer, size, NULL, peer, 1, contexts[1]));
		await(&me, &me.done, 1);
		await(&me, &me.received, 1);
	} else {
		POST(&me, fi_trecv(me.ep, buffer, size, NULL, FI_ADDR_UNSPEC, 1, 0, contexts[0]));
		await(&me, &me.received, 1);
		send_one(8, 2);
	}
}

int main(int argc, char **argv)
{
	const char *names[] = CUDA_NAMES;
	void *context, *device[2];
	double link, theirs;

	EXPECT(argc == 3);
	argv++;
	find_partner(&argv);
	void *library = dlopen(argv[0], RTLD_NOW);
	EXPECT(library);
	for (size_t i = 0; i < sizeof names / sizeof *names; i++)
		EXPECT(((void **)&cuda)[i] = dlsym(library, names[i]));
	struct stand_in *stand_in = dlsym(library, "stand_in");
	size = atol(argv[1]);
	EXPECT(!cuda.init(0) && !cuda.retain(&context, 0) && !cuda.push(context));
	EXPECT(!cuda.allocate(&device[0], size) && !cuda.allocate(&device[1], size));
	meet(FI_TAGGED | FI_HMEM, size);
	char *host = memset(aligned_alloc(4096, size), 1 + leader, size);
	EXPECT(!cuda.put(device[0], host, size));

	link = MEDIAN(pass(host));
	swap(&link, &theirs, sizeof link);
	if (stand_in)
		stand_in->bytes_per_second = size / (leader ? link : theirs), stand_in->moves_only_edges = true;
	double message = MEDIAN(pass(device[0]));
	EXPECT(!cuda.get(host, device[0], size) && host[0] == 2 && host[size - 1] == 2);
	if (leader)
		printf("message %g\nlink %g\n", message, link);
	if (leader && !stand_in) {
		EXPECT(!cuda.pin(host, size, 0));
		double up = MEDIAN(EXPECT(!cuda.put(device[0], host, size) && !cuda.synchronize()));
		double down = MEDIAN(EXPECT(!cuda.get(host, device[0], size)));
		printf("pinned %g\n", up > down ? up : down);
		printf("within %g\n", MEDIAN(EXPECT(!cuda.copy(device[1], device[0], size) && !cuda.synchronize())));
	}
	return part();
}
