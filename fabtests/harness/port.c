/* Opening an endpoint, waiting for its completions, and checked data. */
#include "harness.h"
#include <sched.h>

struct port net;
fi_addr_t peers[MAX_RANKS];
struct op notices[256];
size_t notice_count;

struct fi_info *hints_for(struct wants wants)
{
	struct fi_info *hints = fi_allocinfo();
	hints->caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV | wants.caps;
	hints->ep_attr->type = FI_EP_RDM;
	hints->tx_attr->msg_order = hints->rx_attr->msg_order = wants.order;
	hints->ep_attr->tx_ctx_cnt = hints->ep_attr->rx_ctx_cnt = wants.contexts;
	if (wants.contexts == FI_SHARED_CONTEXT)
		hints->caps &= ~FI_DIRECTED_RECV;
	hints->domain_attr->threading = wants.threading ? wants.threading : as_mpi ? FI_THREAD_DOMAIN : FI_THREAD_SAFE;
	hints->domain_attr->data_progress = wants.manual ? FI_PROGRESS_MANUAL : FI_PROGRESS_UNSPEC;
	hints->domain_attr->mr_mode = wants.provider_keys ? FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY : 0;
	hints->domain_attr->mr_mode |= wants.describes ? FI_MR_HMEM : 0;
	hints->fabric_attr->prov_name = strdup("weft");
	if (wants.auth_key) {
		hints->ep_attr->auth_key = (uint8_t *)strdup(wants.auth_key);
		hints->ep_attr->auth_key_size = strlen(wants.auth_key);
	}
	if (wants.service)
		hints->addr_format = FI_SOCKADDR_IN;
	return hints;
}

void open_domain_as(struct port *port, struct fi_info *info, struct fi_av_attr av, struct fi_cq_attr cq)
{
	*port = (struct port){ .info = info };
	OK(fi_fabric(info->fabric_attr, &port->fabric, NULL));
	OK(fi_domain(port->fabric, info, &port->domain, NULL));
	OK(fi_av_open(port->domain, &av, &port->av, NULL));
	OK(fi_cq_open(port->domain, &cq, &port->cq, NULL));
}

void open_domain(struct port *port, struct wants wants)
{
	struct fi_info *hints = hints_for(wants), *info;
	struct fi_av_attr av = { .type = wants.av_type ? wants.av_type : FI_AV_TABLE };
	struct fi_cq_attr cq = { .format = wants.format ? wants.format : FI_CQ_FORMAT_TAGGED, .wait_obj = wants.wait };
	if (wants.caps & FI_NAMED_RX_CTX)
		av.rx_ctx_bits = 4;
	OK(fi_getinfo(API, wants.node, wants.service, wants.service ? FI_SOURCE : 0, hints, &info));
	fi_freeinfo(hints);
	open_domain_as(port, info, av, cq);
}

static struct fid_ep *bound_endpoint(struct port *port, uint64_t flags)
{
	struct fid_ep *ep;
	OK(fi_endpoint(port->domain, port->info, &ep, NULL));
	OK(fi_ep_bind(ep, &port->av->fid, 0));
	OK(fi_ep_bind(ep, &port->cq->fid, FI_TRANSMIT | FI_RECV | flags));
	return ep;
}

struct fid_ep *open_endpoint(struct port *port)
{
	struct fid_ep *ep = bound_endpoint(port, 0);
	OK(fi_enable(ep));
	return ep;
}

void open_port(struct port *port, struct wants wants)
{
	const uint64_t directions[] = { FI_SEND, FI_RECV, FI_WRITE, FI_READ, FI_REMOTE_WRITE, FI_REMOTE_READ };
	struct fi_cntr_attr attr = { .wait_obj = FI_WAIT_UNSPEC };
	open_domain(port, wants);
	port->ep = bound_endpoint(port, wants.bind_flags);
	EACH(i, !wants.counters ? 0 : wants.caps & FI_RMA_EVENT ? COUNTERS : REMOTELY_WRITTEN) {
		OK(fi_cntr_open(port->domain, &attr, &port->counters[i], NULL));
		OK(fi_ep_bind(port->ep, &port->counters[i]->fid, directions[i]));
	}
	if (!wants.disabled)
		OK(fi_enable(port->ep));
}

void own(struct fid *fid)
{
	CHECK(net.owned_count < COUNT(net.owned));
	net.owned[net.owned_count++] = fid;
}

struct fid_cntr *open_counter(void)
{
	struct fid_cntr *cntr;
	OK(fi_cntr_open(net.domain, &(struct fi_cntr_attr){ .wait_obj = FI_WAIT_UNSPEC }, &cntr, NULL));
	own(&cntr->fid);
	return cntr;
}

void close_port(struct port *port)
{
	if (!port->info)
		return;
	while (port->owned_count)
		OK(fi_close(port->owned[--port->owned_count]));
	if (port->ep)
		OK(fi_close(&port->ep->fid));
	EACH(i, COUNTERS)
		if (port->counters[i])
			OK(fi_close(&port->counters[i]->fid));
	OK(fi_close(&port->cq->fid));
	OK(fi_close(&port->av->fid));
	OK(fi_close(&port->domain->fid));
	OK(fi_close(&port->fabric->fid));
	fi_freeinfo(port->info);
	*port = (struct port){ 0 };
}

void name_of(struct fid_ep *ep, char name[NAME_ROOM])
{
	size_t len = NAME_ROOM;
	memset(name, 0, NAME_ROOM);
	OK(fi_getname(&ep->fid, name, &len));
}

fi_addr_t insert(struct port *port, const char *name)
{
	fi_addr_t address;
	EQUAL(fi_av_insert(port->av, name, 1, &address, 0, NULL), 1);
	return address;
}

fi_addr_t insert_service(const char *node, const char *service)
{
	fi_addr_t address;
	EQUAL(fi_av_insertsvc(net.av, node, service, &address, 0, NULL), 1);
	return address;
}

void introduce(struct fid_ep *ep, fi_addr_t *addresses)
{
	char mine[NAME_ROOM], all[MAX_RANKS][NAME_ROOM];
	name_of(ep, mine);
	gather(mine, NAME_ROOM, all);
	EACH(i, ranks)
		addresses[i] = insert(&net, all[i]);
	barrier();
}

void join(struct wants wants)
{
	open_port(&net, wants);
	introduce(net.ep, peers);
}

/* With no `mr`, the region is closed with the port. */
struct remote_buffer region(void *memory, size_t len, uint64_t access, struct fid_mr **mr)
{
	static uint64_t next_key = 100;
	struct fid_mr *made;
	OK(fi_mr_reg(net.domain, memory, len, access, 0, next_key++, 0, &made, NULL));
	if (mr)
		*mr = made;
	else
		own(&made->fid);
	return (struct remote_buffer){ net.info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)memory : 0, fi_mr_key(made) };
}

void expose(void *memory, size_t len, struct remote_buffer *all)
{
	struct remote_buffer mine = region(memory, len, FI_REMOTE_READ | FI_REMOTE_WRITE, NULL);
	gather(&mine, sizeof mine, all);
}

static void record(struct fi_cq_tagged_entry entry, fi_addr_t source, int error, size_t overflow)
{
	struct op *op = entry.op_context;
	if (!op) {
		CHECK(notice_count < COUNT(notices));
		op = &notices[notice_count++];
	}
	op->entry = entry, op->source = source, op->error = error, op->overflow = overflow;
	if (__atomic_fetch_add(&op->done, 1, __ATOMIC_RELEASE))
		FAIL("an operation completed twice");
}

void progress(void)
{
	struct fi_cq_tagged_entry entries[16];
	fi_addr_t sources[16];
	bool sourced = !as_mpi || net.info->caps & FI_SOURCE;
	ssize_t count = sourced ? fi_cq_readfrom(net.cq, entries, COUNT(entries), sources) : fi_cq_read(net.cq, entries, COUNT(entries));
	if (count == -FI_EAVAIL) {
		struct fi_cq_err_entry error = { 0 };
		char text[256] = "";
		EQUAL(fi_cq_readerr(net.cq, &error, 0), 1);
		CHECK(error.err > 0 && *fi_cq_strerror(net.cq, error.prov_errno, error.err_data, text, sizeof text));
		record((struct fi_cq_tagged_entry){ error.op_context, error.flags, error.len, error.buf, error.data, error.tag },
		       FI_ADDR_NOTAVAIL, error.err, error.olen);
	} else if (count == -FI_EAGAIN) {
		/* Ranks that spin would starve the guest's two cores. */
		if (place == VERBS && ranks > 2)
			usleep(300);
		else
			sched_yield();
	} else {
		COMPARE(count, >, 0);
		EACH(i, count)
			record(entries[i], sourced ? sources[i] : FI_ADDR_NOTAVAIL, 0, 0);
	}
}

int outcome(struct op *op)
{
	while (!__atomic_load_n(&op->done, __ATOMIC_ACQUIRE))
		progress();
	op->done = 0;
	return op->error;
}

int outcome_within(double seconds, struct op *op)
{
	for (double end = now() + seconds * patience; !__atomic_load_n(&op->done, __ATOMIC_ACQUIRE); progress())
		if (now() > end)
			FAIL("an operation did not end within %.1f s", seconds * patience);
	return outcome(op);
}

void idle(double seconds)
{
	for (double end = now() + seconds; now() < end;)
		progress();
}

static uint64_t word_at(size_t index, uint64_t seed)
{
	uint64_t word = (index + 1 + (seed + 1) * 0x632be59bd9b4e019) * 0x9e3779b97f4a7c15;
	return word ^ word >> 32;
}

void *fill(void *buffer, size_t len, uint64_t seed)
{
	uint64_t word;
	EACH(i, len / 8)
		word = word_at(i, seed), memcpy((char *)buffer + 8 * i, &word, 8);
	word = word_at(len / 8, seed);
	memcpy((char *)buffer + len / 8 * 8, &word, len % 8);
	return buffer;
}

void *pattern(size_t len, uint64_t seed)
{
	void *buffer = malloc(len + 1);
	CHECK(buffer);
	return fill(buffer, len, seed);
}

void verify(const char *file, int line, const void *buffer, size_t len, uint64_t seed)
{
	for (size_t at = 0; at < len; at += 8) {
		uint64_t word = word_at(at / 8, seed);
		const char *got = (const char *)buffer + at;
		if (len - at >= 8 ? memcmp(got, &word, 8) : memcmp(got, &word, len - at))
			fail(file, line, "wrong data at byte %zu of %zu, seed %lu", at, len, seed);
	}
}

void send_checked(fi_addr_t to, size_t len, uint64_t tag)
{
	void *data = pattern(len, tag);
	RUN(fi_tsend(net.ep, data, len, NULL, to, tag, &op));
	free(data);
}

void receive_checked(fi_addr_t from, size_t len, uint64_t tag)
{
	struct op op = { 0 };
	void *data = pattern(len + 8, ~tag);
	POST(fi_trecv(net.ep, data, len + 8, NULL, from, tag, 0, &op));
	FINISH(&op);
	EQUAL(op.entry.len, len);
	VERIFY(data, len, tag);
	free(data);
}

void warm_up(void)
{
	EACH(i, rank < 2 ? 64 : 0) {
		if (i % 2 == (size_t)rank)
			send_checked(peers[!rank], 32 * KIB, 0x3a3a00 + i);
		else
			receive_checked(peers[!rank], 32 * KIB, 0x3a3a00 + i);
	}
	barrier();
}
