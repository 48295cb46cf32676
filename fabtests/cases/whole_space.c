/* One region over all of a process's addresses. */
#include "harness.h"
#include <linux/capability.h>
#include <sys/resource.h>

enum { LONG = 512 * KIB };
static const size_t sizes[] = { 8, 20000, LONG };
static uint64_t key;
static struct fid_mr *mr;

/* Returns the address of a new mapping of rank 1's. */
static char *join_with_mapping(size_t len)
{
	char *both[2], *mine = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	JOIN();
	key = region(NULL, SIZE_MAX, FI_REMOTE_READ | FI_REMOTE_WRITE, &mr).key;
	warm_up();
	gather(&mine, sizeof mine, both);
	return both[1];
}

static int write_to(char *at, size_t len, uint64_t seed)
{
	struct op op = { 0 };
	void *data = pattern(len, seed);
	POST(fi_write(net.ep, data, len, NULL, peers[1], (uintptr_t)at, key, &op));
	int error = outcome(&op);
	free(data);
	return error;
}

static int read_from(char *at, size_t len, uint64_t seed)
{
	static char data[LONG];
	struct op op = { 0 };
	POST(fi_read(net.ep, data, len, NULL, peers[1], (uintptr_t)at, key, &op));
	int error = outcome(&op);
	if (!error)
		VERIFY(data, len, seed);
	return error;
}

static int update(char *at, enum fi_op how)
{
	struct op op = { 0 };
	uint64_t zero = 0, earlier;
	POST(fi_fetch_atomic(net.ep, &zero, 1, NULL, &earlier, NULL, peers[1], (uintptr_t)at, key, FI_UINT64, how, &op));
	return outcome(&op);
}

static void pinned_on_demand(void)
{
	/* warm_up's messages are eager. */
	if (place == SHM || (place == VERBS && device_has(RC)))
		COMPARE(counter(place == SHM ? "shm" : "verbs", "direct_bytes"), >=, 4 * LONG);
}

CASE(whole_space_follows_pages_that_are_replaced, .after = pinned_on_demand)
{
	char *memory = join_with_mapping(LONG);
	EACH(round, 9) {
		size_t len = sizes[round % COUNT(sizes)];
		if (rank == 1)
			fill(mmap(memory, LONG, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0), len, ~round);
		barrier();
		if (rank == 0)
			OK(read_from(memory, len, ~round) || write_to(memory, len, round));
		barrier();
		if (rank == 1)
			VERIFY(memory, len, round);
	}
	/* What was pinned for an operation goes with it. */
	for (double end = now() + 10 * patience; rank == 1 && status_kib("VmPin") + status_kib("VmLck") > 16 * 1024; progress())
		CHECK(now() < end);
	barrier();
	OK(fi_close(&mr->fid));
	barrier();
	EACH(i, rank ? 0 : COUNT(sizes))
		EQUAL(write_to(memory, sizes[i], 0), FI_EKEYREJECTED);
	barrier();
}

/* The mapping has three parts: one that can be written, one that can only be read, and a hole. */
CASE(whole_space_fails_only_the_operation_with_a_bad_address)
{
	char *memory = join_with_mapping(3 * LONG), *constant = memory + LONG, *hole = memory + 2 * LONG;
	own(&mr->fid);
	if (rank == 1)
		OK(mprotect(fill(constant, LONG, 1), LONG, PROT_READ) || mprotect(hole, LONG, PROT_NONE));
	barrier();
	EACH(i, rank ? 0 : COUNT(sizes)) {
		char *bad[] = { NULL, hole, hole - 4, (char *)-4, (char *)(1ul << 63) };
		size_t len = sizes[i];
		EACH(j, place == VERBS ? 3 : COUNT(bad)) {
			EQUAL(write_to(bad[j], len, 0), FI_EACCES);
			EQUAL(read_from(bad[j], len, 0), FI_EACCES);
			EQUAL(update(bad[j], i ? FI_SUM : FI_ATOMIC_READ), FI_EACCES);
		}
		CHECK(write_to(constant, len, 0) == FI_EACCES && update(constant, FI_SUM) == FI_EACCES);
		OK(read_from(constant, len, 1) || update(constant, FI_ATOMIC_READ));
		OK(write_to(memory, len, i) || update(memory, FI_SUM) || read_from(memory, len, i));
	}
	barrier();
}

CASE(whole_space_works_past_the_limit_on_locked_memory, .on = VERBS, .needs = RC, .except = QUICK_GUEST)
{
	give_up(CAP_IPC_LOCK);
	OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 8 * MIB, 8 * MIB }));
	char *memory = join_with_mapping(12 * MIB);
	own(&mr->fid);
	if (rank == 0)
		OK(write_to(memory, 12 * MIB, 1));
	barrier();
	if (rank == 1)
		VERIFY(memory, 12 * MIB, 1);
}
