/* Messages and RMA with device memory at either end and at both, by each way and on each carrier. */
#include "gpu.h"

/* Around one frame, an eager message and a piece, and then more than a window of pieces with a short last one. */
static const size_t sizes[] = { 1, 8192, 8193, 40000, 512 * KIB + 1, 4608 * KIB + 100 };
enum { ROOM = 5 * MIB, OFFSET = 24 };
static size_t size_count = COUNT(sizes);
static struct buffer local[2], exposed[2]; /* on the host, and on the device */

static size_t next(void) { return (rank + 1) % ranks; }
static size_t previous(void) { return (rank + ranks - 1) % ranks; }

/* Each rank sends to the next. Every other message is there before its receive. */
static void messages(void)
{
	uint64_t seed = 0;
	EACH(i, size_count) EACH(places, 3) {
		struct buffer from = local[places != 0], to = exposed[places != 1];
		struct op send = { 0 }, receive = { 0 };
		size_t len = sizes[i];
		put_pattern(from, OFFSET, len, ++seed << 8 | rank);
		put_pattern(to, OFFSET + len, 8, 0);
		EACH(step, 2) {
			if (step == seed % 2)
				POST(fi_tsenddata(net.ep, from.at + OFFSET, len, from.desc, seed, peers[next()], 7, &send));
			else
				POST(fi_trecv(net.ep, to.at + OFFSET, len + 8, to.desc, peers[previous()], 7, 0, &receive));
			barrier();
			progress();
		}
		FINISH(&send);
		FINISH(&receive);
		CHECK(receive.entry.len == len && receive.entry.data == seed && receive.entry.buf == to.at + OFFSET);
		HOLDS(to, OFFSET, len, seed << 8 | previous());
		HOLDS(to, OFFSET + len, 8, 0);
	}
}

/* Each rank writes to the next, and reads that back. Every other write tells its target. */
static void rma(void)
{
	struct remote_buffer remotes[2][MAX_RANKS];
	uint64_t seed = 0;
	EACH(kind, 2) {
		struct remote_buffer own = open_buffer(&exposed[kind], 0);
		gather(&own, sizeof own, remotes[kind]);
	}
	EACH(i, size_count) EACH(places, 3) {
		struct buffer own = local[places != 0];
		struct remote_buffer far = remotes[places != 1][next()];
		size_t len = sizes[i];
		bool tells = ++seed % 2;
		put_pattern(own, OFFSET, len, seed << 8 | rank);
		struct iovec part = { own.at + OFFSET, len };
		struct fi_rma_iov target = { far.address + 8, len, far.key };
		RUN(fi_writemsg(net.ep, &(struct fi_msg_rma){ &part, &own.desc, 1, peers[next()], &target, 1, &op, seed },
				tells ? FI_REMOTE_CQ_DATA : FI_DELIVERY_COMPLETE));
		if (!tells)
			barrier();
		while (tells && !notice_count)
			progress();
		CHECK(!tells || notices[--notice_count].entry.data == seed);
		notices[0].done = 0;
		HOLDS(exposed[places != 1], 8, len, seed << 8 | previous());
		RUN(fi_read(net.ep, own.at, len, own.desc, peers[next()], far.address + 8, far.key, &op));
		HOLDS(own, 0, len, seed << 8 | rank);
		barrier();
	}
}

static void transfers(void)
{
	EACH(kind, 2)
		local[kind] = make_buffer(kind, ROOM), exposed[kind] = make_buffer(kind, ROOM);
	messages();
	rma();
	EACH(kind, 2)
		free_buffer(local[kind]), free_buffer(exposed[kind]);
}

/* Guests are slow, so there only two cases take the longest size. */
static void start(bool takes_all)
{
	size_count -= place == VERBS && !takes_all && !full_size;
	load_cuda();
}

static void by_ways(bool direct, bool ipc)
{
	EQUAL(counter(NULL, "device_direct_bytes") > 0, direct);
	EQUAL(counter(NULL, "device_ipc_bytes") > 0, ipc);
	COMPARE(counter(NULL, "device_staged_bytes"), >, 0);
}
static void by_default(void) { by_ways(false, place == SHM); }
static void staged(void) { by_ways(false, false); }
static void direct(void) { by_ways(device_has(RC), false); }

CASE(gpu_transfers_with_descriptors, .after = by_default, .also = NO_DATAGRAMS)
{
	start(false);
	JOIN(.caps = FI_HMEM, .describes = true, .provider_keys = true);
	transfers();
}

static void undescribed(void)
{
	start(ranks == 2 && !getenv("FI_WEFT_IMITATE") && !getenv("FI_WEFT_RENDEZVOUS"));
	JOIN(.caps = FI_HMEM);
	transfers();
}
VARIANT(gpu_transfers_without_descriptors, undescribed, .after = by_default)
VARIANT(gpu_transfers_without_peer_to_peer, undescribed, .on = SHM, .env = "FI_HMEM_DISABLE_P2P=1 FI_WEFT_STAGING=1m", .after = staged)
VARIANT(gpu_transfers_by_invitation, undescribed, .on = VERBS, .env = "FI_WEFT_RENDEZVOUS=write FI_WEFT_DATAGRAMS=0", .except = QUICK_GUEST, .after = staged)

static void staged_and_evicted(void) { staged(), evicted(); }
VARIANT(gpu_transfers_at_a_cap_of_1, undescribed, .on = TCP | VERBS, .ranks = 3, .cap = 1, .needs = RC, .env = "FI_WEFT_DATAGRAMS=0",
	.seconds = 120, .after = staged_and_evicted)

static void staged_and_broken(void)
{
	staged();
	COMPARE(counter(NULL, "connections_broken"), >, 0);
}
VARIANT(gpu_transfers_survive_breaks, undescribed, .on = VERBS, .needs = RC, .env = "FI_WEFT_DATAGRAMS=0 FI_WEFT_IMITATE=faults:30", .after = staged_and_broken)

static void staged_by_datagram(void)
{
	staged();
	COMPARE(counter("datagram", "bytes_sent"), >, (long)(6 * sizes[4]));
}

CASE(gpu_transfers_by_datagram, .on = VERBS, .needs = UD | RC, .after = staged_by_datagram)
{
	start(false);
	join_by_datagram((struct wants){ .caps = FI_HMEM });
	transfers();
}

CASE(gpu_transfers_to_itself, .ranks = 1, .on = SHM, .links = "self", .after = staged)
{
	undescribed();
}

CASE(gpu_transfers_where_handles_do_not_open, .on = SHM, .needs = STAND_IN, .after = staged)
{
	start(false);
	stand_in->refuses_imports = true;
	JOIN(.caps = FI_HMEM);
	transfers();
}

CASE(gpu_transfers_from_a_pool, .on = SHM, .needs = STAND_IN, .after = staged)
{
	start(false);
	stand_in->has_pools = true;
	JOIN(.caps = FI_HMEM);
	transfers();
}

/* The strict layer gives soft-RoCE the stand-in's bytes, as a card would get a GPU's. */
static void to_the_nic(void)
{
	start(!getenv("FI_WEFT_IMITATE") && strstr(getenv("WEFT_STRICT"), "ib,dmabuf"));
	stand_in->has_dmabuf = !strstr(getenv("WEFT_STRICT"), "peer-memory");
	JOIN(.caps = FI_HMEM);
	transfers();
}
#define ON_A_CARD(card) .on = VERBS, .needs = RXE | STAND_IN, .env = "FI_WEFT_DATAGRAMS=0 WEFT_STRICT=" card
VARIANT(gpu_transfers_by_dmabuf, to_the_nic, ON_A_CARD("mlx5-ib,dmabuf"), .after = direct)
VARIANT(gpu_transfers_by_dmabuf_on_iwarp, to_the_nic, ON_A_CARD("irdma,dmabuf"), .except = QUICK_GUEST, .after = direct)
VARIANT(gpu_transfers_by_dmabuf_survive_breaks, to_the_nic, ON_A_CARD("mlx5-ib,dmabuf FI_WEFT_IMITATE=faults:30"), .except = QUICK_GUEST, .after = direct)
VARIANT(gpu_transfers_by_peer_memory, to_the_nic, ON_A_CARD("mlx5-roce,peer-memory"), .after = direct)
VARIANT(gpu_transfers_where_the_card_refuses, to_the_nic, ON_A_CARD("mlx5-roce"), .after = staged)

static void join_with_option(int option, const void *value, size_t len)
{
	open_port(&net, (struct wants){ .caps = FI_HMEM, .describes = true, .disabled = true });
	OK(fi_setopt(&net.ep->fid, FI_OPT_ENDPOINT, option, value, len));
	OK(fi_enable(net.ep));
	introduce(net.ep, peers);
}

CASE(gpu_transfers_with_peer_to_peer_disabled, .on = SHM, .after = staged)
{
	start(false);
	join_with_option(FI_OPT_FI_HMEM_P2P, &(int){ FI_HMEM_P2P_DISABLED }, sizeof(int));
	transfers();
}

/* The first transfers go by datagram, so the NIC copies for those too. */
CASE(gpu_transfers_with_cuda_forbidden, .on = VERBS, .needs = RXE | STAND_IN, .env = "WEFT_STRICT=mlx5-ib,dmabuf", .after = direct)
{
	start(false);
	stand_in->has_dmabuf = true, stand_in->calls = 0;
	join_with_option(CUDA_API_PERMITTED, &(bool){ false }, sizeof(bool));
	transfers();
	close_port(&net);
	EQUAL(stand_in->calls, 0);
}

CASE(gpu_transfers_with_peer_to_peer_required, ON_A_CARD("mlx5-roce,dmabuf"), .except = QUICK_GUEST, .after = direct)
{
	start(false);
	stand_in->has_dmabuf = true;
	join_with_option(FI_OPT_FI_HMEM_P2P, &(int){ FI_HMEM_P2P_REQUIRED }, sizeof(int));
	transfers();
	EQUAL(stand_in->pinned_bytes, 0);
}

static ssize_t from_device(void *to, size_t len, enum fi_hmem_iface iface, uint64_t device, const struct iovec *parts, size_t count, uint64_t at)
{
	CHECK(iface == FI_HMEM_CUDA && device == 0 && count == 1 && at + len <= parts->iov_len);
	memcpy(to, stand_in->bytes_at((uintptr_t)parts->iov_base + at), len);
	return len;
}

static ssize_t to_device(enum fi_hmem_iface iface, uint64_t device, const struct iovec *parts, size_t count, uint64_t at, const void *from, size_t len)
{
	CHECK(iface == FI_HMEM_CUDA && device == 0 && count == 1 && at + len <= parts->iov_len);
	memcpy(stand_in->bytes_at((uintptr_t)parts->iov_base + at), from, len);
	return len;
}

CASE(gpu_transfers_by_the_programs_own_copies, .needs = STAND_IN, .except = QUICK_GUEST, .after = staged)
{
	start(false);
	stand_in->calls = 0;
	open_port(&net, (struct wants){ .caps = FI_HMEM, .describes = true, .disabled = true });
	struct fi_hmem_override_ops copies = { sizeof copies, from_device };
	EQUAL(fi_set_ops(&net.domain->fid, FI_SET_OPS_HMEM_OVERRIDE, 0, &copies, NULL), -FI_EINVAL);
	copies.copy_to_hmem_iov = to_device;
	EQUAL(fi_set_ops(&net.domain->fid, "other_ops", 0, &copies, NULL), -FI_ENOSYS);
	OK(fi_set_ops(&net.domain->fid, FI_SET_OPS_HMEM_OVERRIDE, 0, &copies, NULL));
	OK(fi_setopt(&net.ep->fid, FI_OPT_ENDPOINT, CUDA_API_PERMITTED, &(bool){ false }, sizeof(bool)));
	OK(fi_enable(net.ep));
	introduce(net.ep, peers);
	transfers();
	EQUAL(stand_in->calls, 0);
}
