/* Reads weft's reports, the kernel's counters and the process's own state. */
#include "harness.h"
#include <fcntl.h>
#include <glob.h>
#include <linux/capability.h>
#include <stdarg.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

static char *slurp(const char *path)
{
	char *text = NULL;
	size_t room = 0;
	FILE *file = fopen(path, "r");
	if (!file)
		FAIL("cannot read %s: %m", path);
	if (getdelim(&text, &room, 0, file) < 0) {
		free(text);
		text = strdup("");
	}
	fclose(file);
	return text;
}

static const char *value_of(const char *json, const char *key)
{
	char quoted[64];
	int len = snprintf(quoted, sizeof quoted, "\"%s\":", key);
	const char *at = strstr(json, quoted);
	return at ? at + len : NULL;
}

static long sum_reports(pid_t only, const char *link, const char *field)
{
	char wanted[512];
	glob_t found = { 0 };
	long sum = 0;
	snprintf(wanted, sizeof wanted, "%s/stats/*.json", folder);
	glob(wanted, 0, NULL, &found);
	EACH(i, found.gl_pathc) {
		char *report = slurp(found.gl_pathv[i]);
		const char *pid = value_of(report, "pid"), *scope = link ? value_of(report, link) : report;
		if (scope && (!only || (pid && atol(pid) == only))) {
			if (!value_of(scope, field))
				FAIL("%s has no %s", found.gl_pathv[i], field);
			sum += atol(value_of(scope, field));
		}
		free(report);
	}
	globfree(&found);
	return sum;
}

long counter(const char *link, const char *field)
{
	return sum_reports(0, link, field);
}

long own_counter(const char *link, const char *field)
{
	return sum_reports(getpid(), link, field);
}

long carried(const char *link)
{
	const char *fields[] = { "messages_sent", "messages_received", "bytes_sent", "bytes_received", "writes", "reads", "atomics" };
	long sum = 0;
	EACH(i, COUNT(fields))
		sum += counter(link, fields[i]);
	return sum;
}

static bool says(const char *variable, const char *text)
{
	return getenv(variable) && strstr(getenv(variable), text);
}

static bool is_soft_iwarp(void)
{
	return !access("/sys/class/infiniband/siw0", F_OK);
}

bool is_iwarp(void)
{
	/* The profile of one device follows that of the others, and is not the one in use. */
	const char *strict = getenv("WEFT_STRICT") ?: "";
	return is_soft_iwarp() || !strncmp(strict, "irdma", 5) || !strncmp(strict, "erdma", 5) ||
	       says("FI_WEFT_IMITATE", "rdma") || says("FI_WEFT_IMITATE", "siw");
}

bool device_has(enum needs all)
{
	enum needs has = is_iwarp() || getenv("FI_WEFT_RDMA_CM") ? RC : says("WEFT_STRICT", "efa") ? UD : UD | RC;
	has |= has == (UD | RC) && !getenv("WEFT_STRICT") ? RXE : 0;
	return !(all & ~(getenv("WEFT_TEST_GPU") ? has : has | STAND_IN));
}

bool uses_datagrams(void)
{
	return !device_has(RC) || (device_has(UD) && !says("FI_WEFT_DATAGRAMS", "0"));
}

void used_datagrams(void)
{
	EQUAL(carried("datagram") > 0, uses_datagrams());
}

void evicted(void)
{
	COMPARE(counter(NULL, "connections_evicted"), >, 0);
}

/* The kernel's count. soft-iWARP has none of its own, and sends TCP segments. */
long rdma_packets(const char *device)
{
	char path[128];
	glob_t found;
	long sum = 0;
	if (is_soft_iwarp()) {
		char *text = slurp("/proc/net/snmp");
		EQUAL(sscanf(strstr(strstr(text, "Tcp:") + 1, "Tcp:"), "Tcp: %*d %*d %*d %*d %*d %*d %*d %*d %*d %*d %ld", &sum), 1);
		free(text);
		return sum;
	}
	snprintf(path, sizeof path, "/sys/class/infiniband/%s/ports/1/hw_counters/sent_pkts", device);
	OK(glob(path, 0, NULL, &found));
	EACH(i, found.gl_pathc) {
		char *text = slurp(found.gl_pathv[i]);
		sum += atol(text);
		free(text);
	}
	globfree(&found);
	return sum;
}

/* Counts the lines of `rdma resource` that belong to the case's ranks. */
long rdma_objects(const char *kind, const char *having, long per_rank[MAX_RANKS])
{
	char line[512];
	long sum = 0;
	snprintf(line, sizeof line, "exec rdma resource show %s", kind);
	FILE *output = popen(line, "r");
	CHECK(output);
	memset(per_rank, 0, MAX_RANKS * sizeof *per_rank);
	while (fgets(line, sizeof line, output)) {
		const char *pid = strstr(line, " pid ");
		EACH(i, ranks)
			if (pid && atol(pid + 5) == *pid_of(i) && strstr(line, having))
				per_rank[i]++, sum++;
	}
	OK(pclose(output));
	return sum;
}

long status_kib(const char *field)
{
	/* Otherwise the kernel may swap one touched page for a huge one at any time, which reads as 2 MiB of growth. */
	OK(prctl(PR_SET_THP_DISABLE, 1L, 0L, 0L, 0L));
	char *text = slurp("/proc/self/status"), *at = strstr(text, field);
	CHECK(at);
	long value = atol(at + strlen(field) + 1);
	free(text);
	return value;
}

long descriptors(void)
{
	glob_t found;
	OK(glob("/proc/self/fd/*", GLOB_NOSORT, NULL, &found));
	long count = found.gl_pathc;
	globfree(&found);
	return count;
}

void give_up(int capability)
{
	struct __user_cap_data_struct held[2];
	struct __user_cap_header_struct self = { .version = _LINUX_CAPABILITY_VERSION_3 };
	OK(syscall(SYS_capget, &self, held));
	held[CAP_TO_INDEX(capability)].effective &= ~CAP_TO_MASK(capability);
	OK(syscall(SYS_capset, &self, held));
}

void shell(const char *format, ...)
{
	char command[1024];
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(command, sizeof command, format, arguments);
	va_end(arguments);
	if (system(command))
		FAIL("this failed: %s", command);
}

static char errors_path[512];

void capture_errors(void)
{
	snprintf(errors_path, sizeof errors_path, "%s/errors.%d", folder, getpid());
	int file = open(errors_path, O_WRONLY | O_CREAT | O_TRUNC, 0600);
	EQUAL(dup2(file, STDERR_FILENO), STDERR_FILENO);
	close(file);
}

int errors_with(const char *wanted)
{
	char *text = slurp(errors_path);
	int count = 0;
	for (char *line = strtok(text, "\n"); line; line = strtok(NULL, "\n"))
		count += strstr(line, wanted) != NULL;
	free(text);
	return count;
}
