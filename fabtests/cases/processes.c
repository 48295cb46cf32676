/* Threads, forks, signals, exits, short resources and namespaces. */
#include "harness.h"
#include <linux/capability.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/time.h>

static void *converse(void *argument)
{
	uint64_t thread = (uintptr_t)argument;
	EACH(i, SIZED(place == VERBS ? 60 : 600, 20000)) {
		size_t len = i % 10 ? i % 500 : 70000;
		if (i / 3 % 2 == (size_t)rank)
			send_checked(peers[!rank], len, thread << 32 | i);
		else
			receive_checked(peers[!rank], len, thread << 32 | i);
	}
	return NULL;
}

CASE(process_threads_share_an_endpoint, .also = NO_DATAGRAMS)
{
	pthread_t threads[4];
	JOIN(.threading = FI_THREAD_SAFE);
	EACH(i, COUNT(threads))
		OK(pthread_create(&threads[i], NULL, converse, (void *)i));
	EACH(i, COUNT(threads))
		OK(pthread_join(threads[i], NULL));
}

CASE(process_forks_in_mid_transfer, .also = NO_DATAGRAMS)
{
	enum { LEN = 2 * MIB };
	char *data = malloc(LEN);
	JOIN();
	warm_up();
	EACH(i, 4) {
		struct op op = { 0 };
		int status;
		POST(rank ? fi_trecv(net.ep, data, LEN, NULL, ANY, i, 0, &op) : fi_tsend(net.ep, fill(data, LEN, i), LEN, NULL, peers[1], i, &op));
		pid_t child = spawn();
		if (!child)
			memset(data, 0, LEN), exit(0);
		shell("true");
		FINISH(&op);
		VERIFY(data, LEN, i);
		CHECK(waitpid(child, &status, 0) == child && !status);
	}
}

static volatile sig_atomic_t alarms;
static void on_alarm(int number) { alarms++; }

CASE(process_is_interrupted_by_signals, .also = NO_DATAGRAMS)
{
	OK(sigaction(SIGALRM, &(struct sigaction){ .sa_handler = on_alarm }, NULL));
	OK(setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 2000 }, { 0, 100 } }, NULL));
	JOIN();
	checked_mix(60);
	OK(setitimer(ITIMER_REAL, &(struct itimerval){ 0 }, NULL));
	COMPARE(alarms, >, 0);
}

CASE(process_exits_without_closing, .also = NO_DATAGRAMS)
{
	JOIN();
	EACH(i, 500) {
		char data[1000];
		if (rank)
			POST(fi_tinject(net.ep, fill(data, sizeof data, i), sizeof data, peers[0], i));
		else
			receive_checked(ANY, sizeof data, i);
	}
	if (rank)
		excuse(rank), exit(0);
}

static void *send_for_ever(void *unused)
{
	char data[1000];
	fill(data, sizeof data, 1);
	for (;;) {
		ssize_t result = fi_tinject(net.ep, data, sizeof data, peers[0], 1);
		CHECK(!result || result == -FI_EAGAIN);
	}
	return NULL;
}

/* Rank 2 lets the receiver run only now and then, so the threads keep the queue to it full. */
CASE(process_exits_while_threads_send, .ranks = 3, .also = NO_DATAGRAMS)
{
	static char data[1000];
	static struct op op;
	pthread_t thread;
	JOIN(.threading = FI_THREAD_SAFE);
	warm_up();
	if (rank == 1) {
		EACH(i, 3)
			OK(pthread_create(&thread, NULL, send_for_ever, NULL));
		hear(2, 0, NULL, 0);
		excuse(rank), exit(0);
	}
	if (rank == 2) {
		hear(0, 0, NULL, 0);
		for (double end = now() + 20 * patience; !kill(*pid_of(1), 0); tell(0, NULL, 0)) {
			CHECK(now() < end);
			OK(kill(*pid_of(0), SIGSTOP) || usleep(40000) || kill(*pid_of(0), SIGCONT) || usleep(2000));
		}
		return;
	}
	EACH(i, 200)
		receive_checked(ANY, sizeof data, 1);
	tell(0, NULL, 0);
	POST(fi_trecv(net.ep, data, sizeof data, NULL, ANY, 1, 0, &op));
	for (; !kill(*pid_of(1), 0); progress()) {
		if (!op.done)
			continue;
		FINISH(&op);
		VERIFY(data, sizeof data, 1);
		POST(fi_trecv(net.ep, data, sizeof data, NULL, ANY, 1, 0, &op));
	}
}

static void add_in_a_new_domain(void)
{
	char name[NAME_ROOM];
	uint64_t word = 1, two = 2;
	alarm(10 * patience);
	open_port(&net, (struct wants){ 0 });
	name_of(net.ep, name);
	struct remote_buffer own = region(&word, 8, FI_REMOTE_WRITE, NULL);
	RUN(fi_atomic(net.ep, &two, 1, NULL, insert(&net, name), own.address, own.key, FI_UINT64, FI_SUM, &op));
	_exit(word != 3);
}

/* Rank 0's progress thread spends most of its time in rank 1's atomics, so most forks come in the middle of one. */
CASE(process_forks_while_it_serves_atomics)
{
	static uint8_t memory[4096], ones[4096];
	struct remote_buffer remotes[2];
	int status;
	JOIN();
	expose(memory, sizeof memory, remotes);
	warm_up();
	memset(ones, 1, sizeof ones);
	if (rank == 1) {
		while (!has_told(0, 0))
			POST(fi_inject_atomic(net.ep, ones, sizeof ones, peers[0], 0, remotes[0].key, FI_UINT8, FI_MAX));
		return;
	}
	while (!*(volatile uint8_t *)memory)
		usleep(1000);
	EACH(i, SIZED(10, 200)) {
		pid_t child = spawn();
		if (!child)
			add_in_a_new_domain();
		EQUAL(waitpid(child, &status, 0), child);
		EQUAL(status, 0);
		usleep(5000);
	}
	tell(0, NULL, 0);
}

CASE(process_closes_with_work_in_flight, .also = NO_DATAGRAMS)
{
	static struct op ops[3][8];
	static char memory[MIB], in[MIB];
	struct remote_buffer remotes[2];
	JOIN();
	expose(memory, MIB, remotes);
	warm_up();
	EACH(i, 8) {
		POST(fi_tsend(net.ep, memory, MIB, NULL, peers[!rank], 1, &ops[0][i]));
		POST(fi_trecv(net.ep, in, MIB, NULL, ANY, 2, 0, &ops[1][i]));
		POST(fi_read(net.ep, in, MIB, NULL, peers[!rank], 0, remotes[!rank].key, &ops[2][i]));
	}
	close_port(&net);
	fill(in, MIB, 1);
	JOIN();
	checked_mix(9);
	VERIFY(in, MIB, 1);
}

static void limit_locked_memory(size_t bytes)
{
	struct __user_cap_header_struct header = { _LINUX_CAPABILITY_VERSION_3, 0 };
	struct __user_cap_data_struct sets[2];
	OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ bytes, bytes }));
	OK(syscall(SYS_capget, &header, sets));
	sets[0].effective &= ~(1u << CAP_IPC_LOCK), sets[0].permitted &= ~(1u << CAP_IPC_LOCK);
	OK(syscall(SYS_capset, &header, sets));
}

CASE(limit_of_8_mib_locked, .ranks = 8, .on = VERBS, .seconds = 120, .also = NO_DATAGRAMS)
{
	limit_locked_memory(8 * MIB);
	JOIN();
	all_to_all(2);
	if (rank < 2)
		(rank ? receive_checked : send_checked)(peers[!rank], 20 * MIB, 1);
}

/* tcp runs short of descriptors, and verbs of locked memory. */
CASE(limit_that_passes_lowers_the_cap_only_for_a_while, .ranks = 3, .cap = 2, .on = TCP | VERBS, .needs = RC,
     .env = "FI_WEFT_DATAGRAMS=0")
{
	int resource = place == TCP ? RLIMIT_NOFILE : RLIMIT_MEMLOCK;
	struct rlimit usual;
	struct op op = { 0 };
	if (place == VERBS)
		limit_locked_memory(8 * MIB);
	capture_errors();
	JOIN();
	warm_up();
	if (rank == 2)
		receive_checked(peers[0], 100, 1);
	if (rank)
		return;
	OK(getrlimit(resource, &usual) || setrlimit(resource, &(struct rlimit){ 4, usual.rlim_max }));
	POST(fi_tsend(net.ep, pattern(100, 1), 100, NULL, peers[2], 1, &op));
	idle(0.5);
	OK(setrlimit(resource, &usual));
	FINISH(&op);
	EQUAL(errors_with("from 2 to 1"), 1);
	sleep(5);
	close_port(&net);
	EQUAL(own_counter(NULL, "max_conns"), 2);
}

CASE(limit_that_passes_at_the_start_does_not_hide_the_device, .on = VERBS)
{
	struct rlimit usual;
	capture_errors();
	open_port(&net, (struct wants){ .disabled = true });
	OK(getrlimit(RLIMIT_NOFILE, &usual) || setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 4, usual.rlim_max }));
	COMPARE(fi_enable(net.ep), <, 0);
	OK(setrlimit(RLIMIT_NOFILE, &usual) || fi_enable(net.ep));
	introduce(net.ep, peers);
	checked_mix(3);
}

CASE(limit_of_64_kib_locked_is_named, .ranks = 1, .on = VERBS, .links = "")
{
	limit_locked_memory(64 * KIB);
	capture_errors();
	open_port(&net, (struct wants){ .disabled = true });
	COMPARE(fi_enable(net.ep), <, 0);
	COMPARE(errors_with("ulimit -l"), >=, 1);
}

CASE(limit_of_64_kib_locked_falls_back, .on = VERBS, .links = "shm", .env = "FI_WEFT_LINKS=shm,verbs")
{
	limit_locked_memory(64 * KIB);
	capture_errors();
	JOIN();
	checked_mix(9);
	EQUAL(errors_with("ulimit -l"), 1);
}

CASE(namespaces_share_a_folder_for_shm, .ranks = 3, .on = SHM)
{
	int status;
	setenv("FI_WEFT_SHM_DIR", folder, 1);
	OK(unshare(CLONE_NEWNET | CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWNS | CLONE_NEWUTS));
	pid_t child = spawn();
	if (child) {
		EQUAL(waitpid(child, &status, 0), child);
		_exit(status != 0);
	}
	EQUAL(getpid(), 1);
	OK(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
	OK(mount("proc", "/proc", "proc", 0, NULL));
	JOIN();
	all_to_all(2);
	checked_mix(20);
}

/* Rank 0 holds a bridge, with a cable to each other rank. */
CASE(namespaces_joined_by_tcp, .ranks = 3, .on = TCP, .cap = 1)
{
	OK(unshare(CLONE_NEWNET));
	barrier();
	if (rank == 0)
		shell("ip link add wire type bridge");
	for (int other = 1; rank == 0 && other < ranks; other++)
		shell("ip link add to%d up master wire type veth peer name wire netns %d", other, *pid_of(other));
	barrier();
	raise_wire();
	JOIN();
	all_to_all(4);
	checked_mix(20);
}
