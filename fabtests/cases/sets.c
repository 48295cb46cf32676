/* Wait sets and poll sets, against fi_poll(3). Rank 0 has the sets, and rank 1 sends to it when asked. */
#include "harness.h"
#include <poll.h>

enum { LONG_WAIT_MS = 20000, SHORT_WAIT_MS = 50, TAG = 5 };

/* Endpoints of rank 0 that each report to an object of their own, whose context is its entry here. */
enum { FIRST_QUEUE, SECOND_QUEUE, THE_COUNTER, MEMBERS };
static struct member {
	struct fid_ep *ep;
	struct fid_cq *cq;
	struct fid_cntr *cntr;
	struct fid *fid;
	fi_addr_t addresses[MAX_RANKS];
	char buffer[300];
} members[MEMBERS];

static void open_members(struct fid_wait *set)
{
	enum fi_wait_obj wait = set ? FI_WAIT_SET : FI_WAIT_NONE;
	EACH(i, MEMBERS) {
		struct member *member = &members[i];
		OK(fi_endpoint(net.domain, net.info, &member->ep, NULL));
		OK(fi_ep_bind(member->ep, &net.av->fid, 0));
		if (i == THE_COUNTER) {
			OK(fi_cntr_open(net.domain, &(struct fi_cntr_attr){ .wait_obj = wait, .wait_set = set }, &member->cntr, member));
			OK(fi_ep_bind(member->ep, member->fid = &member->cntr->fid, FI_RECV));
			OK(fi_ep_bind(member->ep, &net.cq->fid, FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION));
		} else {
			struct fi_cq_attr attr = { .format = FI_CQ_FORMAT_TAGGED, .wait_obj = wait, .wait_set = set };
			OK(fi_cq_open(net.domain, &attr, &member->cq, member));
			OK(fi_ep_bind(member->ep, member->fid = &member->cq->fid, FI_TRANSMIT | FI_RECV));
		}
		OK(fi_enable(member->ep));
		introduce(member->ep, member->addresses);
	}
}

static void close_members(void)
{
	barrier();
	EACH(i, MEMBERS) {
		OK(fi_close(&members[i].ep->fid));
		OK(fi_close(members[i].fid));
	}
}

/* Both ranks call this. Rank 0 posts a receive of `room` bytes, and rank 1 sends a whole buffer `delay_us` later. */
static void start_message(struct member *member, uint64_t seed, size_t room, int delay_us)
{
	if (rank == 0)
		OK(fi_trecv(member->ep, member->buffer, room, NULL, ANY, TAG, 0, member->buffer));
	barrier();
	if (rank == 0)
		return;
	usleep(delay_us);
	fill(member->buffer, sizeof member->buffer, seed);
	RUN(fi_tsend(net.ep, member->buffer, sizeof member->buffer, NULL, member->addresses[0], TAG, &op));
}

/* Whether the member's message number `count` has arrived. Its data is checked if so. */
static bool take_message(struct member *member, uint64_t seed, uint64_t count)
{
	struct fi_cq_tagged_entry entry;
	if (member->cntr) {
		if (fi_cntr_read(member->cntr) != count)
			return false;
	} else {
		ssize_t result = fi_cq_read(member->cq, &entry, 1);
		if (result == -FI_EAGAIN)
			return false;
		EQUAL(result, 1);
		CHECK(entry.op_context == member->buffer && entry.len == sizeof member->buffer);
	}
	VERIFY(member->buffer, sizeof member->buffer, seed);
	return true;
}

static void take_truncation(struct member *member)
{
	struct fi_cq_tagged_entry entry;
	struct fi_cq_err_entry error = { 0 };
	EQUAL(fi_cq_read(member->cq, &entry, 1), -FI_EAVAIL);
	EQUAL(fi_cq_readerr(member->cq, &error, 0), 1);
	EQUAL(error.err, FI_ETRUNC);
}

static struct fid_wait *open_wait_set(enum fi_wait_obj kind)
{
	struct fid_wait *set;
	OK(fi_wait_open(net.fabric, &(struct fi_wait_attr){ .wait_obj = kind }, &set));
	return set;
}

static void sleep_in_fi_wait(struct fid_wait *set)
{
	OK(fi_wait(set, LONG_WAIT_MS));
}

static void sleep_on_descriptor(struct fid_wait *set)
{
	struct fid *fid = &set->fid;
	struct pollfd wanted = { .events = POLLIN };
	enum fi_wait_obj kind;
	OK(fi_control(fid, FI_GETWAITOBJ, &kind));
	EQUAL(kind, FI_WAIT_FD);
	OK(fi_control(fid, FI_GETWAIT, &wanted.fd));
	int result = fi_trywait(net.fabric, &fid, 1);
	if (result == FI_SUCCESS)
		EQUAL(poll(&wanted, 1, LONG_WAIT_MS), 1);
	else
		EQUAL(result, -FI_EAGAIN);
}

/* A set may wake with nothing to read, but one that always does is no way to sleep. */
static void wake_for_each_member(enum fi_wait_obj kind, void (*sleep_on)(struct fid_wait *))
{
	enum { ROUNDS = 20, MOST_FALSE_WAKE_UPS = 2 * ROUNDS * MEMBERS };
	int false_wake_ups = 0;
	JOIN();
	struct fid_wait *set = open_wait_set(kind);
	open_members(set);
	EACH(round, ROUNDS) EACH(i, MEMBERS) {
		uint64_t seed = round * MEMBERS + i;
		/* Some arrive before rank 0 sleeps, and some after. */
		start_message(&members[i], seed, sizeof members[i].buffer, round % 4 * 3000);
		while (rank == 0) {
			sleep_on(set);
			if (take_message(&members[i], seed, round + 1))
				break;
			COMPARE(++false_wake_ups, <=, MOST_FALSE_WAKE_UPS);
		}
	}
	close_members();
	OK(fi_close(&set->fid));
}

CASE(wait_set_wakes_for_each_member) { wake_for_each_member(FI_WAIT_UNSPEC, sleep_in_fi_wait); }
CASE(wait_set_descriptor_wakes_for_each_member) { wake_for_each_member(FI_WAIT_FD, sleep_on_descriptor); }

static void expect_quiet(struct fid_wait *set)
{
	double start = now();
	EQUAL(fi_wait(set, SHORT_WAIT_MS), -FI_ETIMEDOUT);
	CHECK(now() - start >= SHORT_WAIT_MS / 1e3);
}

CASE(wait_set_is_ready_until_an_entry_is_read)
{
	JOIN();
	struct fid_wait *set = open_wait_set(FI_WAIT_FD);
	struct fid *fid = &set->fid;
	struct member *member = &members[SECOND_QUEUE];
	open_members(set);
	EQUAL(fi_wait(set, 0), -FI_ETIMEDOUT);
	expect_quiet(set);
	EACH(is_error, 2) {
		start_message(member, 1, sizeof member->buffer - is_error, 0);
		if (rank == 1)
			continue;
		OK(fi_wait(set, LONG_WAIT_MS));
		OK(fi_wait(set, 0));
		EQUAL(fi_trywait(net.fabric, &fid, 1), -FI_EAGAIN);
		if (is_error)
			take_truncation(member);
		else
			CHECK(take_message(member, 1, 1));
		OK(fi_trywait(net.fabric, &fid, 1));
		expect_quiet(set);
	}
	close_members();
	OK(fi_close(fid));
}

CASE(wait_set_takes_an_event_queue, .ranks = 1, .links = "")
{
	struct fid_eq *eq;
	struct fi_eq_entry written = { .data = 77 }, read = { 0 };
	uint32_t event;
	JOIN();
	struct fid_wait *set = open_wait_set(FI_WAIT_FD);
	OK(fi_eq_open(net.fabric, &(struct fi_eq_attr){ .flags = FI_WRITE, .wait_obj = FI_WAIT_SET, .wait_set = set }, &eq, NULL));
	expect_quiet(set);
	EQUAL(fi_eq_write(eq, FI_NOTIFY, &written, sizeof written, 0), sizeof written);
	OK(fi_wait(set, 0));
	EQUAL(fi_eq_read(eq, &event, &read, sizeof read, 0), sizeof read);
	CHECK(event == FI_NOTIFY && read.data == written.data);
	expect_quiet(set);
	EQUAL(fi_close(&set->fid), -FI_EBUSY);
	OK(fi_close(&eq->fid));
	OK(fi_close(&set->fid));
}

static struct fid_poll *poll_set_of_members(void)
{
	struct fid_poll *set;
	OK(fi_poll_open(net.domain, &(struct fi_poll_attr){ 0 }, &set));
	EACH(i, MEMBERS)
		OK(fi_poll_add(set, members[i].fid, 0));
	return set;
}

static void close_poll_set(struct fid_poll *set)
{
	EACH(i, MEMBERS)
		OK(fi_poll_del(set, members[i].fid, 0));
	OK(fi_close(&set->fid));
}

/* A bit for each member that one fi_poll returns, given room for that many. */
static unsigned ready_members(struct fid_poll *set, int room)
{
	void *contexts[MEMBERS + 1] = { 0 };
	unsigned ready = 0;
	int count = fi_poll(set, contexts, room);
	CHECK(count >= 0 && count <= room && !contexts[room]);
	EACH(i, count) {
		size_t index = (struct member *)contexts[i] - members;
		CHECK(index < MEMBERS && !(ready >> index & 1));
		ready |= 1u << index;
	}
	return ready;
}

static unsigned await_members(struct fid_poll *set)
{
	unsigned ready;
	while (!(ready = ready_members(set, MEMBERS)))
		usleep(100);
	return ready;
}

/* fi_poll(3) allows false positives. weft gives none. */
CASE(poll_set_names_the_member_with_news, .except = QUICK_GUEST)
{
	JOIN();
	open_members(NULL);
	struct fid_poll *set = poll_set_of_members();
	EACH(round, 10) EACH(i, MEMBERS) {
		uint64_t seed = round * MEMBERS + i;
		EQUAL(ready_members(set, MEMBERS), 0);
		start_message(&members[i], seed, sizeof members[i].buffer, 0);
		if (rank == 1)
			continue;
		EQUAL(await_members(set), 1u << i);
		/* A queue is named until it is empty, and a counter once for each change. */
		EQUAL(ready_members(set, MEMBERS), i == THE_COUNTER ? 0 : 1u << i);
		CHECK(take_message(&members[i], seed, round + 1));
	}
	start_message(&members[FIRST_QUEUE], 0, 8, 0);
	if (rank == 0) {
		EQUAL(await_members(set), 1u << FIRST_QUEUE);
		take_truncation(&members[FIRST_QUEUE]);
	}
	EQUAL(ready_members(set, MEMBERS), 0);
	close_poll_set(set);
	close_members();
}

CASE(poll_set_loses_nothing_to_a_short_array, .except = QUICK_GUEST)
{
	unsigned seen = 0, queues = 1u << FIRST_QUEUE | 1u << SECOND_QUEUE;
	JOIN();
	open_members(NULL);
	struct fid_poll *set = poll_set_of_members();
	EACH(i, MEMBERS)
		start_message(&members[i], i, sizeof members[i].buffer, 0);
	if (rank == 0) {
		while (!take_message(&members[THE_COUNTER], THE_COUNTER, 1))
			usleep(100);
		while (seen != (1u << MEMBERS) - 1)
			seen |= ready_members(set, 1);
		EQUAL(ready_members(set, MEMBERS), queues);
		OK(fi_poll_del(set, members[FIRST_QUEUE].fid, 0));
		EQUAL(ready_members(set, MEMBERS), 1u << SECOND_QUEUE);
		OK(fi_poll_add(set, members[FIRST_QUEUE].fid, 0));
		EQUAL(ready_members(set, MEMBERS), queues);
		CHECK(take_message(&members[FIRST_QUEUE], FIRST_QUEUE, 1) && take_message(&members[SECOND_QUEUE], SECOND_QUEUE, 1));
	}
	close_poll_set(set);
	close_members();
}

CASE(sets_outlast_their_members, .ranks = 1, .links = "")
{
	struct fid_poll *polled;
	struct fid_cq *cq;
	struct fid_cntr *cntr;
	JOIN();
	struct fid_wait *waited = open_wait_set(FI_WAIT_UNSPEC);
	OK(fi_poll_open(net.domain, &(struct fi_poll_attr){ 0 }, &polled));
	OK(fi_cq_open(net.domain, &(struct fi_cq_attr){ .wait_obj = FI_WAIT_SET, .wait_set = waited }, &cq, NULL));
	OK(fi_cntr_open(net.domain, &(struct fi_cntr_attr){ .wait_obj = FI_WAIT_SET, .wait_set = waited }, &cntr, NULL));
	struct fid *fids[] = { &cq->fid, &cntr->fid };
	EACH(i, COUNT(fids))
		OK(fi_poll_add(polled, fids[i], 0));
	EACH(i, COUNT(fids)) {
		EQUAL(fi_close(&waited->fid), -FI_EBUSY);
		EQUAL(fi_close(&polled->fid), -FI_EBUSY);
		EQUAL(fi_close(fids[i]), -FI_EBUSY);
		OK(fi_poll_del(polled, fids[i], 0));
		EQUAL(fi_poll_del(polled, fids[i], 0), -FI_ENOENT);
		OK(fi_close(fids[i]));
		expect_quiet(waited);
	}
	OK(fi_close(&polled->fid));
	OK(fi_close(&waited->fid));
}

CASE(sets_refuse_what_cannot_be_a_member, .ranks = 1, .links = "")
{
	struct port other;
	struct fid_poll *polled;
	struct fid_wait *waited;
	struct fid_cq *cq;
	JOIN();
	open_domain(&other, (struct wants){ 0 });
	EQUAL(fi_wait_open(net.fabric, &(struct fi_wait_attr){ .wait_obj = FI_WAIT_MUTEX_COND }, &waited), -FI_ENOSYS);
	EQUAL(fi_wait_open(net.fabric, &(struct fi_wait_attr){ .wait_obj = FI_WAIT_FD, .flags = FI_READ }, &waited), -FI_EBADFLAGS);
	EQUAL(fi_cq_open(net.domain, &(struct fi_cq_attr){ .wait_obj = FI_WAIT_SET }, &cq, NULL), -FI_EINVAL);
	EQUAL(fi_poll_open(net.domain, &(struct fi_poll_attr){ .flags = FI_READ }, &polled), -FI_EBADFLAGS);
	OK(fi_poll_open(net.domain, &(struct fi_poll_attr){ 0 }, &polled));
	EQUAL(fi_poll_add(polled, &net.ep->fid, 0), -FI_EINVAL);
	EQUAL(fi_poll_add(polled, &other.cq->fid, 0), -FI_EDOMAIN);
	OK(fi_close(&polled->fid));
	close_port(&other);
}

/* fi_poll(3) has fi_trywait followed by fi_poll, to learn which member needs attention. */
CASE(poll_set_names_the_counter_that_ended_a_wait, .except = QUICK_GUEST)
{
	JOIN();
	struct fid_wait *waited = open_wait_set(FI_WAIT_UNSPEC);
	open_members(waited);
	struct fid_poll *polled = poll_set_of_members();
	start_message(&members[THE_COUNTER], 1, sizeof members->buffer, 0);
	if (rank == 0) {
		OK(fi_wait(waited, LONG_WAIT_MS));
		EQUAL(ready_members(polled, MEMBERS), 1u << THE_COUNTER);
		CHECK(take_message(&members[THE_COUNTER], 1, 1));
	}
	close_poll_set(polled);
	close_members();
	OK(fi_close(&waited->fid));
}

/* A change counts from the last fi_poll, fi_cntr_set or fi_cntr_add. */
CASE(poll_set_names_a_counter_that_was_reset, .except = QUICK_GUEST)
{
	struct member *member = &members[THE_COUNTER];
	JOIN();
	open_members(NULL);
	struct fid_poll *set = poll_set_of_members();
	EACH(round, 2) {
		start_message(member, round, sizeof member->buffer, 0);
		if (rank == 1)
			continue;
		while (!take_message(member, round, 1))
			usleep(100);
		EQUAL(ready_members(set, MEMBERS), 1u << THE_COUNTER);
		OK(fi_cntr_set(member->cntr, 0));
	}
	close_poll_set(set);
	close_members();
}
