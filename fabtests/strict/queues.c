/* Making, changing and destroying queues, and what they pin. The sizes are mlx5's. */
#include "card.h"

enum { NOBODY = 0xfffff0 }; /* the number of no queue pair */
struct cq *cqs;
struct srq *srqs;

#define REMOVE(list, item)                  \
	do {                                \
		typeof(item) *link = &list; \
		while (*link != item)       \
			link = &(*link)->next; \
		*link = item->next;         \
	} while (0)

static long power_of_two(long least)
{
	long power = 1;
	while (power < least)
		power *= 2;
	return power;
}

static struct receives receives_for(size_t room)
{
	return (struct receives){ .room = room, .buffers = calloc(room + 1, sizeof(char *)) };
}

struct cq *find_cq(const struct ibv_cq *real)
{
	struct cq *cq = cqs;
	while (cq->real != real)
		cq = cq->next;
	return cq;
}

struct qp *find_qp(const struct ibv_qp *real)
{
	LOCKED;
	struct qp *qp = find_cq(real->send_cq)->qps;
	while (qp->real != real)
		qp = qp->next;
	return qp;
}

struct srq *find_srq(const struct ibv_srq *real)
{
	struct srq *srq = srqs;
	while (srq && srq->real != real)
		srq = srq->next;
	return srq;
}

WRAP(struct ibv_cq *, ibv_create_cq, (struct ibv_context *context, int room, void *own, struct ibv_comp_channel *channel, int vector))
{
	long bytes = whole_pages(power_of_two(room + 1) * 64);
	if (!charge(bytes))
		return NULL;
	struct ibv_cq *real = WITH_OWN_DESCRIPTOR(context, real_ibv_create_cq(context, room, own, channel, 0));
	if (!real)
		return charge(-bytes), NULL;
	struct cq *cq = malloc(sizeof *cq);
	LOCKED;
	*cq = (struct cq){ cqs, real, .bytes = bytes, .room = room, .entries = calloc(room, sizeof *cq->entries) };
	cqs = cq;
	card_usage.vectors |= 1u << vector;
	return real;
}

WRAP(int, ibv_destroy_cq, (struct ibv_cq *real))
{
	LOCKED;
	struct cq *cq = find_cq(real);
	RULE(!cq->qps, "a completion queue is destroyed before its queue pairs");
	withdraw_events(real);
	REMOVE(cqs, cq);
	charge(-cq->bytes);
	free(cq->entries), free(cq);
	return real_ibv_destroy_cq(real);
}

WRAP(struct ibv_srq *, ibv_create_srq, (struct ibv_pd *pd, struct ibv_srq_init_attr *init))
{
	enum fabric fabric = profile_of(pd->context->device)->fabric;
	size_t room = init->attr.max_wr;
	long bytes = whole_pages(power_of_two(room + 1) * 32);
	RULE(fabric == ROCE || fabric == INFINIBAND, "this device has no shared receive queues");
	if (!charge(bytes))
		return NULL;
	struct ibv_srq *real = WITH_OWN_DESCRIPTOR(pd->context, real_ibv_create_srq(pd, init));
	if (!real)
		return charge(-bytes), NULL;
	struct srq *srq = malloc(sizeof *srq);
	LOCKED;
	*srq = (struct srq){ srqs, real, bytes, 0, receives_for(room) };
	srqs = srq;
	return real;
}

WRAP(int, ibv_destroy_srq, (struct ibv_srq *real))
{
	LOCKED;
	struct srq *srq = find_srq(real);
	RULE(!srq->users, "a shared receive queue is destroyed before its queue pairs");
	withdraw_events(real);
	REMOVE(srqs, srq);
	charge(-srq->bytes);
	free(srq->receives.buffers), free(srq);
	return real_ibv_destroy_srq(real);
}

static long bytes_for(const struct ibv_qp_init_attr *attr)
{
	long entry = ((attr->qp_type == IBV_QPT_RC ? 52 : 84) + attr->cap.max_inline_data + 63) / 64 * 64;
	return whole_pages(power_of_two(entry * attr->cap.max_send_wr) + (attr->srq ? 0 : 16 * power_of_two(attr->cap.max_recv_wr)));
}

bool may_create(struct ibv_pd *pd, const struct ibv_qp_init_attr *attr)
{
	const struct profile *card = profile_of(pd->context->device);
	RULE(card->fabric != (attr->qp_type == IBV_QPT_RC ? EFA : IWARP), "this device has no queue pairs of that type");
	if (attr->qp_type == IBV_QPT_RC && strikes(&card_faults.creations))
		return errno = ENOMEM, false;
	if (attr->cap.max_inline_data > card->max_inline)
		return errno = EINVAL, false;
	if (card_faults.slows_creations)
		usleep(20000);
	return charge(bytes_for(attr));
}

struct ibv_qp *adopt(struct ibv_qp *real, const struct ibv_qp_init_attr *attr)
{
	if (!real)
		return charge(-bytes_for(attr)), NULL;
	struct qp *qp = malloc(sizeof *qp);
	LOCKED;
	struct cq *cq = find_cq(attr->send_cq);
	*qp = (struct qp){
		cq->qps, real, real->qp_num, attr->cap.max_inline_data, cq, find_srq(attr->srq), bytes_for(attr),
		receives_for(attr->cap.max_recv_wr), calloc(attr->cap.max_send_wr, sizeof *qp->sends), attr->cap.max_send_wr,
		.is_srd = attr->qp_type == IBV_QPT_DRIVER, .signals_all = attr->sq_sig_all, .is_connectable = attr->qp_type == IBV_QPT_RC,
	};
	cq->qps = qp;
	if (qp->srq)
		qp->srq->users++;
	if (qp->is_connectable) {
		card_usage.queue_pairs++, card_usage.inline_size = qp->max_inline;
		if (++card_usage.alive > card_usage.peak_alive)
			card_usage.peak_alive = card_usage.alive;
	}
	return real;
}

void forget(struct qp *qp)
{
	LOCKED;
	discard_work(qp);
	card_usage.alive -= qp->is_connectable;
	if (qp->srq)
		qp->srq->users--;
	REMOVE(qp->cq->qps, qp);
	charge(-qp->bytes);
	free(qp->receives.buffers), free(qp->sends), free(qp);
}

/* soft-RoCE rounds the sizes up in its copy, which weft must not count on. */
static struct ibv_qp *create(struct ibv_pd *pd, const struct ibv_qp_init_attr *attr)
{
	struct ibv_qp_init_attr copy = *attr;
	if (attr->qp_type == IBV_QPT_DRIVER)
		copy.qp_type = IBV_QPT_UD;
	return may_create(pd, attr) ? adopt(WITH_OWN_DESCRIPTOR(pd->context, ibv_create_qp(pd, &copy)), attr) : NULL;
}

WRAP(struct ibv_qp *, ibv_create_qp, (struct ibv_pd *pd, struct ibv_qp_init_attr *attr))
{
	RULE(profile_of(pd->context->device)->fabric != IWARP, "iWARP connects only through rdma_cm");
	return create(pd, attr);
}

WRAP(struct ibv_qp *, efadv_create_driver_qp, (struct ibv_pd *pd, struct ibv_qp_init_attr *attr, uint32_t type))
{
	RULE(profile_of(pd->context->device)->fabric == EFA && attr->qp_type == IBV_QPT_DRIVER && !type, "only EFA has SRD");
	return create(pd, attr);
}

WRAP(int, ibv_destroy_qp, (struct ibv_qp *real))
{
	struct qp *qp = find_qp(real);
	bool is_unread = withdraw_events(real);
	RULE(!qp->srq || qp->srq->users == 1 || (qp->is_stopped && !is_unread),
	     "a queue pair leaves a shared receive queue before it has reached its last entry");
	int error = real_ibv_destroy_qp(real);
	forget(qp);
	return error;
}

WRAP(int, ibv_modify_qp, (struct ibv_qp *real, struct ibv_qp_attr *asked, int mask))
{
	struct qp *qp = find_qp(real);
	struct ibv_qp_attr attr = *asked;
	int error = 0;
	if (qp->is_stopped && attr.qp_state == IBV_QPS_RTS)
		return EINVAL;
	/* The driver takes the queue pair to be in RTS, and the card refuses to go from there. */
	if (qp->sends_stopped && attr.qp_state == IBV_QPS_RTS) {
		qp->sends_stopped = !(mask & IBV_QP_CUR_STATE && attr.cur_qp_state == IBV_QPS_SQE);
		return qp->sends_stopped ? EINVAL : 0;
	}
	if (mask & IBV_QP_PKEY_INDEX && profile_of(real->context->device)->fabric == INFINIBAND)
		qp->is_limited = !attr.pkey_index, attr.pkey_index = 0;
	if (mask & IBV_QP_AV && (!translate(real->context, &attr.ah_attr, &error) || qp->is_limited))
		attr.dest_qp_num = NOBODY;
	if (error || (error = real_ibv_modify_qp(real, &attr, qp->is_srd ? mask & ~IBV_QP_RNR_RETRY : mask)))
		return error;
	LOCKED;
	bool was_stopped = qp->is_stopped;
	qp->is_stopped = attr.qp_state == IBV_QPS_ERR;
	if (qp->is_stopped && !was_stopped && qp->srq) {
		qp->is_at_last_entry = card_faults.hides_drains;
		if (!qp->is_at_last_entry)
			post_event(real->context, (struct ibv_async_event){ .element.qp = real, .event_type = IBV_EVENT_QP_LAST_WQE_REACHED });
	}
	if (attr.qp_state == IBV_QPS_RESET) {
		RULE(!qp->srq || qp->is_drained || qp->cq->is_broken || card_faults.polls,
		     "a reset may discard completions of a shared receive queue, and so lose its buffers");
		qp->is_at_last_entry = qp->is_drained = false;
		discard_work(qp);
	}
	return 0;
}
