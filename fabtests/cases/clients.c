/*
 * A replay of each client of docs/clients.md: its API version, hints, room for a name, order of binds and
 * registrations, and then checked data in its manner. */
#include "gpu.h"
#include <poll.h>
#include <stddef.h>

#define BASIC (FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY)
#define ALL_ACCESS (FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE)
/* Options that came after libfabric 1.17. */
enum { SHARED_MEMORY_PERMITTED = 11, MAX_MSG_SIZE = 12, INJECT_RMA_SIZE = 18 };
enum { LONG = 200000 };

struct client {
	uint32_t api, addr_format, protocol;
	uint64_t caps, mode, order, op_flags;
	int mr_mode;
	enum fi_threading threading;
	enum fi_progress progress;
	enum fi_av_type av_type;
	enum fi_wait_obj wait;
	size_t cq_data, name_room;
	bool names_domain;
	int context_bits;
};
static struct client client;
static char memory[LONG], local[LONG];
static struct remote_buffer remote;
static void *desc;

static void open_as(struct client given)
{
	struct fi_info *hints = fi_allocinfo(), *info;
	client = given;
	hints->caps = client.caps, hints->mode = client.mode, hints->addr_format = client.addr_format;
	hints->ep_attr->type = FI_EP_RDM, hints->ep_attr->protocol = client.protocol;
	hints->tx_attr->msg_order = hints->rx_attr->msg_order = client.order;
	hints->tx_attr->op_flags = client.op_flags;
	*hints->domain_attr = (struct fi_domain_attr){ .mr_mode = client.mr_mode, .threading = client.threading, .av_type = client.av_type,
						       .data_progress = client.progress, .cq_data_size = client.cq_data };
	hints->fabric_attr->prov_name = strdup("weft");
	uint32_t api = client.api ?: fi_version();
	OK(fi_getinfo(api, NULL, NULL, 0, hints, &info));
	if (client.names_domain) {
		while (info->next)
			info = info->next;
		CHECK(place != VERBS || (info->nic->bus_attr && info->nic->link_attr->state == FI_LINK_UP));
		hints->domain_attr->name = strdup(info->domain_attr->name);
		OK(fi_getinfo(api, NULL, NULL, 0, hints, &info));
	}
	CHECK(!(client.caps & ~info->caps) && !(client.order & ~info->tx_attr->msg_order) && !(info->mode & ~client.mode));
	open_domain_as(&net, info, (struct fi_av_attr){ .type = client.av_type, .rx_ctx_bits = client.context_bits },
		       (struct fi_cq_attr){ .format = FI_CQ_FORMAT_TAGGED, .wait_obj = client.wait });
}

static fi_addr_t meet(struct fid_ep *ep)
{
	char names[2][NAME_ROOM] = { 0 };
	size_t len = client.name_room ?: FI_NAME_MAX;
	OK(fi_getname(&ep->fid, names[rank], &len));
	gather(names[rank], NAME_ROOM, names);
	fi_addr_t peer = insert(&net, names[!rank]);
	barrier();
	return peers[!rank] = peer;
}

static void start(struct client given)
{
	open_as(given);
	meet(net.ep = open_endpoint(&net));
}

/* Registers `memory` for the peer and `local` for itself, as a client that is ready for FI_MR_LOCAL and FI_MR_ENDPOINT. */
static void register_both(void)
{
	struct remote_buffer both[2];
	EACH(i, 2) {
		struct fi_mr_attr attr = { &(struct iovec){ i ? local : memory, LONG }, 1, ALL_ACCESS, .requested_key = 1 + i };
		struct fid_mr *mr;
		OK(fi_mr_regattr(net.domain, &attr, 0, &mr));
		own(&mr->fid);
		if (client.mr_mode & FI_MR_ENDPOINT)
			OK(fi_mr_bind(mr, &net.ep->fid, 0) || fi_mr_enable(mr));
		if (i == 0)
			both[rank] = (struct remote_buffer){ net.info->domain_attr->mr_mode & (FI_MR_VIRT_ADDR | FI_MR_BASIC) ? (uintptr_t)memory : 0, fi_mr_key(mr) };
		desc = fi_mr_desc(mr);
	}
	gather(&both[rank], sizeof *both, both);
	remote = both[!rank];
}

static void tagged_messages(struct fid_ep *tx, struct fid_ep *rx, fi_addr_t to)
{
	EACH(i, 2) {
		struct op send = { 0 };
		size_t len = i ? LONG : 64;
		POST(fi_tsend(tx, fill(local, len, i), len, desc, to, i, &send));
		RUN(fi_trecv(rx, memory, len, desc, ANY, i, 0, &op));
		FINISH(&send);
		VERIFY(memory, len, i);
	}
	barrier();
}

static void read_peer(void)
{
	fill(memory, LONG, rank);
	barrier();
	RUN(fi_read(net.ep, local, LONG, desc, peers[!rank], remote.address, remote.key, &op));
	VERIFY(local, LONG, !rank);
	barrier();
}

/* Two halves, of which only the second tells the target. */
static void write_with_data(void)
{
	EACH(half, 2) {
		struct iovec part = { (char *)fill(local, LONG, 3) + half * LONG / 2, LONG / 2 };
		struct fi_rma_iov target = { remote.address + half * LONG / 2, LONG / 2, remote.key };
		RUN(fi_writemsg(net.ep, &(struct fi_msg_rma){ &part, &desc, 1, peers[!rank], &target, 1, &op, 0xabcd0123 },
				FI_COMPLETION | FI_DELIVERY_COMPLETE | (half ? FI_REMOTE_CQ_DATA : FI_MORE)));
	}
	while (!notice_count)
		progress();
	EQUAL(notices[0].entry.data, 0xabcd0123);
	VERIFY(memory, LONG, 3);
	barrier();
}

/* An active message, which lands in a multi-receive buffer. */
static void request(struct fid_ep *ep, fi_addr_t to)
{
	static char buffer[4096];
	static struct op receive;
	OK(fi_setopt(&ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &(size_t){ 1024 }, sizeof(size_t)));
	POST(fi_recvmsg(ep, &(struct fi_msg){ &(struct iovec){ buffer, sizeof buffer }, NULL, 1, ANY, &receive, 0 }, FI_MULTI_RECV));
	EACH(i, 2) {
		barrier();
		POST(fi_inject(ep, fill(local, 200, i), 200, to));
		FINISH(&receive);
		VERIFY(receive.entry.buf, 200, i);
		CHECK(!(client.caps & FI_SOURCE) || receive.source == 0x5eed);
	}
	OK(fi_cancel(&ep->fid, &receive));
	EQUAL(outcome(&receive), FI_ECANCELED);
}

/* A put and an atomic sum that only a counter reports, and then the wait for it. */
static void put_and_add(struct fid_cntr *cntr)
{
	uint64_t zero = 0;
	POST(fi_write(net.ep, fill(local, LONG, 4), LONG, desc, peers[!rank], remote.address, remote.key, NULL));
	OK(fi_cntr_wait(cntr, 1, -1));
	POST(fi_inject_atomic(net.ep, &zero, 1, peers[!rank], remote.address, remote.key, FI_UINT64, FI_SUM));
	OK(fi_cntr_wait(cntr, 2, -1));
	barrier();
	VERIFY(memory, LONG, 4);
}

static struct fid_cntr *bind_counter(int which, uint64_t flags)
{
	OK(fi_cntr_open(net.domain, &(struct fi_cntr_attr){ .wait_obj = FI_WAIT_UNSPEC }, &net.counters[which], NULL));
	OK(fi_ep_bind(net.ep, &net.counters[which]->fid, flags));
	return net.counters[which];
}

static void open_disabled(uint64_t flags)
{
	OK(fi_endpoint(net.domain, net.info, &net.ep, NULL));
	OK(fi_ep_bind(net.ep, &net.av->fid, 0) || fi_ep_bind(net.ep, &net.cq->fid, FI_TRANSMIT | FI_RECV | flags));
}

static void register_all_memory(void)
{
	struct remote_buffer both[2];
	both[rank] = (struct remote_buffer){ (uintptr_t)memory, region(NULL, SIZE_MAX, ALL_ACCESS, NULL).key };
	gather(&both[rank], sizeof *both, both);
	remote = both[!rank];
}

static size_t size_option(int option)
{
	size_t value, len = sizeof value;
	OK(fi_getopt(&net.ep->fid, FI_OPT_ENDPOINT, option, &value, &len));
	return value;
}

/* As `write_with_data` and `read_peer`, between buffers on the GPU. */
static void write_and_read_on_gpu(void)
{
	struct buffer own = make_buffer(true, LONG), exposed = make_buffer(true, LONG);
	struct remote_buffer mine = open_buffer(&exposed, 0), both[2];
	size_t before = notice_count;
	gather(&mine, sizeof mine, both);
	put_pattern(own, 0, LONG, rank);
	RUN(fi_writedata(net.ep, own.at, LONG, own.desc, 7, peers[!rank], both[!rank].address, both[!rank].key, &op));
	while (notice_count == before)
		progress();
	HOLDS(exposed, 0, LONG, !rank);
	/* NCCL flushes with a short read of its own memory. */
	char self[NAME_ROOM];
	name_of(net.ep, self);
	RUN(fi_read(net.ep, local, 4, desc, insert(&net, self), mine.address, mine.key, &op));
	VERIFY(local, 4, !rank);
	put_pattern(own, 0, LONG, 9);
	RUN(fi_read(net.ep, own.at, LONG, own.desc, peers[!rank], both[!rank].address, both[!rank].key, &op));
	HOLDS(own, 0, LONG, rank);
	barrier();
	free_buffer(own), free_buffer(exposed);
}

/*
 * With shm as its only link, an endpoint keeps that. Returns whether CUDA calls can be forbidden. If not, NCCL gives it
 * only host memory.
 */
static bool start_nccl(uint64_t caps, enum fi_threading threading)
{
	load_cuda();
	open_as((struct client){ .caps = caps | FI_HMEM | FI_LOCAL_COMM | FI_REMOTE_COMM, .mode = FI_CONTEXT | FI_CONTEXT2, .order = FI_ORDER_SAS,
				 .mr_mode = FI_MR_LOCAL | FI_MR_HMEM | FI_MR_ENDPOINT | BASIC, .threading = threading, .cq_data = 4,
				 .name_room = 56, .names_domain = true });
	open_disabled(0);
	OK(fi_setopt(&net.ep->fid, FI_OPT_ENDPOINT, SHARED_MEMORY_PERMITTED, &(bool){ false }, sizeof(bool)));
	int refusal = fi_setopt(&net.ep->fid, FI_OPT_ENDPOINT, CUDA_API_PERMITTED, &(bool){ false }, sizeof(bool));
	CHECK(!refusal || refusal == -FI_EOPNOTSUPP);
	OK(fi_enable(net.ep));
	meet(net.ep);
	register_both();
	return !refusal;
}

CASE(client_aws_ofi_nccl_send_and_receive)
{
	start_nccl(FI_MSG | FI_TAGGED | FI_RMA | FI_READ | FI_REMOTE_READ, FI_THREAD_SAFE);
	tagged_messages(net.ep, net.ep, peers[!rank]);
	read_peer();
}

CASE(client_aws_ofi_nccl_rdma)
{
	start_nccl(FI_MSG | FI_RMA, FI_THREAD_COMPLETION);
	EQUAL(size_option(INJECT_RMA_SIZE), net.info->tx_attr->inject_size);
	EQUAL(size_option(MAX_MSG_SIZE), net.info->ep_attr->max_msg_size);
	write_with_data();
}

CASE(client_aws_ofi_nccl_with_gpudirect, .on = VERBS, .needs = RXE | STAND_IN, .env = "WEFT_STRICT=mlx5-ib,dmabuf")
{
	CHECK(start_nccl(FI_MSG | FI_RMA, FI_THREAD_COMPLETION));
	stand_in->has_dmabuf = true, stand_in->calls = 0;
	write_and_read_on_gpu();
	EQUAL(stand_in->calls, 0);
}

CASE(client_nixl_on_a_gpu)
{
	load_cuda();
	start((struct client){ .caps = FI_MSG | FI_RMA | FI_HMEM, .mode = FI_CONTEXT, .mr_mode = FI_MR_LOCAL | FI_MR_HMEM | BASIC,
			       .threading = FI_THREAD_COMPLETION, .name_room = 56, .names_domain = true });
	register_both();
	write_with_data();
	write_and_read_on_gpu();
}

/* Its heap is on the GPU. A put is followed by an atomic signal, and a counter tells of both. */
CASE(client_nvshmem_on_a_gpu)
{
	load_cuda();
	open_as((struct client){ .caps = FI_RMA | FI_ATOMIC | FI_HMEM, .mr_mode = BASIC, .op_flags = FI_DELIVERY_COMPLETE, .threading = FI_THREAD_SAFE, .names_domain = true });
	open_disabled(FI_SELECTIVE_COMPLETION);
	struct fid_cntr *cntr = bind_counter(WRITTEN, FI_READ | FI_WRITE);
	OK(fi_enable(net.ep));
	meet(net.ep);
	struct buffer heap = make_buffer(true, 2 * LONG + 8);
	struct remote_buffer mine = open_buffer(&heap, 0), both[2];
	uint64_t signal = 40;
	put_pattern(heap, 0, LONG, rank);
	put_bytes(heap, 2 * LONG, &signal, 8);
	gather(&mine, sizeof mine, both);
	POST(fi_write(net.ep, heap.at, LONG, heap.desc, peers[!rank], both[!rank].address + LONG, both[!rank].key, NULL));
	OK(fi_cntr_wait(cntr, 1, -1));
	POST(fi_inject_atomic(net.ep, &(uint64_t){ 2 }, 1, peers[!rank], both[!rank].address + 2 * LONG, both[!rank].key, FI_UINT64, FI_SUM));
	OK(fi_cntr_wait(cntr, 2, -1));
	barrier();
	HOLDS(heap, LONG, LONG, !rank);
	EQUAL(*(uint64_t *)get_bytes(heap, 2 * LONG, 8), 42);
	free_buffer(heap);
}

CASE(client_lci)
{
	start((struct client){ .api = FI_VERSION(1, 6), .caps = FI_MSG | FI_RMA, .mode = FI_LOCAL_MR, .mr_mode = FI_MR_LOCAL | FI_MR_ENDPOINT | BASIC,
			       .threading = FI_THREAD_SAFE, .progress = FI_PROGRESS_MANUAL, .av_type = FI_AV_MAP, .name_room = 48, .names_domain = true });
	register_both();
	struct op send = { 0 };
	POST(fi_senddata(net.ep, fill(local, 8000, 1), 8000, desc, 9, peers[!rank], &send));
	RUN(fi_recv(net.ep, memory, LONG, desc, ANY, &op));
	FINISH(&send);
	VERIFY(memory, 8000, 1);
	barrier();
	write_with_data();
}

CASE(client_mercury)
{
	open_as((struct client){ .api = FI_VERSION(1, 13), .caps = FI_MSG | FI_TAGGED | FI_RMA | FI_DIRECTED_RECV | FI_MULTI_RECV | FI_SOURCE | FI_SOURCE_ERR | FI_AV_USER_ID,
				 .mode = FI_CONTEXT | FI_ASYNC_IOV, .mr_mode = FI_MR_LOCAL | FI_MR_ENDPOINT | BASIC, .addr_format = FI_SOCKADDR_IN, .protocol = 0x776566,
				 .op_flags = FI_INJECT_COMPLETE, .progress = FI_PROGRESS_MANUAL, .av_type = FI_AV_MAP, .wait = FI_WAIT_FD });
	char names[2][NAME_ROOM];
	struct op send = { 0 };
	int descriptor;
	name_of(net.ep = open_endpoint(&net), names[rank]);
	gather(names[rank], NAME_ROOM, names);
	peers[!rank] = 0x5eed;
	EQUAL(fi_av_insert(net.av, names[!rank], 1, &peers[!rank], FI_AV_USER_ID, NULL), 1);
	register_both();
	request(net.ep, peers[!rank]);
	read_peer();
	OK(fi_control(&net.cq->fid, FI_GETWAIT, &descriptor));
	POST(fi_tsend(net.ep, local, 8, desc, insert_service("127.0.0.1", "7499"), 0, &send));
	OK(fi_cancel(&net.ep->fid, &send));
	while (!fi_trywait(net.fabric, (struct fid *[]){ &net.cq->fid }, 1))
		poll(&(struct pollfd){ descriptor, POLLIN, 0 }, 1, -1);
	EQUAL(outcome(&send), FI_ECANCELED);
}

CASE(client_sandia_openshmem)
{
	open_as((struct client){ .api = FI_VERSION(1, 5), .caps = FI_RMA | FI_ATOMIC | FI_RMA_EVENT, .mr_mode = FI_MR_RMA_EVENT, .op_flags = FI_DELIVERY_COMPLETE,
				 .threading = FI_THREAD_DOMAIN, .progress = FI_PROGRESS_AUTO, .av_type = FI_AV_TABLE, .name_room = 128 });
	open_disabled(FI_SELECTIVE_COMPLETION);
	OK(fi_enable(net.ep));
	struct fid_cntr *arrived = open_counter();
	register_all_memory();
	OK(fi_mr_bind((struct fid_mr *)net.owned[net.owned_count - 1], &arrived->fid, FI_REMOTE_WRITE));
	meet(net.ep);
	put_and_add(bind_counter(WRITTEN, FI_WRITE));
	/* The target may count an operation just after its initiator has been told. */
	OK(fi_cntr_wait(arrived, 2, -1));
	EQUAL(fi_cntr_read(arrived), 2);
}

/* One endpoint each for RMA, requests and replies. */
CASE(client_gasnet)
{
	open_as((struct client){ .api = FI_VERSION(1, 9), .caps = FI_RMA | FI_MSG | FI_MULTI_RECV, .mode = FI_CONTEXT, .mr_mode = FI_MR_ENDPOINT | BASIC,
				 .op_flags = FI_DELIVERY_COMPLETE, .threading = FI_THREAD_DOMAIN, .av_type = FI_AV_TABLE });
	EACH(i, 2) {
		struct fid_ep *ep = open_endpoint(&net);
		own(&ep->fid);
		request(ep, meet(ep));
	}
	meet(net.ep = open_endpoint(&net));
	register_both();
	RUN(fi_write(net.ep, fill(local, LONG, 1), LONG, NULL, peers[!rank], remote.address, remote.key, &op));
	barrier();
	VERIFY(memory, LONG, 1);
	read_peer();
}

/* It relies on the order to tell the target of a put that it has not waited for. */
CASE(client_chapel)
{
	start((struct client){ .caps = FI_MSG | FI_MULTI_RECV | FI_RMA | FI_ATOMIC | FI_FENCE, .mr_mode = FI_MR_LOCAL | FI_MR_ENDPOINT, .op_flags = FI_COMPLETION,
			       .order = FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW | FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAW | FI_ORDER_SAW | FI_ORDER_SAS,
			       .threading = FI_THREAD_DOMAIN, .av_type = FI_AV_TABLE });
	struct op put = { 0 };
	register_all_memory();
	POST(fi_write(net.ep, pattern(LONG, 5), LONG, NULL, peers[!rank], remote.address, remote.key, &put));
	request(net.ep, peers[!rank]);
	VERIFY(memory, LONG, 5);
	FINISH(&put);
	barrier();
	read_peer();
}

/* Its structures end where those of API 1.0 do, and here at a page that cannot be touched. */
static void as_charm(int mr_mode, int expected)
{
	start((struct client){ .api = FI_VERSION(1, 0), .caps = FI_TAGGED | FI_RMA, .mode = FI_CONTEXT, .mr_mode = mr_mode, .av_type = FI_AV_MAP });
	EQUAL(net.info->domain_attr->mr_mode, expected);
	size_t page = getpagesize(), error_len = offsetof(struct fi_cq_err_entry, err_data_size), attr_len = offsetof(struct fi_mr_attr, auth_key_size);
	char *end = (char *)mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + page;
	OK(mprotect(end, page, PROT_NONE));
	struct fi_mr_attr attr = { &(struct iovec){ local, 8 }, 1, FI_REMOTE_READ, .requested_key = 9 };
	struct fid_mr *mr;
	OK(fi_mr_regattr(net.domain, memcpy(end - attr_len, &attr, attr_len), 0, &mr));
	CHECK((fi_mr_key(mr) == 9) == (expected == FI_MR_SCALABLE) && !fi_close(&mr->fid));
	OK(fi_trecv(net.ep, local, 8, NULL, ANY, 99, 0, &attr) || fi_cancel(&net.ep->fid, &attr));
	EQUAL(fi_cq_readerr(net.cq, (void *)(end - error_len), 0), 1);
	EQUAL(*(int *)(end - error_len + offsetof(struct fi_cq_err_entry, err)), FI_ECANCELED);
	register_both();
	tagged_messages(net.ep, net.ep, peers[!rank]);
	read_peer();
}
CASE(client_charm) { as_charm(FI_MR_UNSPEC, FI_MR_SCALABLE); }
CASE(client_charm_with_basic_regions, .except = QUICK_GUEST) { as_charm(FI_MR_BASIC, FI_MR_BASIC); }

CASE(client_adios2)
{
	start((struct client){ .api = FI_VERSION(1, 5), .caps = FI_MSG | FI_SEND | FI_RECV | FI_RMA | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE,
			       .mode = FI_CONTEXT | FI_LOCAL_MR | FI_CONTEXT2 | FI_MSG_PREFIX | FI_ASYNC_IOV | FI_RX_CQ_DATA, .mr_mode = FI_MR_BASIC,
			       .progress = FI_PROGRESS_AUTO, .av_type = FI_AV_MAP, .wait = FI_WAIT_UNSPEC, .names_domain = true });
	struct fi_cq_tagged_entry entry;
	fill(memory, LONG, rank);
	register_both();
	POST(fi_read(net.ep, local, LONG, desc, peers[!rank], remote.address, remote.key, local));
	CHECK(fi_cq_sread(net.cq, &entry, 1, NULL, -1) == 1 && entry.op_context == local);
	VERIFY(local, LONG, !rank);
	barrier();
}

CASE(client_oneccl)
{
	struct fid_ep *tx, *rx;
	open_as((struct client){ .api = FI_VERSION(1, 10), .caps = FI_TAGGED, .mode = FI_CONTEXT, .threading = FI_THREAD_SAFE,
				 .progress = FI_PROGRESS_MANUAL, .av_type = FI_AV_TABLE, .context_bits = 2 });
	COMPARE(net.info->domain_attr->max_ep_tx_ctx, >, 1);
	net.info->ep_attr->tx_ctx_cnt = net.info->ep_attr->rx_ctx_cnt = 2;
	OK(fi_scalable_ep(net.domain, net.info, &net.ep, NULL) || fi_scalable_ep_bind(net.ep, &net.av->fid, 0));
	OK(fi_tx_context(net.ep, 1, net.info->tx_attr, &tx, NULL) || fi_ep_bind(tx, &net.cq->fid, FI_SEND));
	OK(fi_rx_context(net.ep, 1, net.info->rx_attr, &rx, NULL) || fi_ep_bind(rx, &net.cq->fid, FI_RECV));
	own(&tx->fid), own(&rx->fid);
	OK(fi_enable(rx) || fi_enable(tx) || fi_enable(net.ep));
	tagged_messages(tx, rx, fi_rx_addr(meet(net.ep), 1, 2));
}
