/* Asynchronous events. weft gets only those that are posted here. */
#include "card.h"
#include <sys/eventfd.h>

static struct event {
	struct event *next;
	struct ibv_context *context;
	struct ibv_async_event event;
} *events;

/* For the descriptor that weft sees, the one that the kernel knows, and the other way round. */
static int hidden[1 << 16];

void take_over_events(struct ibv_context *context)
{
	int signal = eventfd(0, EFD_CLOEXEC);
	RULE(signal >= 0 && signal < (int)(sizeof hidden / sizeof *hidden), "there is no descriptor for events");
	hidden[signal] = context->async_fd, hidden[context->async_fd] = signal;
	swap_descriptors(context);
}

void swap_descriptors(struct ibv_context *context)
{
	context->async_fd = hidden[context->async_fd];
}

WRAP(int, ibv_close_device, (struct ibv_context *context))
{
	close(hidden[context->async_fd]);
	return real_ibv_close_device(context);
}

void post_event(struct ibv_context *context, struct ibv_async_event event)
{
	LOCKED;
	struct event **end = &events;
	while (*end)
		end = &(*end)->next;
	*end = malloc(sizeof **end);
	**end = (struct event){ NULL, context, event };
	eventfd_write(context->async_fd, 1);
}

static struct ibv_async_event take(struct event **link)
{
	struct event taken = **link;
	free(*link);
	*link = taken.next;
	return taken.event;
}

bool withdraw_events(const void *queue)
{
	bool any = false;
	LOCKED;
	for (struct event **link = &events; *link;)
		if ((*link)->event.element.qp == queue)
			take(link), any = true;
		else
			link = &(*link)->next;
	return any;
}

/* The lock is kept until the acknowledgement, so that the event's queue cannot be destroyed before that. */
WRAP(int, ibv_get_async_event, (struct ibv_context *context, struct ibv_async_event *event))
{
	LOCKED;
	for (struct event **link = &events; *link; link = &(*link)->next) {
		if ((*link)->context != context)
			continue;
		*event = take(link);
		if (event->event_type == IBV_EVENT_QP_LAST_WQE_REACHED)
			find_qp(event->element.qp)->is_at_last_entry = true;
		return lock();
	}
	return errno = EAGAIN, -1;
}

WRAP(void, ibv_ack_async_event, (struct ibv_async_event *event))
{
	unlock(NULL);
}

void raise_event(enum ibv_event_type type)
{
	LOCKED;
	struct ibv_context *context = cqs->real->context;
	struct ibv_async_event event = { .event_type = type };
	for (struct cq *cq = cqs; cq; cq = cq->next) {
		cq->is_broken |= type == IBV_EVENT_CQ_ERR || type == IBV_EVENT_DEVICE_FATAL;
		if (type == IBV_EVENT_CQ_ERR)
			event.element.cq = cq->real, post_event(context, event);
		for (struct qp *qp = cq->qps; qp && type == IBV_EVENT_QP_FATAL; qp = qp->next) {
			ibv_modify_qp(qp->real, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE);
			event.element.qp = qp->real, post_event(context, event);
		}
	}
	for (struct srq *srq = srqs; srq && type == IBV_EVENT_SRQ_ERR; srq = srq->next)
		event.element.srq = srq->real, post_event(context, event);
	lid_offset += type == IBV_EVENT_LID_CHANGE;
	if (!event.element.qp)
		event.element.port_num = 1, post_event(context, event);
}
