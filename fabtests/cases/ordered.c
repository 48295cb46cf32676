/* Nothing overtakes a write, on an endpoint that asks for that. */
#include "harness.h"

#define ORDERS (FI_ORDER_RAW | FI_ORDER_WAW | FI_ORDER_SAW | FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAW)
enum { LONGEST = 300000 };

/* Each rank has a part of each other's memory. It writes there twice, reads, and says so, all without waiting. */
static void write_read_and_send(void)
{
	static const size_t sizes[] = { LONGEST, 8, 40000, 100000, 2000 };
	static char memory[3][LONGEST], first[LONGEST], second[LONGEST], back[LONGEST];
	struct remote_buffer remotes[MAX_RANKS];
	JOIN(.order = ORDERS);
	EQUAL(net.info->tx_attr->msg_order & ORDERS, ORDERS);
	CHECK(net.info->ep_attr->max_order_raw_size >= LONGEST && net.info->ep_attr->max_order_waw_size >= LONGEST);
	expose(memory, sizeof memory, remotes);
	EACH(round, place == VERBS ? SIZED(10, 200) : SIZED(100, 2000)) {
		int step = 1 + round % (ranks - 1), to = (rank + step) % ranks, from = (rank + ranks - step) % ranks;
		size_t earlier = sizes[round % 5], len = sizes[(round + round / 5 + 1) % 5];
		uint64_t at = rank * LONGEST, key = remotes[to].key, word;
		struct op ops[5] = { 0 };
		POST(fi_write(net.ep, fill(first, earlier, ~round), earlier, NULL, peers[to], at, key, &ops[0]));
		POST(fi_write(net.ep, fill(second, len, round), len, NULL, peers[to], at, key, &ops[1]));
		POST(fi_tsend(net.ep, NULL, 0, NULL, peers[to], 1, &ops[2]));
		POST(fi_fetch_atomic(net.ep, NULL, 1, NULL, &word, NULL, peers[to], at, key, FI_UINT64, FI_ATOMIC_READ, &ops[3]));
		POST(fi_read(net.ep, back, len, NULL, peers[to], at, key, &ops[4]));
		RUN(fi_trecv(net.ep, NULL, 0, NULL, peers[from], 1, 0, &op));
		VERIFY(memory[from], len, round);
		EACH(i, COUNT(ops))
			FINISH(&ops[i]);
		VERIFY(back, len, round);
		VERIFY(&word, sizeof word, round);
		barrier();
	}
}

static void long_ones_went_straight(void)
{
	if (place == SHM || (place == VERBS && device_has(RC)))
		COMPARE(counter(place == SHM ? "shm" : "verbs", "direct_bytes"), >=, LONGEST);
}

static void broke(void)
{
	COMPARE(counter(NULL, "connections_broken"), >, 0);
}

VARIANT(ordered_after_writes, write_read_and_send, .also = DEVICES, .after = long_ones_went_straight)
VARIANT(ordered_across_evictions, write_read_and_send, .ranks = 3, .cap = 1, .on = TCP | VERBS, .needs = RC, .env = "FI_WEFT_DATAGRAMS=0", .after = evicted)
VARIANT(ordered_across_carriers, write_read_and_send, .ranks = 3, .cap = 1, .on = VERBS, .after = used_datagrams)
VARIANT(ordered_across_breaks, write_read_and_send, .on = VERBS, .needs = RC, .env = "FI_WEFT_DATAGRAMS=0 FI_WEFT_IMITATE=faults:16", .after = broke)

/* The receiver takes the message only once it sees the write. */
CASE(ordered_write_does_not_wait_for_an_unmatched_message, .except = QUICK_GUEST)
{
	static char memory[LONGEST];
	struct remote_buffer remotes[2];
	struct op send = { 0 };
	JOIN(.order = ORDERS);
	expose(memory, sizeof memory, remotes);
	if (rank == 0) {
		POST(fi_tsend(net.ep, pattern(MIB, 1), MIB, NULL, peers[1], 1, &send));
		RUN(fi_write(net.ep, pattern(LONGEST, 2), LONGEST, NULL, peers[1], 0, remotes[1].key, &op));
	}
	barrier();
	if (rank == 1) {
		VERIFY(memory, LONGEST, 2);
		receive_checked(peers[0], MIB, 1);
	} else {
		FINISH(&send);
	}
}
