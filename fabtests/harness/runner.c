/* Picks cases, forks their ranks, and judges what they leave behind. */
#include "harness.h"
#include <fnmatch.h>
#include <ftw.h>
#include <limits.h>
#include <sched.h>
#include <stdarg.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <time.h>

int rank = -1, ranks;
enum place place;
bool full_size, as_mpi;
double patience = 1;
char folder[PATH_MAX];
const char *current_case;
static const struct test *tests[512];
static size_t test_count;
static const char *link_name;

void add_test(const struct test *test)
{
	CHECK(test_count < COUNT(tests));
	tests[test_count++] = test;
}

void fail(const char *file, int line, const char *format, ...)
{
	char text[1024];
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(text, sizeof text, format, arguments);
	va_end(arguments);
	dprintf(STDOUT_FILENO, "  rank %d: %s:%d: %s\n", rank, basename(file), line, text);
	_exit(1);
}

double now(void)
{
	struct timespec time;
	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

pid_t spawn(void)
{
	pid_t pid = fork();
	CHECK(pid >= 0);
	if (!pid)
		prctl(PR_SET_PDEATHSIG, SIGKILL);
	return pid;
}

static void run_rank(const struct test *test)
{
#ifndef __SANITIZE_THREAD__
	/* A runaway flood must not take the machine down. */
	struct rlimit memory = { 12ul << 30, 12ul << 30 };
	setrlimit(RLIMIT_DATA, &memory);
#endif
	*pid_of(rank) = getpid();
	test->run();
	barrier();
	close_port(&net);
	if (test->cap && place == VERBS) {
		barrier();
		long left[MAX_RANKS];
		if (rank == 0)
			EQUAL(rdma_objects("qp", "", left) + rdma_objects("cm_id", "", left), 0);
		barrier();
	}
	exit(0);
}

static void check_links(const struct test *test)
{
	const char *expected = test->links ? test->links : link_name;
	const char *links[] = { "shm", "tcp", "verbs", "self" };
	EACH(i, COUNT(links)) {
		long traffic = carried(links[i]) + (strcmp(links[i], "verbs") ? 0 : carried("datagram"));
		bool wanted = strstr(expected, links[i]);
		if (wanted ? !traffic : traffic && strcmp(links[i], "self"))
			FAIL("%s carried %ld, but the case runs on \"%s\"", links[i], traffic, expected);
	}
	if (!uses_datagrams())
		EQUAL(carried("datagram"), 0);
}

static void reap(const struct test *test, int running)
{
	double deadline = now() + (test->seconds ? test->seconds : 60) * SIZED(1, 20) * patience;
	double next_sample = 0;
	long held[MAX_RANKS];
	while (running) {
		int status, of = 0;
		pid_t pid = waitpid(-1, &status, WNOHANG);
		if (pid > 0) {
			while (of < ranks && *pid_of(of) != pid)
				of++;
			if (status != (test->victims >> of & 1 ? SIGKILL : 0))
				FAIL("rank %d ended with wait status %#x", of, status);
			running--;
			continue;
		}
		if (now() > deadline)
			FAIL("%d ranks missed the deadline", running);
		if (test->cap && place == VERBS && now() > next_sample) {
			rdma_objects("qp", "type RC", held);
			EACH(i, ranks)
				COMPARE(held[i], <=, test->cap + RESERVE);
			next_sample = now() + 0.3;
		}
		usleep(5000);
	}
}

static void supervise(const struct test *test)
{
	char text[PATH_MAX + 16];
	for (char *word = strtok(strdup(test->env ? test->env : ""), " "); word; word = strtok(NULL, " "))
		putenv(word);
	snprintf(text, sizeof text, "%d", test->cap);
	if (test->cap)
		setenv("FI_WEFT_MAX_CONNS", text, 1);
	snprintf(text, sizeof text, "%s/stats", folder);
	OK(mkdir(text, 0700));
	setenv("FI_WEFT_STATS", text, 1);
	/* Cases count their threads and descriptors, and a save briefly has one of each. */
	setenv("FI_WEFT_STATS_INTERVAL", "no", 0);
	ranks = test->ranks ? test->ranks : 2;
	open_board();

	bool on_rdma = place & (VERBS | TWO_GUESTS);
	long packets = on_rdma ? rdma_packets("*") : 0;
	int started = 0;
	EACH(i, ranks) {
		if (place == TWO_GUESTS && (int)i % 2 != atoi(getenv("GUEST_ID")))
			continue;
		pid_t pid = spawn();
		if (!pid) {
			rank = i;
			run_rank(test);
		}
		started++;
	}
	reap(test, started);
	const char *shown[] = { "connections_opened", "connections_evicted", "connections_broken", "datagrams_sent", "retransmissions" };
	EACH(i, getenv("WEFT_TEST_VERBOSE") ? COUNT(shown) : 0)
		dprintf(STDOUT_FILENO, "  %s %ld%s", shown[i], counter(NULL, shown[i]), i + 1 < COUNT(shown) ? "" : "\n");
	check_links(test);
	if (on_rdma && strstr(test->links ? test->links : link_name, "verbs"))
		COMPARE(rdma_packets("*"), >, packets);
	if (test->after)
		test->after();
	_exit(0);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
	return remove(path);
}

static bool passes(const struct test *test)
{
	int status;
	double start = now();
	strcpy(folder, "/tmp/weft-case-XXXXXX");
	CHECK(mkdtemp(folder));
	pid_t pid = spawn();
	if (!pid) {
		setpgid(0, 0);
		supervise(test);
	}
	waitpid(pid, &status, 0);
	kill(-pid, SIGKILL);
	while (wait(NULL) > 0)
		;
	nftw(folder, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
	dprintf(STDOUT_FILENO, "%s %s (%.1f s)\n", status ? "FAIL" : "ok", current_case, now() - start);
	return !status;
}

static bool in_guest(const struct test *test)
{
	return full_size || (as_mpi ? !(test->except & QUICK_GUEST) : test->also & THREAD_SAFE);
}

static bool on_libfabric_2(const struct test *test)
{
	return as_mpi && !(test->except & LIBFABRIC_2);
}

static bool without_datagrams(const struct test *test)
{
	return as_mpi && test->also & NO_DATAGRAMS;
}

static bool at_cap_1(const struct test *test)
{
	return as_mpi && test->also & CAP_1;
}

static bool on_other_devices(const struct test *test)
{
	return as_mpi && test->also & DEVICES;
}

/* The runs of scripts/test. */
static const struct run {
	const char *name;
	bool (*takes)(const struct test *test);
	char *setting;
} runs[] = {
	{ "guest", in_guest },
	{ "libfabric-2", on_libfabric_2 },
	{ "no-datagrams", without_datagrams, "FI_WEFT_DATAGRAMS=0" },
	{ "cap-1", at_cap_1, "FI_WEFT_MAX_CONNS=1" },
	{ "devices", on_other_devices },
};

static bool is_picked(const struct test *test, char **patterns)
{
	bool named = false, any_named = false;
	for (; *patterns; patterns++) {
		bool excludes = **patterns == '-';
		bool matches = !fnmatch(*patterns + excludes, test->name, 0) || !fnmatch(*patterns + excludes, current_case, 0);
		if (excludes && matches)
			return false;
		any_named |= !excludes;
		named |= !excludes && matches;
	}
	return (named || !any_named) && (test->on ? test->on : SHM | TCP | VERBS) & place && device_has(test->needs);
}

/*
 * libfabric takes seconds to start its own providers in a guest, so ranks inherit that work.
 * Devices are hidden meanwhile, because a child cannot use a verbs context that its parent opened.
 */
static void start_libfabric(void)
{
	struct fi_param *parameters;
	int count;
	bool hide = place & (VERBS | TWO_GUESTS);
	if (hide) {
		OK(unshare(CLONE_NEWNS));
		OK(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
		OK(mount("none", "/dev/infiniband", "tmpfs", 0, NULL));
	}
	OK(fi_getparams(&parameters, &count));
	fi_freeparams(parameters);
	if (hide)
		OK(umount("/dev/infiniband"));
}

static _Noreturn void usage(const char *program)
{
	fprintf(stderr, "usage: %s [--list] [--run RUN] shm|tcp|verbs|two-guests [PATTERN | -PATTERN]...\nruns:\n", program);
	EACH(i, COUNT(runs))
		fprintf(stderr, "  %s\n", runs[i].name);
	fprintf(stderr, "cases:\n");
	EACH(i, test_count)
		fprintf(stderr, "  %s\n", tests[i]->name);
	exit(2);
}

static const struct run *run_called(const char *name)
{
	EACH(i, COUNT(runs))
		if (!strcmp(name, runs[i].name))
			return &runs[i];
	return NULL;
}

int main(int count, char **arguments)
{
	/* glibc counts the freed blocks in its thread caches as used, which would blur what cases read of the heap. */
	if (!getenv("GLIBC_TUNABLES")) {
		setenv("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0", 1);
		OK(execv("/proc/self/exe", arguments));
	}
	const char *places[] = { "shm", "tcp", "verbs", "two-guests" }, *program = *arguments++;
	const struct run *run = NULL;
	bool listing = false;
	for (; *arguments && **arguments == '-'; arguments++) {
		if (!strcmp(*arguments, "--list"))
			listing = true;
		else if (strcmp(*arguments, "--run") || !arguments[1] || !(run = run_called(*++arguments)))
			usage(program);
	}
	full_size = getenv("WEFT_TEST_FULL");
	if (getenv("WEFT_TEST_PATIENCE"))
		patience = atof(getenv("WEFT_TEST_PATIENCE"));
	EACH(i, COUNT(places))
		if (*arguments && !strcmp(*arguments, places[i]))
			place = 1 << i;
	if (!place)
		usage(program);
	if (run && run->setting)
		putenv(run->setting);
	link_name = place == TWO_GUESTS ? "verbs" : *arguments;
	setenv("FI_WEFT_LINKS", link_name, 1);
	setenv("FI_PROVIDER", "weft", 1);
	/* So that no rank of one case is left when the next begins. */
	prctl(PR_SET_CHILD_SUBREAPER, 1);
	if (!listing)
		start_libfabric();
	int ran = 0, failed = 0;
	EACH(i, test_count) EACH(way, 2) {
		char label[128];
		as_mpi = way;
		snprintf(label, sizeof label, "%s:%s", tests[i]->name, as_mpi ? "mpi" : "safe");
		current_case = label;
		if (!is_picked(tests[i], arguments + 1) || (run && !run->takes(tests[i])))
			continue;
		ran++;
		if (listing)
			puts(label);
		else
			failed += !passes(tests[i]);
	}
	if (!ran)
		FAIL("no case matches");
	return failed > 0;
}
