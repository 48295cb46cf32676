/* More peers than connections. The runner holds the kernel's count of queue pairs against each cap. */
#include "harness.h"

static void exchange(void)
{
	JOIN();
	all_to_all(SIZED(2, 12));
}

#define EVICTING(id, count, most, policy, ...)                                                             \
	VARIANT(cache_##id, exchange, .ranks = count, .cap = most, .on = TCP | VERBS, .needs = RC, .after = evicted, .seconds = 120, \
		.env = "FI_WEFT_DATAGRAMS=0 FI_WEFT_POLICY=" policy, __VA_ARGS__)
EVICTING(8_ranks_cap_1_lru, 8, 1, "lru")
EVICTING(8_ranks_cap_2_lru_m, 8, 2, "lru-m")
EVICTING(8_ranks_cap_4_lru, 8, 4, "lru")
EVICTING(12_ranks_cap_1_lru, 12, 1, "lru", .except = QUICK_GUEST)
EVICTING(12_ranks_cap_1_lru_m, 12, 1, "lru-m", .except = QUICK_GUEST)
EVICTING(12_ranks_cap_2_lru, 12, 2, "lru")
EVICTING(12_ranks_cap_2_lru_m, 12, 2, "lru-m", .except = QUICK_GUEST)
EVICTING(12_ranks_cap_4_lru, 12, 4, "lru", .except = QUICK_GUEST)
EVICTING(12_ranks_cap_4_lru_m, 12, 4, "lru-m", .except = QUICK_GUEST)
VARIANT(cache_default_settings, exchange, .ranks = 8, .also = CAP_1)

/* soft-RoCE numbers queue pairs in turn, so a new endpoint's number shows how many were created before it. */
CASE(cache_misses_go_by_datagram, .ranks = 12, .cap = 2, .on = VERBS, .needs = UD, .after = used_datagrams, .seconds = 120)
{
	struct name first, last;
	if (rank == 0) {
		open_port(&net, (struct wants){ 0 });
		name_of(net.ep, (char *)&first);
		close_port(&net);
	}
	barrier();
	exchange();
	barrier();
	if (rank)
		return;
	struct fid_ep *another = open_endpoint(&net);
	own(&another->fid);
	name_of(another, (char *)&last);
	long created = last.datagram_qp - first.datagram_qp - 1;
	if (getenv("WEFT_TEST_VERBOSE"))
		printf("  %ld queue pairs created\n", created);
	COMPARE(created, >=, ranks);
	COMPARE(created, <=, 120);
}

CASE(cache_mix_at_cap_1, .ranks = 4, .cap = 1, .on = TCP | VERBS, .needs = RC, .env = "FI_WEFT_DATAGRAMS=0", .after = evicted, .also = DEVICES)
{
	JOIN();
	checked_mix(SIZED(20, 500));
}

/* A client names itself, and the server answers. */
static void call_server(struct fid_ep *ep)
{
	char name[NAME_ROOM], reply[2000];
	name_of(ep, name);
	RUN(fi_tsend(ep, name, sizeof name, NULL, peers[0], 1, &op));
	RUN(fi_trecv(ep, reply, sizeof reply, NULL, ANY, 2, 0, &op));
	VERIFY(reply, sizeof reply, 2);
}

static fi_addr_t answer_client(void)
{
	char name[NAME_ROOM];
	RUN(fi_trecv(net.ep, name, sizeof name, NULL, ANY, 1, 0, &op));
	fi_addr_t client = insert(&net, name);
	send_checked(client, 2000, 2);
	return client;
}

static void many_peers(void)
{
	enum { EACH_RANK = 64 };
	JOIN();
	struct fid_ep *endpoints[EACH_RANK];
	EACH(i, rank ? EACH_RANK : 0)
		call_server(endpoints[i] = open_endpoint(&net));
	EACH(i, rank ? 0 : EACH_RANK * (ranks - 1)) {
		answer_client();
		COMPARE(status_kib("VmPin"), <=, 4096);
	}
	barrier();
	EACH(i, rank ? EACH_RANK : 0)
		OK(fi_close(&endpoints[i]->fid));
}
VARIANT(server_pins_4_mib, many_peers, .ranks = 5, .on = VERBS, .env = "FI_WEFT_MAX_CONNS=8", .seconds = 120, .also = DEVICES)
VARIANT(server_pins_4_mib_connected, many_peers, .ranks = 5, .on = VERBS, .env = "FI_WEFT_MAX_CONNS=8 FI_WEFT_DATAGRAMS=0", .seconds = 120)

static void run_client(bool killed)
{
	char name[NAME_ROOM];
	int status;
	pid_t pid = spawn();
	if (!pid) {
		open_port(&net, (struct wants){ 0 });
		hear(0, 0, name, sizeof name);
		peers[0] = insert(&net, name);
		call_server(net.ep);
		if (killed)
			raise(SIGKILL);
		close_port(&net);
		_exit(0);
	}
	EQUAL(waitpid(pid, &status, 0), pid);
	EQUAL(status, killed ? SIGKILL : 0);
}

CASE(server_outlives_clients, .seconds = 120)
{
	enum { SPARES = 8, SPARE_KIB = 172 };
	size_t settling = SIZED(8, 200), clients = SIZED(place == VERBS ? 24 : 200, 2000);
	long files = 0, memory = 0, objects = 0, held[MAX_RANKS];
	char name[NAME_ROOM];
	if (rank == 1) {
		EACH(i, clients)
			run_client(i % 2);
		return;
	}
	open_port(&net, (struct wants){ 0 });
	name_of(net.ep, name);
	tell(0, name, sizeof name);
	EACH(i, clients) {
		fi_addr_t client = answer_client();
		OK(fi_av_remove(net.av, &client, 1, 0));
		if (i + 1 != settling && i + 1 != clients)
			continue;
		idle(0.5);
		/* A client that was killed in mid-handshake keeps its queue pair for 10 s. */
		for (double end = now() + 15 * patience; place == VERBS && rdma_objects("qp", "type RC state RTS", held); idle(0.3))
			CHECK(now() < end);
		long in_kernel = place == VERBS ? rdma_objects("qp", "", held) + rdma_objects("cm_id", "", held) : 0;
		if (i + 1 == settling)
			files = descriptors(), memory = status_kib("RssAnon") + status_kib("RssShmem"), objects = in_kernel;
		COMPARE(in_kernel, <=, objects + SPARES);
		COMPARE(descriptors(), <=, files + 2);
		COMPARE(status_kib("RssAnon") + status_kib("RssShmem"), <=, memory + 512 + (in_kernel - objects) * SPARE_KIB);
	}
}

/* Rank 0's first endpoint has idle connections to ranks 1 and 2, and its second is busy with rank 3. */
CASE(cache_gives_an_idle_endpoints_slot_to_a_busy_one, .ranks = 4, .cap = 2, .on = VERBS, .needs = UD | RC, .after = used_datagrams)
{
	static char memory[4096], in[4096];
	struct remote_buffer remotes[4];
	JOIN();
	expose(fill(memory, sizeof memory, 1), sizeof memory, remotes);
	EACH(i, rank < 3 ? 64 : 0) {
		if (rank == 0)
			send_checked(peers[1 + i % 2], 32 * KIB, i);
		else if (i % 2 == (size_t)rank - 1)
			receive_checked(peers[0], 32 * KIB, i);
	}
	if (rank)
		return;
	struct fid_ep *busy = open_endpoint(&net);
	for (double end = now() + 4 * patience; now() < end; VERIFY(in, sizeof in, 1))
		RUN(fi_read(busy, in, sizeof in, NULL, peers[3], 0, remotes[3].key, &op));
	OK(fi_close(&busy->fid));
	COMPARE(own_counter("verbs", "reads"), >, 0);
}
