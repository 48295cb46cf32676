/* Device memory in the less usual calls, and when something goes wrong. */
#include "gpu.h"

enum { LONG = 1200000 };

static void start(struct wants wants)
{
	load_cuda();
	wants.caps |= FI_HMEM;
	join(wants);
}

static struct remote_buffer far_side(struct buffer *own)
{
	struct remote_buffer mine = open_buffer(own, 0), both[MAX_RANKS];
	gather(&mine, sizeof mine, both);
	return both[!rank];
}

/* Rank 0 sends, and each returns its own outcome. */
static int pass(struct buffer buffer, size_t len, uint64_t seed)
{
	struct op op = { 0 };
	if (rank == 0)
		put_pattern(buffer, 0, len, seed);
	POST(rank ? fi_trecv(net.ep, buffer.at, len, buffer.desc, ANY, seed, 0, &op) : fi_tsend(net.ep, buffer.at, len, buffer.desc, peers[1], seed, &op));
	int error = outcome(&op);
	if (!error)
		HOLDS(buffer, 0, len, seed);
	return error;
}

CASE(gpu_memory_is_offered_only_on_request, .ranks = 1, .on = SHM, .links = "")
{
	struct fi_info *info, *hints = hints_for((struct wants){ .describes = true });
	struct fid_mr *mr;
	char bytes[8];
	OK(fi_getinfo(API, NULL, NULL, 0, hints, &info));
	CHECK(!((info->caps | info->tx_attr->caps | info->rx_attr->caps) & FI_HMEM) && !(info->domain_attr->mr_mode & FI_MR_HMEM));
	hints->caps |= FI_HMEM;
	setenv("FI_WEFT_HMEM", " No", 1);
	EQUAL(fi_getinfo(API, NULL, NULL, 0, hints, &info), -FI_ENODATA);
	setenv("FI_WEFT_HMEM", "yes", 1);
	open_port(&net, (struct wants){ .caps = FI_HMEM, .describes = true, .disabled = true });
	CHECK(net.info->caps & net.info->tx_attr->caps & net.info->rx_attr->caps & FI_HMEM && net.info->domain_attr->mr_mode & FI_MR_HMEM);
	capture_errors();
	EQUAL(fi_mr_regattr(net.domain, &(struct fi_mr_attr){ &(struct iovec){ bytes, 8 }, 1, FI_SEND, .iface = FI_HMEM_ROCR }, 0, &mr), -FI_ENOSYS);
	EQUAL(errors_with("FI_SET_OPS_HMEM_OVERRIDE"), 1);
}

/* No device here reaches a GPU. */
CASE(gpu_options_that_cannot_be_kept_are_refused, .ranks = 1, .links = "", .needs = STAND_IN)
{
	int mode;
	size_t len = sizeof mode;
	load_cuda();
	open_port(&net, (struct wants){ .caps = FI_HMEM, .describes = true, .disabled = true });
	EQUAL(fi_setopt(&net.ep->fid, FI_OPT_ENDPOINT, CUDA_API_PERMITTED, &(bool){ false }, sizeof(bool)), -FI_EOPNOTSUPP);
	OK(fi_setopt(&net.ep->fid, FI_OPT_ENDPOINT, CUDA_API_PERMITTED, &(bool){ true }, sizeof(bool)));
	EQUAL(fi_setopt(&net.ep->fid, FI_OPT_ENDPOINT, FI_OPT_FI_HMEM_P2P, &(int){ FI_HMEM_P2P_REQUIRED }, len), -FI_EOPNOTSUPP);
	EQUAL(fi_setopt(&net.ep->fid, FI_OPT_ENDPOINT, FI_OPT_FI_HMEM_P2P, &(int){ 9 }, len), -FI_EINVAL);
	OK(fi_setopt(&net.ep->fid, FI_OPT_ENDPOINT, FI_OPT_FI_HMEM_P2P, &(int){ FI_HMEM_P2P_PREFERRED }, len));
	OK(fi_getopt(&net.ep->fid, FI_OPT_ENDPOINT, FI_OPT_FI_HMEM_P2P, &mode, &len));
	EQUAL(mode, FI_HMEM_P2P_PREFERRED);
}

CASE(gpu_and_host_parts_in_one_call, .except = QUICK_GUEST)
{
	start((struct wants){ .describes = true });
	struct buffer host = make_buffer(false, LONG), device = make_buffer(true, LONG), whole = make_buffer(true, LONG);
	struct remote_buffer far = far_side(&whole);
	for (size_t len = 300; len <= LONG; len *= 4000) {
		size_t third = len / 3;
		char *bytes = pattern(len, len + rank);
		struct iovec parts[] = { { device.at, third }, { host.at, third }, { device.at + third, third } };
		struct fi_rma_iov halves[] = { { far.address, len / 2, far.key }, { far.address + len / 2, len / 2, far.key } };
		void *descs[] = { device.desc, NULL, device.desc };
		struct op send = { 0 };
		put_bytes(device, 0, bytes, third), put_bytes(host, 0, bytes + third, third), put_bytes(device, third, bytes + 2 * third, third);
		POST(fi_sendv(net.ep, parts, descs, 3, peers[!rank], &send));
		RUN(fi_recv(net.ep, whole.at, len, whole.desc, ANY, &op));
		FINISH(&send);
		HOLDS(whole, 0, len, len + !rank);
		put_pattern(whole, 0, len, rank);
		barrier();
		RUN(fi_readmsg(net.ep, &(struct fi_msg_rma){ parts, descs, 3, peers[!rank], halves, 2, &op }, 0));
		HOLDS(device, 0, third, !rank);
		barrier();
		RUN(fi_writemsg(net.ep, &(struct fi_msg_rma){ parts, descs, 3, peers[!rank], halves, 2, &op }, FI_DELIVERY_COMPLETE | FI_FENCE));
		barrier();
		HOLDS(whole, 0, len, rank);
		free(bytes);
	}
	EQUAL(fi_send(net.ep, device.at + 1, LONG, device.desc, peers[!rank], NULL), -FI_EINVAL);
	free_buffer(host), free_buffer(device), free_buffer(whole);
}

CASE(gpu_injects_multi_receives_and_truncation, .except = QUICK_GUEST)
{
	start((struct wants){ .caps = FI_MULTI_RECV });
	struct buffer out = make_buffer(true, LONG), in = make_buffer(true, LONG + 100);
	struct op send = { 0 }, receive = { 0 };
	POST(fi_recvmsg(net.ep, &(struct fi_msg){ &(struct iovec){ in.at, in.len }, NULL, 1, ANY, &receive }, FI_MULTI_RECV));
	put_pattern(out, 0, 100, 1);
	POST(fi_inject(net.ep, out.at, 100, peers[!rank]));
	put_pattern(out, 0, LONG, 2);
	FINISH(&receive);
	barrier();
	POST(fi_send(net.ep, out.at, LONG, NULL, peers[!rank], &send));
	FINISH(&receive);
	CHECK(receive.entry.buf == in.at + 100 && receive.entry.flags & FI_MULTI_RECV);
	HOLDS(in, 0, 100, 1);
	HOLDS(in, 100, LONG, 2);
	FINISH(&send);
	for (size_t room = 64; room < LONG; room *= 10000) {
		put_pattern(in, room, 8, 3);
		POST(fi_send(net.ep, out.at, LONG, NULL, peers[!rank], &send));
		ENDS(FI_ETRUNC, fi_recv(net.ep, in.at, room, NULL, ANY, &op));
		FINISH(&send);
		HOLDS(in, 0, room, 2);
		HOLDS(in, room, 8, 3);
	}
}

CASE(gpu_atomics, .ranks = 3, .except = QUICK_GUEST)
{
	enum { ROUNDS = 50 };
	start((struct wants){ 0 });
	struct buffer cells = make_buffer(true, 24);
	struct remote_buffer mine = open_buffer(&cells, 0), all[MAX_RANKS];
	uint64_t latest = 0;
	put_bytes(cells, 0, (uint64_t[]){ 0, 1, 0 }, 24);
	gather(&mine, sizeof mine, all);
	EACH(i, ROUNDS) {
		RUN(fi_fetch_atomic(net.ep, cells.at + 8, 1, NULL, cells.at + 16, NULL, peers[0], all[0].address, all[0].key, FI_UINT64, FI_SUM, &op));
		uint64_t before = *(uint64_t *)get_bytes(cells, 16, 8);
		CHECK(before >= latest && before < 3 * ROUNDS);
		latest = before + 1;
	}
	barrier();
	EQUAL(*(uint64_t *)get_bytes(cells, 0, 8), rank ? 0 : 3 * ROUNDS);
	free_buffer(cells);
}

/* Before each message, both ends free their buffer and get its address again. */
static void reallocate(void)
{
	char *first = NULL;
	load_cuda();
	if (stand_in)
		stand_in->has_dmabuf = true;
	JOIN(.caps = FI_HMEM);
	EACH(round, 4) {
		struct buffer buffer = make_buffer(true, 200000);
		first = first ?: buffer.at;
		CHECK(!stand_in || buffer.at == first);
		EACH(again, 2)
			OK(pass(buffer, buffer.len, 2 * round + again));
		free_buffer(buffer);
	}
	if (stand_in && place == SHM)
		CHECK(stand_in->imports == 4 * rank && stand_in->open_imports <= rank);
}
static void went_direct(void) { COMPARE(counter(NULL, "device_direct_bytes"), >=, 14 * 200000); }
VARIANT(gpu_memory_that_is_allocated_again_is_never_stale, reallocate, .on = SHM | TCP)
VARIANT(gpu_memory_that_is_allocated_again_is_registered_again, reallocate, .on = VERBS, .needs = RXE | STAND_IN,
	.env = "FI_WEFT_DATAGRAMS=0 WEFT_STRICT=mlx5-ib,dmabuf", .after = went_direct)

CASE(gpu_handles_are_cached_within_a_bound, .on = SHM, .except = LIBFABRIC_2, .needs = STAND_IN)
{
	start((struct wants){ 0 });
	EACH(i, 80)
		OK(pass(make_buffer(true, 10000), 10000, i));
	CHECK(stand_in->imports == 80 * rank && stand_in->open_imports <= 64);
	/* They are let go of a few seconds after their last use, with no call. */
	while (as_mpi && __atomic_load_n(&stand_in->open_imports, __ATOMIC_RELAXED))
		usleep(10000);
}

/* At each end in turn a copy fails, while a message from the host is under way beside it. */
static void failed_copies(void)
{
	start((struct wants){ 0 });
	capture_errors();
	struct buffer device = make_buffer(true, LONG), host = make_buffer(false, LONG);
	struct remote_buffer far = far_side(&device);
	bool has_ipc = place == SHM && !getenv("FI_HMEM_DISABLE_P2P");
	EACH(faulty, 2) for (size_t len = 100; len <= LONG; len *= 12000) EACH(kind, 3) {
		struct op beside = { 0 };
		/* By IPC only the sink copies. */
		if (has_ipc && len == LONG && faulty != (kind != 2))
			continue;
		if (rank == 0)
			put_pattern(host, 0, LONG, kind);
		stand_in->copies_until_failure = rank != faulty ? 0 : len == LONG && !has_ipc ? 2 : 1;
		barrier();
		POST(rank ? fi_recv(net.ep, host.at, LONG, NULL, ANY, &beside) : fi_send(net.ep, host.at, LONG, NULL, peers[1], &beside));
		/* A short message that cannot be read is never sent. */
		if (kind == 0 && (rank == 0 || faulty || len == LONG))
			EQUAL(pass(device, len, 5), faulty && rank == 0 ? 0 : FI_EIO);
		if (kind == 1 && rank == 0)
			ENDS(FI_EIO, fi_write(net.ep, device.at, len, NULL, peers[1], far.address, far.key, &op));
		if (kind == 2 && rank == 0)
			ENDS(FI_EIO, fi_read(net.ep, device.at, len, NULL, peers[1], far.address, far.key, &op));
		FINISH(&beside);
		HOLDS(host, 0, LONG, kind);
		barrier();
		OK(pass(device, len, 6));
		barrier();
	}
	EQUAL(errors_with("CUDA_ERROR_ILLEGAL_ADDRESS"), 1);
	free_buffer(device);
}
VARIANT(gpu_copy_that_fails_harms_nothing_else, failed_copies, .on = SHM | TCP, .needs = STAND_IN)
VARIANT(gpu_staged_copy_that_fails_harms_nothing_else, failed_copies, .on = SHM | VERBS, .needs = STAND_IN, .env = "FI_HMEM_DISABLE_P2P=1", .except = QUICK_GUEST)

CASE(gpu_staging_is_bounded_whatever_the_peers, .ranks = 6, .on = SHM | TCP, .needs = STAND_IN, .env = "FI_WEFT_STAGING=2m FI_HMEM_DISABLE_P2P=1")
{
	start((struct wants){ 0 });
	struct buffer out = make_buffer(true, 3 * MIB), in = make_buffer(true, ranks * 3 * MIB);
	struct op ops[2][MAX_RANKS] = { 0 };
	put_pattern(out, 0, out.len, rank);
	EACH(peer, ranks) if (peer != (size_t)rank) {
		POST(fi_send(net.ep, out.at, out.len, NULL, peers[peer], &ops[0][peer]));
		POST(fi_recv(net.ep, in.at + peer * out.len, out.len, NULL, peers[peer], &ops[1][peer]));
	}
	EACH(peer, ranks) if (peer != (size_t)rank) {
		FINISH(&ops[0][peer]);
		FINISH(&ops[1][peer]);
		HOLDS(in, peer * out.len, out.len, peer);
	}
	CHECK(stand_in->pinned_bytes > 0 && stand_in->pinned_bytes <= 2 * MIB);
}

CASE(gpu_copy_under_way_blocks_nobody, .needs = STAND_IN, .env = "FI_HMEM_DISABLE_P2P=1", .except = QUICK_GUEST)
{
	start((struct wants){ 0 });
	struct buffer slow = make_buffer(true, LONG), other = make_buffer(true, 8), host = make_buffer(false, LONG);
	struct op op = { 0 };
	stand_in->is_stalled = true;
	put_pattern(slow, 0, LONG, rank);
	POST(rank ? fi_recv(net.ep, slow.at, LONG, NULL, ANY, &op) : fi_send(net.ep, slow.at, LONG, NULL, peers[1], &op));
	OK(pass(other, 8, 1) || pass(host, LONG, 2));
	CHECK(!op.done);
	barrier();
	/* Nobody polls now, so the progress threads see the transfer through. */
	stand_in->is_stalled = false;
	while (rank == 1 && memcmp(get_bytes(slow, LONG - 8, 8), (char *)fill(host.at, LONG, 0) + LONG - 8, 8))
		usleep(1000);
	barrier();
	FINISH(&op);
	HOLDS(slow, 0, LONG, 0);
}

/* The stand-in aborts if a copy still runs when the memory is freed. */
CASE(gpu_region_that_closes_is_left_alone, .needs = STAND_IN, .env = "FI_HMEM_DISABLE_P2P=1", .except = QUICK_GUEST)
{
	start((struct wants){ 0 });
	EACH(writes, 2) {
		struct buffer buffer = make_buffer(true, 8 * MIB);
		struct remote_buffer far = far_side(&buffer);
		long pinned = stand_in->pinned_bytes;
		stand_in->is_stalled = rank == 1;
		barrier();
		if (rank == 0 && writes)
			ENDS(FI_EKEYREJECTED, fi_write(net.ep, buffer.at, buffer.len, NULL, peers[1], far.address, far.key, &op));
		else if (rank == 0)
			ENDS(FI_EKEYREJECTED, fi_read(net.ep, buffer.at, buffer.len, NULL, peers[1], far.address, far.key, &op));
		while (rank == 1 && stand_in->pinned_bytes == pinned)
			progress();
		free_buffer(buffer);
		stand_in->is_stalled = false;
		barrier();
	}
	OK(pass(make_buffer(true, LONG), LONG, 1));
}

CASE(gpu_read_by_a_handle_fails_if_the_region_closes_under_it, .on = SHM, .needs = STAND_IN)
{
	start((struct wants){ 0 });
	struct buffer buffer = make_buffer(true, LONG);
	struct remote_buffer far = far_side(&buffer);
	struct op op = { 0 };
	stand_in->is_stalled = true;
	if (rank == 0)
		POST(fi_read(net.ep, buffer.at, LONG, NULL, peers[1], far.address, far.key, &op));
	while (rank == 0 && !stand_in->imports)
		progress();
	barrier();
	OK(fi_close(&buffer.mr->fid));
	barrier();
	stand_in->is_stalled = false;
	if (rank == 0)
		EQUAL(outcome(&op), FI_EKEYREJECTED);
}

/* Open MPI gives the descriptor itself where a list of them belongs. */
CASE(gpu_claimed_receive_as_open_mpi_posts_it, .on = SHM)
{
	start((struct wants){ .describes = true });
	struct buffer in = make_buffer(true, 100);
	struct op op = { 0 };
	struct fi_msg_tagged message = { &(struct iovec){ in.at, 100 }, in.desc, 1, ANY, 3, 0, &op };
	send_checked(peers[!rank], 100, 3);
	do
		POST(fi_trecvmsg(net.ep, &message, FI_PEEK | FI_CLAIM));
	while (outcome(&op));
	POST(fi_trecvmsg(net.ep, &message, FI_CLAIM));
	FINISH(&op);
	HOLDS(in, 0, 100, 3);
	free_buffer(in);
}

CASE(gpu_transfer_ends_when_its_peer_dies, .needs = STAND_IN, .env = "FI_HMEM_DISABLE_P2P=1", .victims = 2, .except = QUICK_GUEST)
{
	start((struct wants){ 0 });
	struct buffer out = make_buffer(true, 8 * MIB), in = make_buffer(true, 8 * MIB);
	struct op ops[2] = { 0 };
	OK(pass(out, LONG, 1));
	long pinned = stand_in->pinned_bytes;
	stand_in->is_stalled = rank == 1;
	barrier();
	POST(fi_send(net.ep, out.at, out.len, NULL, peers[!rank], &ops[0]));
	POST(fi_recv(net.ep, in.at, in.len, NULL, peers[!rank], &ops[1]));
	while (rank == 1 && stand_in->pinned_bytes < pinned + 4608 * KIB)
		progress();
	if (rank == 1)
		raise(SIGKILL);
	EACH(i, 2)
		EQUAL(outcome(&ops[i]), FI_ECONNRESET);
	await_death(1);
	free_buffer(out), free_buffer(in);
}
