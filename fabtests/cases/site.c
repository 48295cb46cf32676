/* What a site relies on: ports for its firewall, a word about misspelt settings, and counters from a killed job. */
#include "harness.h"
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <sys/stat.h>

static struct name own_name(void)
{
	struct name name;
	name_of(net.ep, (char *)&name);
	return name;
}

/* How many of this process's sockets `ss` lists with these options, whose own port is in a range or outside it. */
static int sockets(const char *options, const char *ports)
{
	char line[512], owner[32];
	int count = 0;
	snprintf(line, sizeof line, "exec ss -Hnp %s '%s'", options, ports);
	snprintf(owner, sizeof owner, "pid=%d,", getpid());
	FILE *output = popen(line, "r");
	CHECK(output);
	while (fgets(line, sizeof line, output))
		count += strstr(line, owner) != NULL;
	OK(pclose(output));
	return count;
}

CASE(port_range_holds_every_listener, .on = TCP | VERBS, .env = "FI_WEFT_PORT_RANGE=21000-21015")
{
	JOIN();
	warm_up();
	struct name name = own_name();
	CHECK(name.port >= 21000 && name.port <= 21015 && name.tcp_port >= 21000 && name.tcp_port <= 21015);
	EQUAL(sockets("-ltu", "sport >= :21000 and sport <= :21015"), place == TCP ? 2 : 1);
	EQUAL(sockets("-ltu", "sport < :21000 or sport > :21015"), 0);
}

CASE(port_range_is_used_to_its_last_port, .on = TCP, .ranks = 4, .env = "FI_WEFT_PORT_RANGE=21020-21023")
{
	struct fid_ep *ep;
	capture_errors();
	JOIN();
	all_to_all(2);
	if (rank == 0) {
		OK(fi_endpoint(net.domain, net.info, &ep, NULL));
		own(&ep->fid);
		OK(fi_ep_bind(ep, &net.av->fid, 0) || fi_ep_bind(ep, &net.cq->fid, FI_TRANSMIT | FI_RECV));
		EQUAL(fi_enable(ep), -FI_EADDRINUSE);
	}
	EQUAL(errors_with("every port of FI_WEFT_PORT_RANGE, 21020-21023, is in use"), rank == 0);
	barrier();
}

CASE(misspelt_setting_is_named_once_in_a_job, .on = SHM, .env = "FI_WEFT_JOBKEY=hush SLURM_JOB_ID=4242")
{
	char host[128], line[256];
	setenv("SLURM_PROCID", rank ? "1" : "0", 1);
	capture_errors();
	JOIN();
	warm_up();
	OK(gethostname(host, sizeof host));
	snprintf(line, sizeof line, "did you mean FI_WEFT_JOB_KEY? [job 4242, rank 0, process %d on %s]", getpid(), host);
	EQUAL(errors_with(line), rank == 0);
	EQUAL(errors_with("weft: "), rank == 0);
	EQUAL(errors_with("hush"), 0);
}

static const char *own_file(const char *extension)
{
	static char path[PATH_MAX];
	snprintf(path, sizeof path, "%s/stats/%016llx.%s", folder, (unsigned long long)own_name().incarnation, extension);
	return path;
}

static bool file_has(const char *path, const char *wanted)
{
	char text[8192] = "";
	int file = open(path, O_RDONLY);
	if (file < 0)
		return false;
	CHECK(read(file, text, sizeof text - 1) >= 0);
	close(file);
	return strstr(text, wanted);
}

/* It makes no libfabric call, as a rank that computes. */
static void await_save_with(const char *text)
{
	while (!file_has(own_file("partial"), text))
		usleep(20000);
}

static void only_the_killed_rank_left_a_save(void)
{
	char pattern[PATH_MAX];
	glob_t found;
	snprintf(pattern, sizeof pattern, "%s/stats/*.partial", folder);
	OK(glob(pattern, 0, NULL, &found));
	EQUAL(found.gl_pathc, 1);
	CHECK(file_has(found.gl_pathv[0], "\"tcp\":{\"messages_sent\":7,") && file_has(found.gl_pathv[0], "\"open\":true"));
	globfree(&found);
	EQUAL(counter("tcp", "messages_received"), 7);
}

CASE(saved_counters_outlive_a_kill_and_rest_while_idle, .on = TCP, .victims = 2, .env = "FI_WEFT_STATS_INTERVAL=1",
     .after = only_the_killed_rank_left_a_save)
{
	struct stat before, after;
	JOIN();
	await_save_with("\"links\":{}");
	OK(stat(own_file("partial"), &before) || usleep(2200000) || stat(own_file("partial"), &after));
	CHECK(!memcmp(&before.st_mtim, &after.st_mtim, sizeof before.st_mtim));
	barrier();
	EACH(i, 7)
		(rank ? send_checked : receive_checked)(peers[!rank], 100, i);
	barrier();
	if (rank == 1) {
		await_save_with("\"messages_sent\":7,");
		raise(SIGKILL);
	}
	await_death(1);
}

CASE(saved_counters_keep_a_private_name_secret, .on = TCP, .env = "FI_WEFT_STATS_INTERVAL=1 FI_WEFT_PRIVATE=yes")
{
	JOIN();
	(rank ? send_checked : receive_checked)(peers[!rank], 100, 0);
	shell("until [ $(find %s/stats -name '*.partial' -perm 600 | wc -l) = 2 ]; do sleep 0.05; done", folder);
	CHECK(access(own_file("partial"), F_OK));
	barrier();
}

static void one_report_has_the_wait(void)
{
	EQUAL(counter(NULL, "posted_receives"), 1);
	shell("grep -l '\"open\":true.*\"waiting\":\"1 receives posted' %s/stats/*.json | wc -l | grep -qx 1", folder);
}

/* As when a handler of SIGTERM calls exit. */
CASE(report_at_exit_keeps_what_was_awaited, .on = TCP, .after = one_report_has_the_wait)
{
	static struct op never;
	JOIN();
	warm_up();
	if (rank == 1) {
		POST(fi_trecv(net.ep, NULL, 0, NULL, peers[0], 99, 0, &never));
		excuse(rank);
		exit(0);
	}
	await_death(1);
}

static bool is_saving(void)
{
	glob_t threads;
	bool found = false;
	OK(glob("/proc/self/task/*/comm", 0, NULL, &threads));
	EACH(i, threads.gl_pathc) {
		char name[32] = "";
		FILE *file = fopen(threads.gl_pathv[i], "r");
		found |= file && fgets(name, sizeof name, file) && !strcmp(name, "weft-stats\n");
		if (file)
			fclose(file);
	}
	globfree(&threads);
	return found;
}

static _Atomic bool is_stuck;

/* The plugin gets this in place of the C library's. It blocks as a file system that hangs would. */
int rename(const char *from, const char *to)
{
	while (is_stuck)
		usleep(20000);
	return renameat(AT_FDCWD, from, AT_FDCWD, to);
}

CASE(saving_to_a_stuck_file_system_stops_no_traffic, .on = TCP, .env = "FI_WEFT_STATS_INTERVAL=1")
{
	static char memory[4 * KIB], copy[sizeof memory];
	struct remote_buffer remotes[2];
	JOIN();
	expose(fill(memory, sizeof memory, rank), sizeof memory, remotes);
	if (rank == 1) {
		await_save_with("\"links\":{}");
		while (is_saving())
			usleep(20000);
		is_stuck = true;
	}
	barrier();
	warm_up();
	while (rank == 1 && !is_saving())
		usleep(20000);
	barrier();
	/* Rank 1 is in the barrier, so its progress thread serves this. */
	if (rank == 0) {
		RUN(fi_read(net.ep, copy, sizeof copy, NULL, peers[1], remotes[1].address, remotes[1].key, &op));
		VERIFY(copy, sizeof copy, 1);
	}
	barrier();
	warm_up();
	if (rank == 1) {
		CHECK(is_saving());
		CHECK(file_has(own_file("partial"), "\"links\":{}"));
		is_stuck = false;
		await_save_with("\"messages_sent\":");
	}
}
