/* Reads $WEFT_STRICT, and gets between weft and the verbs libraries, whose functions weft looks up with dlvsym. */
#include "card.h"
#include <dlfcn.h>
#include <pthread.h>

struct card_usage card_usage;
volatile struct card_faults card_faults;

static const struct profile profiles[] = {
	{ "mlx5-ib", INFINIBAND, 0x02c9, 828, true },
	{ "mlx5-roce", ROCE, 0x02c9, 828, true },
	{ "irdma", IWARP, 0x8086, 48, false },
	{ "erdma", IWARP, 0x1ded, 96, true },
	{ "efa", EFA, 0x1d0f, 32, false },
};

bool has_option(const char *option)
{
	size_t len = strlen(option);
	for (const char *at = getenv("WEFT_STRICT"); at; at = strchr(at, ',')) {
		at += *at == ',';
		if (!strncmp(at, option, len) && (!at[len] || at[len] == ','))
			return true;
	}
	return false;
}

bool has_option_for(const char *option, const struct ibv_device *device)
{
	char both[2 * IBV_SYSFS_NAME_MAX];
	snprintf(both, sizeof both, "%s:%s", option, device->name);
	return has_option(both);
}

const struct profile *profile_of(const struct ibv_device *device)
{
	static __thread const struct ibv_device *latest;
	static __thread const struct profile *found;
	if (device == latest)
		return found;
	latest = device, found = NULL;
	for (const struct profile *one = profiles; one < profiles + sizeof profiles / sizeof *profiles; one++)
		if (has_option_for(one->name, device) || (!found && has_option(one->name)))
			found = one;
	RULE(found, "WEFT_STRICT must name mlx5-ib, mlx5-roce, irdma, erdma or efa");
	return found;
}

void broken_rule(const char *rule)
{
	dprintf(STDOUT_FILENO, "  strict layer: %s\n", rule);
	abort();
}

bool strikes(volatile int *fault)
{
	LOCKED;
	return *fault > 0 && (*fault)--;
}

static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

int lock(void)
{
	return pthread_mutex_lock(&mutex);
}

void unlock(int *held)
{
	pthread_mutex_unlock(&mutex);
}

static void before_fork(void)
{
	lock();
}

static void in_parent(void)
{
	unlock(NULL);
}

/* What the parent has made stays with the parent. */
static void in_child(void)
{
	mutex = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
	card_usage = (struct card_usage){ 0 };
	cqs = NULL, srqs = NULL;
}

__attribute__((constructor)) static void start(void)
{
	pthread_atfork(before_fork, in_parent, in_child);
}

static struct wrapper {
	const char *name;
	void *function, **real;
} wrappers[64];
static size_t wrapper_count;

void add_wrapper(const char *name, void *function, void *real)
{
	RULE(wrapper_count < sizeof wrappers / sizeof *wrappers, "the table of wrappers is full");
	wrappers[wrapper_count++] = (struct wrapper){ name, function, real };
}

void *dlvsym(void *restrict library, const char *restrict name, const char *restrict version)
{
	void *(*next)(void *, const char *, const char *) = dlsym(RTLD_NEXT, "dlvsym");
	void *found = next(library, name, version);
	if (!getenv("WEFT_STRICT") || library == RTLD_NEXT || library == RTLD_DEFAULT)
		return found;
	if (!strncmp(name, "efadv_", 6) && has_option("no-srd"))
		return NULL;
	for (struct wrapper *one = wrappers; found && one < wrappers + wrapper_count; one++)
		if (!strcmp(name, one->name))
			return *one->real = found, one->function;
	return found;
}
