/* Checked workloads for any number of ranks. */
#include "harness.h"

/* All messages of a pair have one tag, so each must meet the receive that was posted in its turn. */
void all_to_all(size_t rounds)
{
	static const size_t sizes[] = { 0, 8, 300, 5000, 20000, 300000 };
	enum { BURST = 3 };
	struct {
		struct op send, receive;
		void *out, *in;
		size_t len;
	} slots[MAX_RANKS][BURST] = { 0 };
	EACH(round, rounds) {
		EACH(step, ranks - 1) EACH(i, BURST) {
			size_t to = (rank + step + 1) % ranks, from = (rank + ranks - step - 1) % ranks, turn = round * BURST + i;
			typeof(&slots[0][0]) slot = &slots[step][i];
			slot->len = sizes[(turn + step) % COUNT(sizes)];
			slot->out = pattern(slot->len, turn << 16 | rank << 8 | to);
			slot->in = calloc(1, slot->len + 1);
			POST(fi_tsend(net.ep, slot->out, slot->len, NULL, peers[to], 7, &slot->send));
			POST(fi_trecv(net.ep, slot->in, slot->len, NULL, peers[from], 7, 0, &slot->receive));
		}
		EACH(step, ranks - 1) EACH(i, BURST) {
			size_t from = (rank + ranks - step - 1) % ranks;
			typeof(&slots[0][0]) slot = &slots[step][i];
			FINISH(&slot->send);
			FINISH(&slot->receive);
			EQUAL(slot->receive.entry.len, slot->len);
			VERIFY(slot->in, slot->len, (round * BURST + i) << 16 | from << 8 | rank);
			free(slot->out), free(slot->in);
		}
	}
}

/* Each rank sends to, writes to, reads from and counts on the next. */
void checked_mix(size_t rounds)
{
	static const size_t sizes[] = { 8, 100, 3000, 8, 20000, 64, 1, 150000, 500 };
	enum { MOST = 150000 };
	static struct {
		uint64_t count;
		char data[MOST];
	} memory;
	static char out[MOST], in[MOST], back[MOST];
	struct remote_buffer remotes[MAX_RANKS];
	memory.count = 0;
	expose(&memory, sizeof memory, remotes);
	int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
	struct remote_buffer to = remotes[next];
	EACH(round, rounds) {
		struct op send = { 0 }, receive = { 0 }, write = { 0 }, add = { 0 };
		uint64_t one = 1, before = -1;
		size_t len = sizes[round % COUNT(sizes)];
		fill(out, len, round << 8 | rank);
		POST(fi_tsend(net.ep, out, len, NULL, peers[next], 9, &send));
		POST(fi_fetch_atomic(net.ep, &one, 1, NULL, &before, NULL, peers[next], to.address, to.key, FI_UINT64, FI_SUM, &add));
		POST(fi_write(net.ep, out, len, NULL, peers[next], to.address + 8, to.key, &write));
		POST(fi_trecv(net.ep, in, MOST, NULL, peers[previous], 9, 0, &receive));
		FINISH(&write);
		RUN(fi_read(net.ep, back, len, NULL, peers[next], to.address + 8, to.key, &op));
		FINISH(&send);
		FINISH(&add);
		FINISH(&receive);
		EQUAL(before, round);
		EQUAL(receive.entry.len, len);
		VERIFY(in, len, round << 8 | previous);
		VERIFY(back, len, round << 8 | rank);
	}
	barrier();
	EQUAL(memory.count, rounds);
}

void join_by_datagram(struct wants wants)
{
	setenv("FI_WEFT_MAX_CONNS", "1", 1);
	setenv("FI_WEFT_IMITATE", "busy", 0);
	join(wants);
	warm_up();
	own(&net.ep->fid);
	net.ep = open_endpoint(&net);
	introduce(net.ep, peers);
}

void raise_wire(void)
{
	shell("ip address add 198.18.9.%d/24 dev wire && ip link set wire up && ip link set lo up && "
	      "until ip link show wire | grep -q 'state UP'; do sleep 0.1; done", rank + 1);
	setenv("FI_WEFT_IFACE", "198.18.9.0/24", 1);
}
