/* Work requests and their completions. */
#include "card.h"

enum { GRH = 40, MTU = 4096, WRONG_QKEY = 1, REORDERED = 32, LONG_READ = 16 << 10 };
static struct ibv_context_ops driver;

/* Of its two ends, which is enough to catch a buffer that is reused. */
static uint64_t digest(struct ibv_sge source)
{
	const unsigned char *bytes = (void *)source.addr;
	uint64_t sum = 0;
	for (uint32_t i = 0; i < source.length && i < 32; i++)
		sum = sum * 1009 + (bytes[i] << 8 | bytes[source.length - 1 - i]);
	return sum;
}

/* Every request may complete at once, with an error. */
static void check_room(const struct cq *cq)
{
	size_t owed = 0;
	for (struct qp *qp = cq->qps; qp; qp = qp->next)
		owed += qp->send_count + (qp->srq ? qp->srq->receives.room : qp->receives.posted - qp->receives.taken);
	RULE(owed <= cq->room, "a completion queue could overflow");
}

static void check_send(const struct qp *qp, const struct ibv_send_wr *request, uint32_t len)
{
	const struct profile *card = profile_of(qp->real->context->device);
	unsigned flags = request->send_flags;
	RULE(qp->send_count < qp->send_room, "a send queue overflows");
	RULE(!(flags & IBV_SEND_INLINE) || len <= qp->max_inline, "a send has too much inline data");
	RULE(request->opcode != IBV_WR_RDMA_WRITE_WITH_IMM || card->has_immediates, "this device has no immediate data");
	RULE(!qp->must_listen, "on iWARP the end that accepted must not send first");
	if (card->fabric == EFA)
		RULE((flags & IBV_SEND_SIGNALED || qp->signals_all) && !(flags & IBV_SEND_SOLICITED), "EFA takes no such flags");
	if (card->fabric == IWARP && request->opcode == IBV_WR_RDMA_READ)
		RULE(access_of(qp->real->pd, request->sg_list->lkey) & IBV_ACCESS_REMOTE_WRITE, "on iWARP a read's sink needs remote write access");
}

/* A datagram that is lost still goes, so that it completes, but with a key that its receiver refuses. */
static void route_datagram(struct qp *qp, struct ibv_send_wr *request, struct send *send)
{
	if (qp->sends_stopped)
		send->injected = IBV_WC_WR_FLUSH_ERR;
	else if (strikes(&card_faults.datagram_sends))
		send->injected = qp->is_srd ? IBV_WC_RNR_RETRY_EXC_ERR : IBV_WC_LOC_QP_OP_ERR, qp->sends_stopped = !qp->is_srd;
	bool is_dropped = qp->is_limited || !is_deliverable(request->wr.ud.ah) || send->source.length > MTU;
	card_usage.dropped += is_dropped;
	if (is_dropped || send->injected)
		request->wr.ud.remote_qkey = WRONG_QKEY;
}

static int post_one(struct ibv_qp *real, struct ibv_send_wr request)
{
	struct qp *qp = find_qp(real);
	struct ibv_send_wr *bad = NULL;
	struct send send = { request.wr_id, .source = request.num_sge ? *request.sg_list : (struct ibv_sge){ 0 }, request.opcode };
	uint32_t len = send.source.length;
	check_send(qp, &request, len);
	if (request.send_flags & IBV_SEND_INLINE)
		send.source = (struct ibv_sge){ 0 };
	/* A ring may be reused once the peer has read it, which it can tell of before the write has completed. */
	send.is_watched = send.source.length && request.opcode != IBV_WR_RDMA_READ && !holds_a_ring(real->pd, send.source.lkey) &&
			  !is_on_device(real->pd, send.source.lkey);
	send.digest = send.is_watched ? digest(send.source) : 0;
	if (real->qp_type == IBV_QPT_UD)
		route_datagram(qp, &request, &send);
	card_usage.immediates += request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
	card_usage.bytes_read += request.opcode == IBV_WR_RDMA_READ ? len : 0;
	card_usage.bytes_written += request.opcode == IBV_WR_RDMA_WRITE ? len : 0;
	request.next = NULL;
	int error = qp->cq->is_broken ? 0 : driver.post_send(real, &request, &bad);
	if (!bad)
		qp->sends[qp->send_count++] = send;
	check_room(qp->cq);
	return error;
}

/* Soft-RoCE's doorbell is a write to the context's descriptor. The requests stay queued until the next one. */
static int post_without_doorbell(struct ibv_qp *real, const struct ibv_send_wr *request)
{
	int descriptor = real->context->cmd_fd, error = 0;
	real->context->cmd_fd = -1;
	for (; request; request = request->next)
		error = post_one(real, *request);
	real->context->cmd_fd = descriptor;
	return error;
}

static int post_send(struct ibv_qp *real, struct ibv_send_wr *request, struct ibv_send_wr **bad)
{
	LOCKED;
	if (real->qp_type == IBV_QPT_UD && request->next && strikes(&card_faults.doorbells))
		return *bad = NULL, post_without_doorbell(real, request);
	for (long length = 1; request; request = request->next, length++) {
		int error = length == 2 && strikes(&card_faults.chains) ? ENOMEM : post_one(real, *request);
		if (error)
			return *bad = request, error;
		if (card_usage.longest_chain < length)
			card_usage.longest_chain = length;
	}
	return 0;
}

static void add_receives(struct receives *queue, const struct ibv_recv_wr *request)
{
	for (; request; request = request->next) {
		RULE(queue->posted - queue->taken < queue->room, "a receive queue overflows");
		queue->buffers[queue->posted++ % queue->room] = request->num_sge ? (char *)request->sg_list->addr : NULL;
	}
	if (card_usage.most_receives < (long)(queue->posted - queue->taken))
		card_usage.most_receives = queue->posted - queue->taken;
}

static int post_recv(struct ibv_qp *real, struct ibv_recv_wr *request, struct ibv_recv_wr **bad)
{
	LOCKED;
	struct qp *qp = find_qp(real);
	add_receives(&qp->receives, request);
	check_room(qp->cq);
	return driver.post_recv(real, request, bad);
}

static int post_srq_recv(struct ibv_srq *real, struct ibv_recv_wr *request, struct ibv_recv_wr **bad)
{
	LOCKED;
	add_receives(&find_srq(real)->receives, request);
	return driver.post_srq_recv(real, request, bad);
}

static struct qp *qp_of(const struct cq *cq, const struct ibv_wc *entry)
{
	struct qp *qp = cq->qps;
	while (qp && qp->number != entry->qp_num)
		qp = qp->next;
	return qp;
}

/* NULL for a receive. */
static struct send *send_of(const struct qp *qp, const struct ibv_wc *entry)
{
	for (size_t i = 0; i < qp->send_count && (entry->status || !(entry->opcode & IBV_WC_RECV)); i++)
		if (qp->sends[i].wr_id == entry->wr_id)
			return &qp->sends[i];
	return NULL;
}

static void on_receive(struct qp *qp, struct ibv_wc *entry)
{
	struct receives *queue = qp->srq ? &qp->srq->receives : &qp->receives;
	if (queue->taken == queue->posted)
		return;
	char *buffer = queue->buffers[queue->taken++ % queue->room];
	qp->must_listen = false;
	if (qp->is_srd && !entry->status)
		memmove(buffer, buffer + GRH, entry->byte_len -= GRH);
}

/* Takes all that soft-RoCE has. */
static void collect(struct cq *cq)
{
	for (struct ibv_wc *entry; cq->count < cq->room && driver.poll_cq(cq->real, 1, entry = &cq->entries[cq->count]) == 1;) {
		struct qp *qp = qp_of(cq, entry);
		if (qp && !send_of(qp, entry))
			on_receive(qp, entry);
		cq->count += qp != NULL;
	}
}

void discard_work(struct qp *qp)
{
	struct cq *cq = qp->cq;
	size_t kept = 0;
	collect(cq);
	for (size_t i = 0; i < cq->count; i++)
		if (cq->entries[i].qp_num != qp->number)
			cq->entries[kept++] = cq->entries[i];
	cq->count = kept;
	qp->send_count = qp->receives.posted = qp->receives.taken = 0;
	qp->sends_stopped = qp->is_unflushed = false;
}

/* With the option `corrupt`, one bit of the process's first long read arrives wrong, and the read succeeds. */
static void corrupt(const struct send *send)
{
	static bool is_done;
	if (is_done || send->opcode != IBV_WR_RDMA_READ || send->source.length < LONG_READ)
		return;
	is_done = true;
	if (has_option("corrupt"))
		((unsigned char *)send->source.addr)[send->source.length / 2] ^= 0x10;
}

/* Frees the send's slot, and on an ordered queue those before it. */
static void on_send(struct qp *qp, struct send *last, struct ibv_wc *entry)
{
	struct send *first = qp->is_srd ? last : qp->sends;
	if (last->injected)
		entry->status = last->injected;
	for (struct send *send = first; send <= last && !entry->status; send++) {
		RULE(!send->is_watched || digest(send->source) == send->digest, "a send's source has changed before its completion");
		corrupt(send);
		if (send->opcode == IBV_WR_RDMA_READ || (send->opcode == IBV_WR_RDMA_WRITE && send->is_watched))
			qp->is_unflushed = send->opcode == IBV_WR_RDMA_WRITE;
	}
	memmove(first, last + 1, (qp->sends + qp->send_count - last - 1) * sizeof *last);
	qp->send_count -= last + 1 - first;
}

static void scramble(struct ibv_wc *entry)
{
	struct ibv_wc known = *entry;
	memset(entry, random(), sizeof *entry);
	entry->wr_id = known.wr_id, entry->status = known.status, entry->qp_num = known.qp_num, entry->vendor_err = known.vendor_err;
}

static int poll_cq(struct ibv_cq *real, int room, struct ibv_wc *entries)
{
	LOCKED;
	struct cq *cq = find_cq(real);
	if (card_faults.polls || cq->is_broken)
		return card_faults.polls ? -1 : 0;
	collect(cq);
	size_t count = cq->count < (size_t)room ? cq->count : (size_t)room;
	for (size_t i = 0; i < count; i++) {
		size_t left = cq->count - i;
		struct ibv_wc *next = &cq->entries[i + (cq->qps->is_srd ? random() % (left < REORDERED ? left : REORDERED) : 0)];
		entries[i] = *next, *next = cq->entries[i];
		struct qp *qp = qp_of(cq, &entries[i]);
		struct send *send = send_of(qp, &entries[i]);
		if (send)
			on_send(qp, send, &entries[i]);
		if (entries[i].status)
			scramble(&entries[i]);
	}
	memmove(cq->entries, cq->entries + count, (cq->count -= count) * sizeof *entries);
	for (struct qp *qp = cq->qps; qp && !cq->count; qp = qp->next)
		qp->is_drained = qp->is_at_last_entry;
	return count;
}

static int req_notify_cq(struct ibv_cq *real, int solicited_only)
{
	RULE(!solicited_only || profile_of(real->context->device)->fabric != EFA, "EFA has no solicited events");
	return driver.req_notify_cq(real, solicited_only);
}

void take_over_work(struct ibv_context *context)
{
	LOCKED;
	driver = context->ops;
	context->ops.post_send = post_send;
	context->ops.post_recv = post_recv;
	context->ops.post_srq_recv = post_srq_recv;
	context->ops.poll_cq = poll_cq;
	context->ops.req_notify_cq = req_notify_cq;
}

bool is_named_by_work(const struct ibv_mr *mr)
{
	for (struct cq *cq = cqs; cq; cq = cq->next)
		for (struct qp *qp = cq->real->context == mr->context ? cq->qps : NULL; qp; qp = qp->next)
			for (size_t i = 0; i < qp->send_count; i++)
				if (qp->sends[i].source.length && qp->sends[i].source.lkey == mr->lkey)
					return true;
	return false;
}

int unflushed_queue_pairs(void)
{
	int count = 0;
	LOCKED;
	for (struct cq *cq = cqs; cq; cq = cq->next)
		for (struct qp *qp = cq->qps; qp; qp = qp->next)
			count += qp->is_unflushed;
	return count;
}
