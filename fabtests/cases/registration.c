/* Buffers whose pages change behind weft's back. Raw system calls slip past any hook in libc. */
#include "harness.h"
#include <sys/syscall.h>

enum { LEN = 512 * KIB };
enum change { UNMAP, MAP_OVER, MAP_OVER_PART, REMAP_ONTO, REMAP_AWAY, ADVISE, BREAK, FREE, CHANGES };

static char *map(void *at, size_t len)
{
	long made = syscall(SYS_mmap, at, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0), -1, 0);
	CHECK(made != -1);
	return (char *)made;
}

static char *replace_pages(enum change change, char *buffer)
{
	switch (change) {
	case UNMAP:
		OK(syscall(SYS_munmap, buffer, LEN));
		return map(buffer, LEN);
	case MAP_OVER:
		return map(buffer, LEN);
	case MAP_OVER_PART:
		return map(buffer + LEN / 2, LEN / 4) - LEN / 2;
	case REMAP_ONTO:
		return (char *)syscall(SYS_mremap, map(NULL, LEN), LEN, LEN, MREMAP_MAYMOVE | MREMAP_FIXED, buffer);
	case REMAP_AWAY:
		CHECK(syscall(SYS_mremap, buffer, LEN, LEN, MREMAP_MAYMOVE | MREMAP_FIXED, map(NULL, LEN)) != -1);
		return map(buffer, LEN);
	case ADVISE:
		OK(syscall(SYS_madvise, buffer, LEN, MADV_DONTNEED));
		return buffer;
	case BREAK: {
		long top = syscall(SYS_brk, 0);
		/* malloc has since taken memory above the buffer, so start again at the new top. */
		if (top != (long)buffer + LEN)
			return (char *)sbrk(LEN + (-top & 0xffff)) + (-top & 0xffff);
		EQUAL(syscall(SYS_brk, buffer), (long)buffer);
		EQUAL(syscall(SYS_brk, top), top);
		return buffer;
	}
	default:
		free(buffer);
		return malloc(LEN);
	}
}

static void move(char *buffer, int sender, uint64_t seed)
{
	if (rank == sender) {
		RUN(fi_tsend(net.ep, fill(buffer, LEN, seed), LEN, NULL, peers[!rank], seed, &op));
	} else {
		RUN(fi_trecv(net.ep, buffer, LEN, NULL, ANY, seed, 0, &op));
		VERIFY(buffer, LEN, seed);
	}
}

static void never_stale(void)
{
	JOIN();
	warm_up();
	EACH(change, CHANGES) {
		char *buffer = change == FREE ? malloc(LEN) : map(NULL, LEN);
		EACH(turn, 6) {
			buffer = replace_pages(change, buffer);
			move(buffer, turn / 3, change * 10 + turn);
		}
	}
}
VARIANT(memory_is_never_stale, never_stale)
VARIANT(memory_is_never_stale_uncached, never_stale, .on = VERBS, .env = "FI_WEFT_MR_CACHE=0")

static long registrations_after(size_t sends)
{
	static long earlier;
	char *buffer = map(NULL, LEN);
	JOIN();
	EACH(i, sends)
		move(buffer, 0, i);
	barrier();
	close_port(&net);
	/* Each report has the process's total so far. */
	long sum = own_counter(NULL, "registrations"), total = sum - earlier;
	earlier = sum;
	return total;
}

CASE(memory_is_registered_once, .on = VERBS, .env = "FI_WEFT_DATAGRAMS=0")
{
	long first = registrations_after(1), second = registrations_after(1), third = registrations_after(30);
	COMPARE(second - first, >=, 1);
	/* On iWARP the target of a read must be open to remote writes, so it is registered for that read alone. */
	EQUAL(third - second, second - first + (rank == 1 && is_iwarp() ? 29 : 0));
}
