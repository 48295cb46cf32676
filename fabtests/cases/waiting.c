/* Blocking calls sleep, and every arrival wakes them. */
#include "harness.h"
#include <poll.h>
#include <pthread.h>
#include <sys/time.h>
#include <time.h>

enum way { SREAD, DESCRIPTOR, COUNTER };

static void sleep_for_message(enum way way, uint64_t number)
{
	struct fi_cq_tagged_entry entry;
	struct pollfd wanted = { .events = POLLIN };
	struct fid *cq = &net.cq->fid;
	uint64_t value = -1;
	OK(fi_recv(net.ep, &value, 8, NULL, ANY, &value));
	if (way == COUNTER)
		OK(fi_cntr_wait(net.counters[RECEIVED], number + 1, -1));
	if (way == DESCRIPTOR)
		OK(fi_control(cq, FI_GETWAIT, &wanted.fd));
	if (way == SREAD)
		EQUAL(fi_cq_sread(net.cq, &entry, 1, NULL, -1), 1);
	while (way != SREAD && fi_cq_read(net.cq, &entry, 1) != 1)
		if (way == DESCRIPTOR && fi_trywait(net.fabric, &cq, 1) == FI_SUCCESS)
			EQUAL(poll(&wanted, 1, -1), 1);
	CHECK(entry.op_context == &value && value == number);
}

static double cpu_seconds(void)
{
	struct timespec time;
	clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static void wake_ups(enum way way)
{
	size_t rounds = SIZED(place == VERBS ? 300 : 2000, 100000);
	JOIN(.wait = way == DESCRIPTOR ? FI_WAIT_FD : FI_WAIT_UNSPEC, .counters = way == COUNTER);
	EACH(i, rounds) {
		if (rank == 1)
			sleep_for_message(way, i);
		/* Delays on both sides of the moment at which the peer stops spinning. */
		for (double end = now() + i % 16 * 1e-5; now() < end;)
			;
		OK(fi_inject(net.ep, &i, 8, peers[!rank]));
		if (rank == 0)
			sleep_for_message(way, i);
	}
	if (rank == 1) {
		sleep(place == VERBS ? 4 : 2);
		OK(fi_inject(net.ep, &rounds, 8, peers[0]));
		return;
	}
	double start = now(), used = cpu_seconds();
	sleep_for_message(way, rounds);
	double share = (cpu_seconds() - used) / (now() - start);
	if (getenv("WEFT_TEST_VERBOSE"))
		printf("  asleep on %.3f%% of a core\n", 100 * share);
	COMPARE(share * 1000, <, 10);
}

CASE(wait_in_sread, .also = THREAD_SAFE | NO_DATAGRAMS | DEVICES) { wake_ups(SREAD); }
CASE(wait_on_descriptor) { wake_ups(DESCRIPTOR); }
CASE(wait_on_counter) { wake_ups(COUNTER); }

/* On shm only a poll ends a long transfer, and no event tells of it. The first turn fetches the rkey. */
CASE(wait_sees_a_transfer_that_was_posted_after_arming, .on = SHM)
{
	enum { LEN = 40000 };
	struct remote_buffer remotes[2];
	char *memory = pattern(LEN, rank);
	JOIN(.wait = FI_WAIT_FD);
	expose(memory, LEN, remotes);
	struct fid *cq = &net.cq->fid;
	EACH(turn, rank ? 0 : 5) {
		struct op op = { 0 };
		while (fi_trywait(net.fabric, &cq, 1))
			progress();
		if (turn % 2)
			POST(fi_write(net.ep, memory, LEN, NULL, peers[1], remotes[1].address, remotes[1].key, &op));
		else
			POST(fi_read(net.ep, memset(memory, 0, LEN), LEN, NULL, peers[1], remotes[1].address, remotes[1].key, &op));
		if (turn > 0)
			EQUAL(fi_trywait(net.fabric, &cq, 1), -FI_EAGAIN);
		FINISH(&op);
		VERIFY(memory, LEN, 1);
	}
	barrier();
}

static void *signal_later(void *unused)
{
	usleep(100000);
	OK(fi_cq_signal(net.cq));
	return NULL;
}

CASE(wait_ends_by_timeout_or_signal, .ranks = 1, .links = "")
{
	struct fi_cq_tagged_entry entry;
	pthread_t thread;
	JOIN(.wait = FI_WAIT_UNSPEC);
	double start = now();
	EQUAL(fi_cq_sread(net.cq, &entry, 1, NULL, 100), -FI_EAGAIN);
	CHECK(now() - start >= 0.1);
	OK(pthread_create(&thread, NULL, signal_later, NULL));
	ssize_t result = fi_cq_sread(net.cq, &entry, 1, NULL, -1);
	CHECK(result == -FI_EAGAIN || result == -FI_ECANCELED);
	OK(pthread_join(thread, NULL));
}

static void on_alarm(int number) {}

/* The timer repeats, because a signal that comes before the call sleeps ends nothing. */
CASE(wait_ends_when_a_handler_has_run, .ranks = 1, .links = "", .seconds = 20)
{
	struct fi_cq_tagged_entry entry;
	struct fid_wait *set;
	struct fid_eq *eq;
	uint32_t event;
	JOIN(.wait = FI_WAIT_UNSPEC, .counters = true);
	OK(fi_wait_open(net.fabric, &(struct fi_wait_attr){ FI_WAIT_UNSPEC }, &set));
	OK(fi_eq_open(net.fabric, &(struct fi_eq_attr){ .wait_obj = FI_WAIT_UNSPEC }, &eq, NULL));
	own(&set->fid), own(&eq->fid);
	EACH(restarts, 2) {
		OK(sigaction(SIGALRM, &(struct sigaction){ .sa_handler = on_alarm, .sa_flags = restarts ? SA_RESTART : 0 }, NULL));
		OK(setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 50000 }, { 0, 50000 } }, NULL));
		EQUAL(fi_cq_sread(net.cq, &entry, 1, NULL, -1), -FI_EAGAIN);
		EQUAL(fi_eq_sread(eq, &event, &entry, sizeof entry, -1, 0), -FI_EAGAIN);
		EQUAL(fi_cntr_wait(net.counters[SENT], 1, -1), -FI_EINTR);
		EQUAL(fi_wait(set, -1), -FI_EINTR);
	}
	OK(setitimer(ITIMER_REAL, &(struct itimerval){ 0 }, NULL));
}

static void *wait_until_told(void *set)
{
	while (!has_told(rank, 0))
		EQUAL(fi_wait(set, 0), -FI_ETIMEDOUT);
	return NULL;
}

CASE(wait_set_loses_members_under_a_waiting_thread)
{
	struct fid_wait *set;
	pthread_t thread;
	JOIN(.threading = FI_THREAD_SAFE);
	OK(fi_wait_open(net.fabric, &(struct fi_wait_attr){ FI_WAIT_UNSPEC }, &set));
	own(&set->fid);
	if (rank == 0) {
		OK(pthread_create(&thread, NULL, wait_until_told, set));
		EACH(i, place == VERBS ? 2000 : 20000) {
			struct fid_cq *cq;
			struct fid_cntr *cntr;
			struct fid_eq *eq;
			OK(fi_cq_open(net.domain, &(struct fi_cq_attr){ .wait_obj = FI_WAIT_SET, .wait_set = set }, &cq, NULL));
			OK(fi_cntr_open(net.domain, &(struct fi_cntr_attr){ .wait_obj = FI_WAIT_SET, .wait_set = set }, &cntr, NULL));
			OK(fi_eq_open(net.fabric, &(struct fi_eq_attr){ .wait_obj = FI_WAIT_SET, .wait_set = set }, &eq, NULL));
			OK(fi_close(&cq->fid) || fi_close(&cntr->fid) || fi_close(&eq->fid));
		}
		tell(0, NULL, 0);
		OK(pthread_join(thread, NULL));
	}
	checked_mix(3);
}
