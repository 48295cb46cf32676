/* Counters that are bound late, and writes that the target counts. */
#include "harness.h"

static char memory[MIB];
static struct remote_buffer remotes[2];

static void put(size_t len, uint64_t seed)
{
	void *data = pattern(len, seed);
	RUN(fi_write(net.ep, data, len, NULL, peers[1], remotes[1].address, remotes[1].key, &op));
	free(data);
}

/* Rank 0 already has an rkey that says nothing of counting. */
CASE(counter_bound_after_enabling_counts_what_follows, .also = NO_DATAGRAMS | DEVICES)
{
	JOIN(.caps = FI_RMA_EVENT, .threading = FI_THREAD_COMPLETION);
	expose(memory, sizeof memory, remotes);
	warm_up();
	if (rank == 0)
		put(64 * KIB, 1);
	barrier();
	EACH(i, 2) {
		OK(fi_cntr_open(net.domain, &(struct fi_cntr_attr){ .wait_obj = FI_WAIT_UNSPEC }, &net.counters[i], NULL));
		OK(fi_ep_bind(net.ep, &net.counters[i]->fid, i ? (rank ? FI_REMOTE_READ : FI_READ) : rank ? FI_REMOTE_WRITE : FI_WRITE));
	}
	EQUAL(fi_ep_bind(net.ep, &net.counters[0]->fid, rank ? FI_REMOTE_WRITE : FI_WRITE), -FI_EINVAL);
	barrier();
	EACH(i, rank ? 0 : 6) {
		size_t len = i % 2 ? 64 * KIB : 8;
		put(len, i);
		RUN(fi_read(net.ep, memory, len, NULL, peers[1], remotes[1].address, remotes[1].key, &op));
	}
	EACH(i, 2)
		OK(fi_cntr_wait(net.counters[i], 6, -1));
	barrier();
	CHECK(fi_cntr_read(net.counters[0]) == 6 && fi_cntr_read(net.counters[1]) == 6);
	VERIFY(memory, 64 * KIB, 5);
}

static void went_straight(void)
{
	COMPARE(counter(place == SHM ? "shm" : "verbs", "direct_bytes"), >=, 4 * sizeof memory);
}

static void count_long_writes(bool on_region)
{
	struct fid_mr *mr;
	JOIN(.caps = FI_RMA_EVENT, .counters = !on_region);
	struct fid_cntr *cntr = on_region ? open_counter() : net.counters[REMOTELY_WRITTEN];
	remotes[rank] = region(memory, sizeof memory, FI_REMOTE_WRITE, &mr);
	own(&mr->fid);
	if (on_region)
		OK(fi_mr_bind(mr, &cntr->fid, FI_REMOTE_WRITE));
	gather(&remotes[rank], sizeof *remotes, remotes);
	EACH(i, 4) {
		if (rank == 0) {
			put(sizeof memory, i);
		} else {
			OK(fi_cntr_wait(cntr, i + 1, -1));
			VERIFY(memory, sizeof memory, i);
		}
		barrier();
	}
	EQUAL(fi_cntr_read(cntr), rank ? 4 : 0);
}
CASE(counter_of_a_region_lets_writes_go_straight, .on = SHM | VERBS, .needs = RC, .env = "FI_WEFT_DATAGRAMS=0", .after = went_straight)
{
	count_long_writes(true);
}
CASE(counter_of_an_endpoint_lets_writes_go_straight, .on = SHM | VERBS, .needs = RC, .env = "FI_WEFT_DATAGRAMS=0", .after = went_straight,
     .except = QUICK_GUEST)
{
	count_long_writes(false);
}
