/* rdma_cm: what it costs, what iWARP's drivers report, and what goes wrong on a large fabric. */
#include "card.h"
#include <rdma/rdma_cma.h>

/* Reasons for a reject, from the InfiniBand specification. */
enum { STALE_CONNECTION = 10, BY_CONSUMER = 28 };
/* Stands for the event that a listener gets when its address has moved to another device. */
static __thread struct rdma_cm_event moved = { .event = RDMA_CM_EVENT_ADDR_CHANGE };

static void count(long *calls)
{
	LOCKED;
	++*calls;
}

WRAP(struct rdma_event_channel *, rdma_create_event_channel, (void))
{
	count(&card_usage.cm_calls);
	return has_option("efa") ? (errno = ENODEV, NULL) : real_rdma_create_event_channel();
}

WRAP(int, rdma_resolve_route, (struct rdma_cm_id *id, int time))
{
	count(&card_usage.path_queries);
	return real_rdma_resolve_route(id, time);
}

WRAP(int, rdma_create_qp, (struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_qp_init_attr *attr))
{
	struct ibv_qp_init_attr copy = *attr;
	if (!may_create(pd, attr))
		return -1;
	int error = WITH_OWN_DESCRIPTOR(pd->context, real_rdma_create_qp(id, pd, &copy));
	adopt(error ? NULL : id->qp, attr);
	return error;
}

WRAP(int, rdma_connect, (struct rdma_cm_id *id, struct rdma_conn_param *parameters))
{
	while (card_faults.holds_dials)
		usleep(1000);
	return real_rdma_connect(id, parameters);
}

WRAP(int, rdma_accept, (struct rdma_cm_id *id, struct rdma_conn_param *parameters))
{
	find_qp(id->qp)->must_listen = profile_of(id->verbs->device)->fabric == IWARP;
	return real_rdma_accept(id, parameters);
}

WRAP(int, rdma_listen, (struct rdma_cm_id *id, int backlog))
{
	card_faults.moves_listeners = false;
	return real_rdma_listen(id, backlog);
}

WRAP(int, rdma_ack_cm_event, (struct rdma_cm_event *event))
{
	return event == &moved ? 0 : real_rdma_ack_cm_event(event);
}

/* Turns a request away with no data, as a driver does. */
static void refuse(struct rdma_cm_event *request)
{
	struct rdma_cm_id *id = request->id;
	rdma_ack_cm_event(request);
	rdma_reject(id, NULL, 0);
	rdma_destroy_id(id);
}

static void disguise(struct rdma_cm_event *event)
{
	static const struct { int event, status; } errors[] = {
		{ RDMA_CM_EVENT_ADDR_ERROR, -ETIMEDOUT },
		{ RDMA_CM_EVENT_ROUTE_ERROR, -ETIMEDOUT },
		{ RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT },
		{ RDMA_CM_EVENT_REJECTED, STALE_CONNECTION },
	};
	if (event->event == RDMA_CM_EVENT_ROUTE_RESOLVED && strikes(&card_faults.resolutions))
		event->event = errors[card_faults.resolutions % 4].event, event->status = errors[card_faults.resolutions % 4].status;
	if (event->event == RDMA_CM_EVENT_REJECTED && event->id->verbs && profile_of(event->id->verbs->device)->fabric == IWARP)
		event->status = event->status == BY_CONSUMER ? -ECONNREFUSED : -ECONNRESET;
}

WRAP(int, rdma_get_cm_event, (struct rdma_event_channel *channel, struct rdma_cm_event **event))
{
	while (!real_rdma_get_cm_event(channel, event)) {
		bool is_request = (*event)->event == RDMA_CM_EVENT_CONNECT_REQUEST;
		if (!is_request || !(card_faults.moves_listeners || strikes(&card_faults.requests)))
			return disguise(*event), 0;
		moved.id = (*event)->listen_id;
		refuse(*event);
		if (card_faults.moves_listeners)
			return *event = &moved, 0;
	}
	return -1;
}
