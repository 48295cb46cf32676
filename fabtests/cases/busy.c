/* Peers that move a lot: rings that grow and shrink, copies that two processes share, and short messages meanwhile. */
#include "harness.h"

enum { WINDOW = 64, LONG = 64 * MIB };

static void flood(size_t len, size_t rounds)
{
	static struct op ops[WINDOW];
	char *data = malloc(WINDOW * len);
	EACH(round, rounds) {
		EACH(i, WINDOW) {
			if (rank == 0)
				POST(fi_tsend(net.ep, fill(data + i * len, len, round + i), len, NULL, peers[1], i, &ops[i]));
			else
				POST(fi_trecv(net.ep, data + i * len, len, NULL, ANY, i, 0, &ops[i]));
		}
		EACH(i, WINDOW) {
			FINISH(&ops[i]);
			VERIFY(data + i * len, len, round + i);
		}
	}
	free(data);
}

/* The ring of a peer that has gone quiet is unpinned at both ends. */
CASE(busy_peer_has_a_large_ring_for_a_while, .on = VERBS, .needs = RC, .also = DEVICES, .cap = 8)
{
	JOIN();
	warm_up();
	long before = status_kib("VmPin");
	EACH(turn, 2) {
		for (bool is_grown[2] = { false, false }; !is_grown[0] || !is_grown[1];) {
			flood(12 * KIB, 1);
			gather(&(bool){ status_kib("VmPin") >= before + 256 }, sizeof(bool), is_grown);
		}
		flood(12 * KIB, 1);
		COMPARE(status_kib("VmPin"), <=, 4096);
		while (turn == 0 && status_kib("VmPin") >= before + 256)
			idle(0.05);
		barrier();
	}
}

static void rings_grew(void)
{
	COMPARE(counter(NULL, "rings_grown"), >, 0);
}

/* Rank 0 has more peers than its pool has large rings for. Those that came first give way to the one that is busy. */
CASE(busy_peer_among_many_gets_a_large_ring, .on = SHM, .after = rings_grew, .except = LIBFABRIC_2)
{
	enum { OTHERS = 40, WITH_LARGE_RINGS = 14, LEN = 30000 };
	static struct op ops[OTHERS];
	static char data[OTHERS][LEN];
	fi_addr_t others[OTHERS][2];
	struct fid_ep *endpoints[OTHERS];
	JOIN();
	EACH(i, OTHERS) {
		own(&(endpoints[i] = open_endpoint(&net))->fid);
		introduce(endpoints[i], others[i]);
	}
	/* Later peers get little, or else a keep-alive period that ends meanwhile would hand them the rings that give way. */
	size_t lens[OTHERS];
	EACH(i, OTHERS)
		lens[i] = i < WITH_LARGE_RINGS ? LEN : 8;
	EACH(round, 8) {
		EACH(i, OTHERS) {
			if (rank == 0)
				POST(fi_send(net.ep, fill(data[i], lens[i], round + i), lens[i], NULL, others[i][1], &ops[i]));
			else
				POST(fi_recv(endpoints[i], data[i], LEN, NULL, ANY, &ops[i]));
		}
		EACH(i, OTHERS) {
			FINISH(&ops[i]);
			VERIFY(data[i], lens[i], round + i);
		}
	}
	for (bool is_over[2] = { false, false }; !is_over[0];) {
		flood(LEN, 4);
		idle(0.1);
		gather(&(bool){ status_kib("RssShmem") < 1600 }, sizeof(bool), is_over);
	}
	flood(LEN, 16);
}

static void was_copied_by_the_kernel(void)
{
	COMPARE(counter("shm", "direct_bytes"), >=, 40 * WINDOW * 32 * KIB);
}

/* Messages that are announced together share system calls, and the sender writes a half of each. */
CASE(busy_sender_shares_a_window_of_rendezvous, .on = SHM, .after = was_copied_by_the_kernel)
{
	JOIN();
	warm_up();
	flood(32 * KIB + 1, 20);
	flood(100003, 20);
}

static void was_zero_copy(void)
{
	COMPARE(counter("shm", "direct_bytes"), >=, LONG);
	EQUAL(counter("shm", "served"), 0);
}

/* The target polls for one read, and so copies half of each part, and computes during the other. */
CASE(busy_long_read_needs_no_target, .on = SHM, .after = was_zero_copy)
{
	struct remote_buffer remotes[2];
	char *memory = pattern(LONG + 1, rank);
	JOIN();
	expose(memory, LONG, remotes);
	EACH(polls, 2) {
		if (rank == 0) {
			memset(memory, 0, LONG + 1);
			RUN(fi_read(net.ep, memory, LONG - 3, NULL, peers[1], remotes[1].address, remotes[1].key, &op));
			VERIFY(memory, LONG - 3, 1);
			CHECK(!memory[LONG - 3]);
		}
		if (polls)
			RUN(rank ? fi_recv(net.ep, NULL, 0, NULL, ANY, &op) : fi_send(net.ep, NULL, 0, NULL, peers[1], &op));
		barrier();
	}
}

/* The reader does not poll, and so has not heard that the region is closed. */
CASE(busy_long_read_of_a_closed_region_fails, .on = SHM)
{
	struct remote_buffer remote;
	struct fid_mr *mr;
	char *memory = pattern(MIB, rank);
	JOIN();
	if (rank == 1) {
		remote = region(memory, MIB, FI_REMOTE_READ, &mr);
		tell(0, &remote, sizeof remote);
		barrier();
		OK(fi_close(&mr->fid));
		barrier();
	} else {
		hear(1, 0, &remote, sizeof remote);
		RUN(fi_read(net.ep, memory, MIB, NULL, peers[1], remote.address, remote.key, &op));
		VERIFY(memory, MIB, 1);
		idle(0.05);
		barrier();
		barrier();
		ENDS(FI_EKEYREJECTED, fi_read(net.ep, memory, MIB, NULL, peers[1], remote.address, remote.key, &op));
	}
	barrier();
}

/* Reads that are posted together share a system call, which checks one region. The reader has not heard of the close. */
CASE(busy_read_of_a_closed_region_fails_among_others, .on = SHM)
{
	enum { READS = 8, LEN = 40000 };
	struct remote_buffer remotes[2];
	struct op ops[READS] = { 0 };
	struct fid_mr *mr;
	char *memory = pattern(READS * LEN, rank);
	JOIN();
	if (rank == 1) {
		remotes[0] = region(memory, LEN, FI_REMOTE_READ, NULL);
		remotes[1] = region(memory, LEN, FI_REMOTE_READ, &mr);
		tell(0, remotes, sizeof remotes);
		barrier();
		barrier();
		OK(fi_close(&mr->fid));
		barrier();
	} else {
		hear(1, 0, remotes, sizeof remotes);
		barrier();
		EACH(i, 2)
			RUN(fi_read(net.ep, memory, LEN, NULL, peers[1], remotes[i].address, remotes[i].key, &op));
		idle(0.05);
		barrier();
		barrier();
		EACH(i, READS)
			POST(fi_read(net.ep, memory + i * LEN, LEN, NULL, peers[1], remotes[i == 3].address, remotes[i == 3].key, &ops[i]));
		EACH(i, READS) {
			EQUAL(outcome(&ops[i]), i == 3 ? FI_EKEYREJECTED : 0);
			if (i != 3)
				VERIFY(memory + i * LEN, LEN, 1);
		}
	}
	barrier();
}

/* Once the close has returned, no part of a write lands. */
CASE(busy_region_closes_under_long_writes, .on = SHM)
{
	enum { LEN = 4 * MIB };
	char *memory = pattern(LEN, 0);
	JOIN();
	EACH(turn, 20) {
		struct remote_buffer remote;
		struct fid_mr *mr;
		if (rank == 1)
			remote = region(memset(memory, 0, LEN), LEN, FI_REMOTE_WRITE, &mr);
		struct remote_buffer both[2];
		gather(&remote, sizeof remote, both);
		if (rank == 0) {
			struct op op;
			do {
				op = (struct op){ 0 };
				POST(fi_write(net.ep, memory, LEN, NULL, peers[1], both[1].address, both[1].key, &op));
			} while (!outcome(&op));
			EQUAL(op.error, FI_EKEYREJECTED);
		} else {
			while (!*(volatile uint64_t *)memory)
				progress();
			OK(fi_close(&mr->fid));
			memset(memory + LEN - 4096, 0, 4096);
			idle(0.005);
			CHECK(!memory[LEN - 4096] && !memcmp(memory + LEN - 4096, memory + LEN - 4095, 4095));
		}
		barrier();
	}
}

/* Once the close has returned, the sender writes its half of no copy any more. */
CASE(busy_receiver_closes_during_a_shared_copy, .on = SHM)
{
	enum { LEN = 16 * MIB };
	char *data = pattern(LEN, 0);
	JOIN();
	EACH(turn, 20) {
		struct fid_ep *ep = rank ? open_endpoint(&net) : net.ep;
		struct op op = { 0 };
		fi_addr_t ends[2];
		introduce(ep, ends);
		if (rank == 0) {
			POST(fi_send(ep, data, LEN, NULL, ends[1], &op));
			outcome(&op);
		} else {
			size_t watched = turn * LEN / 20;
			memset(data, 0, LEN);
			POST(fi_recv(ep, data, LEN, NULL, ANY, &op));
			while (!op.done && !*(volatile uint64_t *)(data + (watched & ~7ul)))
				progress();
			OK(fi_close(&ep->fid));
			memset(data, 0, LEN);
			idle(0.002);
			CHECK(!data[0] && !memcmp(data, data + 1, LEN - 1));
		}
		barrier();
	}
}

/* An answer comes back before the transfer has ended. A rank can lose its core for that long, so any try counts. */
static void round_trip_during(bool is_write)
{
	size_t len = LONG;
	struct remote_buffer remotes[2];
	char *memory = rank ? calloc(1, len) : pattern(len, 1);
	bool has_passed[2] = { false, false };
	JOIN();
	warm_up();
	expose(memory, len, remotes);
	for (int tries = 0; !has_passed[0]; tries++) {
		struct op transfer = { 0 };
		COMPARE(tries, <, 10);
		if (rank == 0) {
			POST(is_write ? fi_write(net.ep, memory, len, NULL, peers[1], remotes[1].address, remotes[1].key, &transfer)
				      : fi_send(net.ep, memory, len, NULL, peers[1], &transfer));
			/* The first may leave before the transfer has begun. */
			EACH(i, 2) {
				send_checked(peers[1], 8, 2);
				receive_checked(peers[1], 8, 3);
			}
			has_passed[0] = !transfer.done;
			FINISH(&transfer);
			send_checked(peers[1], 0, 4);
		} else {
			if (!is_write)
				POST(fi_recv(net.ep, memory, len, NULL, ANY, &transfer));
			EACH(i, 2) {
				receive_checked(peers[0], 8, 2);
				send_checked(peers[0], 8, 3);
			}
			receive_checked(peers[0], 0, 4);
			if (!is_write)
				FINISH(&transfer);
			VERIFY(memory, len, 1);
		}
		gather(&(bool){ has_passed[0] }, sizeof(bool), has_passed);
	}
}
CASE(busy_write_lets_a_message_pass, .on = SHM | TCP) { round_trip_during(true); }
CASE(busy_send_lets_a_message_pass, .on = SHM | TCP) { round_trip_during(false); }
