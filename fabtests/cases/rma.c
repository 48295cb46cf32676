/* Reads and writes in both key styles. Targets wait in barrier(), so they are passive. */
#include "harness.h"

#define BOTH_KEYS(id, ...)                                             \
	static void id(bool provider_keys);                            \
	CASE(id##_own_keys, __VA_ARGS__) { id(false); }                \
	CASE(id##_provider_keys, __VA_ARGS__) { id(true); }            \
	static void id(bool provider_keys)

enum { ROOM = 2 * MIB };
static char memory[ROOM];
static struct remote_buffer remotes[MAX_RANKS];

static void access_by(int call, bool write, char *data, size_t len, size_t offset)
{
	uint64_t at = remotes[1].address + offset, key = remotes[1].key;
	struct op op = { 0 };
	struct iovec parts[] = { { data, len / 3 }, { data + len / 3, len - len / 3 } };
	struct fi_rma_iov targets[] = { { at, len / 2, key }, { at + len / 2, len - len / 2, key } };
	struct fi_msg_rma message = { parts, NULL, 2, peers[1], targets, 2, &op, 0 };
	if (call == 0)
		POST(write ? fi_write(net.ep, data, len, NULL, peers[1], at, key, &op) : fi_read(net.ep, data, len, NULL, peers[1], at, key, &op));
	else if (call == 1)
		POST((write ? fi_writev : fi_readv)(net.ep, parts, NULL, 2, peers[1], at, key, &op));
	else
		POST(write ? fi_writemsg(net.ep, &message, FI_DELIVERY_COMPLETE) : fi_readmsg(net.ep, &message, 0));
	FINISH(&op);
	EQUAL(op.entry.flags, FI_RMA | (write ? FI_WRITE : FI_READ));
}

BOTH_KEYS(rma_calls, .also = THREAD_SAFE | NO_DATAGRAMS | CAP_1 | DEVICES)
{
	const size_t sizes[] = { 0, 1, 8, 100, 4096, 8193, 70001, MIB + 5 };
	JOIN(.provider_keys = provider_keys);
	expose(memory, ROOM, remotes);
	EACH(call, 3) EACH(i, COUNT(sizes)) {
		size_t len = sizes[i], offset = 1 + 37 * i, seed = call * 100 + i;
		if (rank == 0) {
			char *out = pattern(len, seed), *in = calloc(1, len + 1);
			access_by(call, true, out, len, offset);
			access_by(call, false, in, len, offset);
			VERIFY(in, len, seed);
			free(out), free(in);
		}
		barrier();
		if (rank == 1) {
			VERIFY(memory + offset, len, seed);
			CHECK(!memory[offset - 1] && !memory[offset + len]);
			memset(memory + offset, 0, len);
		}
		barrier();
	}
}

BOTH_KEYS(rma_data_comes_before_its_notice, .also = NO_DATAGRAMS | DEVICES)
{
	const size_t sizes[] = { 0, 8, 200, 4000, 100000 };
	JOIN(.provider_keys = provider_keys);
	expose(memory, ROOM, remotes);
	EACH(i, 4 * COUNT(sizes)) {
		size_t len = sizes[i % COUNT(sizes)];
		uint64_t data = 0xabcd00000000 + i;
		if (rank == 1) {
			for (notice_count = 0; !notice_count;)
				progress();
			FINISH(&notices[0]);
			EQUAL(notices[0].entry.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
			EQUAL(notices[0].entry.data, data);
			VERIFY(memory, len, i);
		} else if (i % 2 && len <= net.info->tx_attr->inject_size) {
			POST(fi_inject_writedata(net.ep, fill(memory, len, i), len, data, peers[1], remotes[1].address, remotes[1].key));
			memset(memory, 0, len);
		} else {
			RUN(fi_writedata(net.ep, fill(memory, len, i), len, NULL, data, peers[1], remotes[1].address, remotes[1].key, &op));
		}
		barrier();
	}
}

BOTH_KEYS(rma_fence, .also = NO_DATAGRAMS)
{
	JOIN(.provider_keys = provider_keys, .caps = FI_FENCE);
	expose(memory, ROOM, remotes);
	EACH(i, 8) {
		struct op write = { 0 };
		if (rank == 0) {
			POST(fi_write(net.ep, fill(memory, MIB, i), MIB, NULL, peers[1], remotes[1].address, remotes[1].key, &write));
			RUN(fi_sendmsg(net.ep, &(struct fi_msg){ NULL, NULL, 0, peers[1], &op, 0 }, FI_FENCE));
			FINISH(&write);
		} else {
			RUN(fi_recv(net.ep, NULL, 0, NULL, ANY, &op));
			VERIFY(memory, MIB, i);
		}
		barrier();
	}
}

BOTH_KEYS(rma_counters, .also = NO_DATAGRAMS)
{
	JOIN(.provider_keys = provider_keys, .caps = FI_RMA_EVENT, .counters = true);
	expose(memory, ROOM, remotes);
	struct remote_buffer to = remotes[1];
	if (rank == 0) {
		EACH(i, 20)
			POST(fi_inject_write(net.ep, fill(memory, 64, i), 64, peers[1], to.address + 64 * i, to.key));
		RUN(fi_write(net.ep, fill(memory, MIB, 20), MIB, NULL, peers[1], to.address + MIB, to.key, &op));
		EACH(i, 5)
			RUN(fi_read(net.ep, memory, 1 << 4 * i, NULL, peers[1], to.address, to.key, &op));
	}
	struct fid_cntr **counters = net.counters + (rank ? REMOTELY_WRITTEN : WRITTEN);
	OK(fi_cntr_wait(counters[0], 21, -1));
	EACH(i, rank ? 21 : 0)
		VERIFY(memory + (i < 20 ? 64 * i : MIB), i < 20 ? 64 : MIB, i);
	OK(fi_cntr_wait(counters[1], 5, -1));
	EQUAL(fi_cntr_wait(counters[0], 22, 50), -FI_ETIMEDOUT);
	CHECK(fi_cntr_read(counters[0]) == 21 && fi_cntr_read(counters[1]) == 5 && !fi_cntr_readerr(counters[0]));
}

/* What upstream's fi_multi_mr and fi_rdm_rma_trigger count on. */
CASE(rma_counted_region_keeps_its_key_and_needs_no_wait_object, .also = NO_DATAGRAMS)
{
	struct fid_cntr *cntr;
	struct fid_mr *mr;
	JOIN(.provider_keys = true, .caps = FI_RMA_EVENT);
	OK(fi_cntr_open(net.domain, &(struct fi_cntr_attr){ .wait_obj = FI_WAIT_NONE }, &cntr, NULL));
	OK(fi_mr_reg(net.domain, memory, 64, FI_REMOTE_WRITE, 0, 7, 0, &mr, NULL));
	OK(fi_mr_bind(mr, &cntr->fid, FI_REMOTE_WRITE));
	own(&cntr->fid), own(&mr->fid);
	barrier();
	RUN(fi_write(net.ep, pattern(64, rank), 64, NULL, peers[!rank], 0, 7, &op));
	OK(fi_cntr_wait(cntr, 1, -1));
	VERIFY(memory, 64, !rank);
}

static int attempt(bool write, struct remote_buffer to, size_t offset, size_t len)
{
	struct op op = { 0 };
	uint64_t at = to.address + offset;
	fill(memory, len, 7);
	POST(write ? fi_write(net.ep, memory, len, NULL, peers[1], at, to.key, &op) : fi_read(net.ep, memory, len, NULL, peers[1], at, to.key, &op));
	return outcome(&op);
}

BOTH_KEYS(rma_bad_access_fails_alone, .also = NO_DATAGRAMS | DEVICES)
{
	enum { PART = 128 * KIB, GOOD = 0, READ_ONLY, WRITE_ONLY, CLOSED, PARTS };
	struct remote_buffer parts[PARTS];
	struct fid_mr *closed;
	JOIN(.provider_keys = provider_keys);
	warm_up();
	if (rank == 1) {
		EACH(i, PARTS)
			parts[i] = region(memory + i * PART, PART, (i == READ_ONLY ? 0 : FI_REMOTE_WRITE) | (i == WRITE_ONLY ? 0 : FI_REMOTE_READ),
					  i == CLOSED ? &closed : NULL);
		tell(0, parts, sizeof parts);
		barrier();
		OK(fi_close(&closed->fid));
		fill(memory + PART, ROOM - PART, 1);
		barrier();
		barrier();
		VERIFY(memory, PART, 7);
		VERIFY(memory + PART, ROOM - PART, 1);
		return;
	}
	hear(1, 0, parts, sizeof parts);
	EACH(i, 4)
		OK(attempt(true, parts[CLOSED], 0, PART));
	barrier();
	barrier();
	EACH(write, 2) EACH(large, 2) {
		size_t len = large ? PART : 8;
		struct { struct remote_buffer to; size_t offset; } bad[] = {
			{ { parts[GOOD].address, 0xdead }, 0 }, { parts[GOOD], PART - len + 1 }, { parts[GOOD], -4 },
			{ parts[write ? READ_ONLY : WRITE_ONLY], 0 }, { parts[CLOSED], 0 },
		};
		EACH(i, COUNT(bad)) {
			if (!attempt(write, bad[i].to, bad[i].offset, len))
				FAIL("bad access %zu of %zu bytes succeeded", i, len);
			OK(attempt(true, parts[GOOD], 0, PART));
		}
	}
	barrier();
}

CASE(rma_reused_key_means_the_new_region, .also = NO_DATAGRAMS)
{
	JOIN();
	warm_up();
	EACH(turn, 4) {
		struct fid_mr *mr;
		if (rank == 1)
			OK(fi_mr_reg(net.domain, memory + turn * 65536, 65536, FI_REMOTE_WRITE, 0, 5, 0, &mr, NULL));
		barrier();
		struct iovec data = { pattern(65536, turn), 65536 };
		EACH(i, rank ? 0 : 4)
			RUN(fi_writemsg(net.ep, &(struct fi_msg_rma){ &data, NULL, 1, peers[1], &(struct fi_rma_iov){ 0, 65536, 5 }, 1, &op, 0 },
					FI_DELIVERY_COMPLETE));
		barrier();
		if (rank == 1)
			OK(fi_close(&mr->fid));
	}
	EACH(turn, rank ? 4 : 0)
		VERIFY(memory + turn * 65536, 65536, turn);
}

static void spared_the_target(void)
{
	COMPARE(counter("verbs", "direct_bytes"), >=, 190 * 65536);
	COMPARE(counter("verbs", "served"), <=, 10);
}

BOTH_KEYS(rma_goes_straight_to_the_device, .on = VERBS, .needs = RC, .env = "FI_WEFT_DATAGRAMS=0", .after = spared_the_target)
{
	JOIN(.provider_keys = provider_keys);
	expose(memory, ROOM, remotes);
	EACH(i, rank ? 0 : 200)
		OK(attempt(i % 2 == 0, remotes[1], 0, 65536));
	barrier();
	VERIFY(memory, 65536, 7);
}

/* More at once than a connection has in flight, with a fence behind them. */
static void small_rounds(bool is_connected)
{
	enum { PIECES = 100, LEN = 24 };
	static struct op ops[PIECES];
	JOIN(.caps = FI_FENCE);
	if (is_connected)
		warm_up();
	expose(memory, ROOM, remotes);
	/* A long write waits for the rkey. */
	if (is_connected && rank == 0)
		OK(attempt(true, remotes[1], MIB, 65536));
	EACH(round, 10) {
		char piece[LEN];
		if (rank == 1) {
			RUN(fi_recv(net.ep, NULL, 0, NULL, ANY, &op));
			EACH(i, PIECES)
				VERIFY(memory + i * LEN, LEN, round << 8 | i);
		} else {
			EACH(i, PIECES)
				POST(fi_inject_write(net.ep, fill(piece, LEN, round << 8 | i), LEN, peers[1], i * LEN, remotes[1].key));
			RUN(fi_sendmsg(net.ep, &(struct fi_msg){ NULL, NULL, 0, peers[1], &op, 0 }, FI_FENCE));
			EACH(i, PIECES)
				POST(fi_read(net.ep, memory + i * LEN, LEN, NULL, peers[1], i * LEN, remotes[1].key, &ops[i]));
			EACH(i, PIECES) {
				FINISH(&ops[i]);
				VERIFY(memory + i * LEN, LEN, round << 8 | i);
			}
		}
		barrier();
	}
}

static void many_small(void) { small_rounds(false); }
static void many_small_connected(void) { small_rounds(true); }

static void served_none(void)
{
	EQUAL(counter("verbs", "served"), 0);
}

static void broke(void)
{
	COMPARE(counter(NULL, "connections_broken"), >, 0);
}

VARIANT(rma_many_small, many_small, .also = NO_DATAGRAMS | DEVICES)
VARIANT(rma_many_small_go_straight, many_small_connected, .on = VERBS, .needs = RC, .env = "FI_WEFT_DATAGRAMS=0", .after = served_none)
VARIANT(rma_many_small_survive_breaks, many_small, .on = VERBS, .needs = RC, .env = "FI_WEFT_DATAGRAMS=0 FI_WEFT_IMITATE=faults:30", .after = broke)

CASE(rma_provider_keys_cannot_be_guessed, .except = QUICK_GUEST)
{
	enum { KEYS = 16 };
	uint64_t keys[2][KEYS], ones = 0, zeros = 0;
	JOIN(.provider_keys = true);
	expose(memory, ROOM, remotes);
	EACH(i, KEYS)
		keys[rank][i] = region(memory, 8, FI_REMOTE_WRITE, NULL).key;
	gather(keys[rank], sizeof keys[rank], keys);
	EACH(i, KEYS) {
		CHECK(keys[0][i] != keys[1][i]);
		ones |= keys[rank][i], zeros |= ~keys[rank][i];
	}
	COMPARE(__builtin_popcountl(ones & zeros), >=, 28);
	EACH(step, rank ? 0 : 3)
		EQUAL(attempt(true, (struct remote_buffer){ remotes[1].address, remotes[1].key + step }, 0, 8) != 0, step != 0);
}

BOTH_KEYS(rma_raw_keys, .also = NO_DATAGRAMS)
{
	struct { uint64_t base; uint8_t key[8]; } raw[2], mine;
	struct fid_mr *mr;
	size_t len = 4;
	uint64_t key;
	JOIN(.provider_keys = provider_keys);
	region(memory, 64, FI_REMOTE_WRITE, &mr);
	own(&mr->fid);
	EQUAL(fi_mr_raw_attr(mr, &mine.base, mine.key, &len, 0), -FI_ETOOSMALL);
	EQUAL(len, net.info->domain_attr->mr_key_size);
	OK(fi_mr_raw_attr(mr, &mine.base, mine.key, &len, 0));
	gather(&mine, sizeof mine, raw);
	EQUAL(fi_mr_map_raw(net.domain, raw[!rank].base, raw[!rank].key, 4, &key, 0), -FI_EINVAL);
	OK(fi_mr_map_raw(net.domain, raw[!rank].base, raw[!rank].key, len, &key, 0));
	RUN(fi_write(net.ep, fill(memory + 64, 64, rank), 64, NULL, peers[!rank], raw[!rank].base, key, &op));
	OK(fi_mr_unmap_key(net.domain, key));
	barrier();
	VERIFY(memory, 64, !rank);
}

CASE(rma_passive_targets_survive_eviction, .ranks = 5, .cap = 1, .env = "FI_WEFT_DATAGRAMS=0")
{
	JOIN();
	expose(memory, ROOM, remotes);
	EACH(round, rank ? 0 : 5) for (int to = 1; to < ranks; to++) {
		RUN(fi_write(net.ep, fill(memory, 50000, round + to), 50000, NULL, peers[to], 0, remotes[to].key, &op));
		RUN(fi_read(net.ep, memory + MIB, 50000, NULL, peers[to], 0, remotes[to].key, &op));
		VERIFY(memory + MIB, 50000, round + to);
	}
}
