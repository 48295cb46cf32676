/* See stand_in.h. Each allocation's bytes are in a memfd, which also serves as its dmabuf and its IPC handle. */
#define _GNU_SOURCE
#include "stand_in.h"
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, ALREADY_MAPPED = 208,
       NOT_READY = 600, ILLEGAL_ADDRESS = 700, NOT_SUPPORTED = 801 };
enum { GRANULE = 2 << 20, GRANULES = 2048, EDGE = 4096 };
#define LATENESS 20e-6

struct handle {
	uint64_t process, fd, inode, base, rest[4];
};
struct allocation {
	uint64_t base, id;
	size_t len;
	char *bytes;
	int fd, copies, synchronous;
	bool is_pooled;
	struct handle origin; /* if it is another process's */
};
struct copy {
	struct copy *next;
	char *to;
	const char *from;
	size_t len;
	struct allocation *uses[2];
	double due;
	bool fails;
};
struct stream {
	struct copy *first, *last;
	long queued, ended, failed; /* counts of copies; `failed` is that at the latest failure */
};
struct event {
	struct stream *stream;
	long after;
};

static char *bytes_at(uint64_t address);
struct stand_in stand_in = { .bytes_at = bytes_at };
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static uint64_t arena, ids;
static struct allocation *granules[GRANULES];
static char context;
static __thread int depth, capture_mode;

static void leave(int *unused)
{
	pthread_mutex_unlock(&mutex);
}
#define ENTER                                                                     \
	__attribute__((cleanup(leave))) int held = pthread_mutex_lock(&mutex); \
	stand_in.calls++;                                                         \
	if (!arena)                                                               \
		return NOT_INITIALIZED
#define IN_CONTEXT \
	ENTER;     \
	if (!depth) \
		return INVALID_CONTEXT
#define RULE(holds, rule) ((holds) ? (void)0 : (dprintf(STDOUT_FILENO, "  stand-in: %s\n", rule), abort()))

static double now(void)
{
	struct timespec time;
	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static struct allocation *find(uint64_t address, size_t len)
{
	struct allocation *found = (address - arena) / GRANULE < GRANULES ? granules[(address - arena) / GRANULE] : NULL;
	return found && address + len <= found->base + found->len ? found : NULL;
}

static char *bytes_at(uint64_t address)
{
	struct allocation *found = find(address, 1);
	return found ? found->bytes + (address - found->base) : NULL;
}

static void mark(uint64_t base, size_t len, struct allocation *owner)
{
	for (size_t at = 0; at < len; at += GRANULE)
		granules[(base + at - arena) / GRANULE] = owner;
}

/* At the lowest address that is free. */
static struct allocation *map(int fd, size_t len)
{
	size_t wanted = (len + GRANULE - 1) / GRANULE, run = 0, end = 0;
	while (run < wanted && end < GRANULES)
		run = granules[end++] ? 0 : run + 1;
	char *bytes = run < wanted ? MAP_FAILED : mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (bytes == MAP_FAILED)
		return close(fd), NULL;
	struct allocation *made = malloc(sizeof *made);
	*made = (struct allocation){ arena + (end - run) * GRANULE, ++ids, len, bytes, fd };
	mark(made->base, len, made);
	return made;
}

static int unmap(uint64_t address, bool is_import)
{
	struct allocation *found = find(address, 1);
	if (!found || found->base != address || is_import != (found->origin.process != 0))
		return INVALID_VALUE;
	RULE(!found->copies, "memory is freed under a copy");
	stand_in.open_imports -= is_import;
	mark(address, found->len, NULL);
	munmap(found->bytes, found->len);
	close(found->fd);
	free(found);
	return 0;
}

int cuGetErrorName(int error, const char **name)
{
	*name = error == ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS" : "CUDA_ERROR_OF_THE_STAND_IN";
	return 0;
}

int cuInit(unsigned flags)
{
	pthread_mutex_lock(&mutex);
	stand_in.calls++;
	if (!arena)
		arena = ((uint64_t)mmap(NULL, (GRANULES + 1ul) * GRANULE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) | (GRANULE - 1)) + 1;
	return pthread_mutex_unlock(&mutex);
}

int cuDeviceGet(int *device, int ordinal) { ENTER; return *device = 0, ordinal ? INVALID_DEVICE : 0; }
int cuDevicePrimaryCtxRetain(void **found, int device) { ENTER; return *found = &context, 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { ENTER; return 0; }
int cuCtxGetId(void *given, uint64_t *id) { ENTER; return *id = 1, given == &context ? 0 : INVALID_CONTEXT; }
int cuCtxPushCurrent_v2(void *given) { ENTER; return given == &context ? (depth++, 0) : INVALID_CONTEXT; }
int cuCtxPopCurrent_v2(void **former) { IN_CONTEXT; return depth--, *former = &context, 0; }
int cuCtxSynchronize(void) { IN_CONTEXT; return 0; }
int cuMemFree_v2(uint64_t address) { IN_CONTEXT; return unmap(address, false); }
int cuIpcCloseMemHandle(uint64_t address) { IN_CONTEXT; return unmap(address, true); }
int cuMemHostRegister_v2(void *memory, size_t len, unsigned flags) { IN_CONTEXT; return stand_in.pinned_bytes += len, 0; }

int cuMemAlloc_v2(uint64_t *address, size_t len)
{
	IN_CONTEXT;
	int fd = memfd_create("device", MFD_CLOEXEC);
	struct allocation *made = len && !ftruncate(fd, len) ? map(fd, len) : NULL;
	if (!made)
		return OUT_OF_MEMORY;
	made->is_pooled = stand_in.has_pools;
	return *address = made->base, 0;
}

/* Of an address that it does not know, every attribute is 0. */
int cuPointerGetAttributes(unsigned count, const int *names, void **places, uint64_t address)
{
	ENTER;
	const struct allocation *found = find(address, 1), *of = found ?: &(struct allocation){ .is_pooled = true };
	for (unsigned i = 0; i < count; i++)
		switch (names[i]) {
		case 1: *(void **)places[i] = of->is_pooled ? NULL : &context; break;
		case 2: *(unsigned *)places[i] = found ? 2 : 0; break;
		case 6: *(unsigned *)places[i] = of->synchronous; break;
		case 7: *(uint64_t *)places[i] = of->id; break;
		case 8: case 9: *(int *)places[i] = 0; break;
		default: return INVALID_VALUE;
		}
	return 0;
}

int cuMemGetAddressRange_v2(uint64_t *base, size_t *len, uint64_t address)
{
	IN_CONTEXT;
	const struct allocation *found = find(address, 1);
	return found ? (*base = found->base, *len = found->len, 0) : INVALID_VALUE;
}

int cuThreadExchangeStreamCaptureMode(int *mode)
{
	ENTER;
	int former = capture_mode;
	return capture_mode = *mode, *mode = former, 0;
}

int cuPointerSetAttribute(const int *value, int name, uint64_t address)
{
	ENTER;
	struct allocation *found = find(address, 1);
	return found && name == 6 ? (found->synchronous = *value, 0) : INVALID_VALUE;
}

int cuMemGetHandleForAddressRange(int *fd, uint64_t address, size_t len, int type, uint64_t flags)
{
	IN_CONTEXT;
	struct allocation *found = find(address, 1);
	if (!stand_in.has_dmabuf)
		return NOT_SUPPORTED;
	if (!found || found->base != address || len % getpagesize() || len >= found->len + getpagesize() || type != 1)
		return INVALID_VALUE;
	return *fd = fcntl(found->fd, F_DUPFD_CLOEXEC, 0), 0;
}

int cuIpcGetMemHandle(struct handle *handle, uint64_t address)
{
	IN_CONTEXT;
	struct allocation *found = find(address, 1);
	struct stat status;
	if (!found || found->is_pooled || fstat(found->fd, &status))
		return INVALID_VALUE;
	return *handle = (struct handle){ getpid(), found->fd, status.st_ino, found->base }, 0;
}

int cuIpcOpenMemHandle_v2(uint64_t *address, struct handle handle, unsigned flags)
{
	IN_CONTEXT;
	char path[64];
	struct stat status;
	if (handle.process == (uint64_t)getpid())
		return INVALID_CONTEXT;
	for (size_t i = 0; i < GRANULES; i++)
		if (granules[i] && granules[i]->origin.process == handle.process && granules[i]->origin.base == handle.base)
			return ALREADY_MAPPED;
	snprintf(path, sizeof path, "/proc/%lu/fd/%lu", handle.process, handle.fd);
	int fd = stand_in.refuses_imports ? -1 : open(path, O_RDWR | O_CLOEXEC);
	if (fstat(fd, &status) || status.st_ino != handle.inode)
		return close(fd), INVALID_VALUE;
	struct allocation *made = map(fd, status.st_size);
	if (!made)
		return OUT_OF_MEMORY;
	stand_in.imports++, stand_in.open_imports++;
	return made->origin = handle, *address = made->base, 0;
}

/* A side that is on the device has its address, and the other has 0. With no stream, the copy is done at once. */
static int enqueue(struct stream *stream, uint64_t to_device, char *to, uint64_t from_device, const char *from, size_t len)
{
	IN_CONTEXT;
	struct copy copy = { .to = to ?: bytes_at(to_device), .from = from ?: bytes_at(from_device), .len = len,
			     .uses = { find(to_device, len), find(from_device, len) } };
	if (!(to || copy.uses[0]) || !(from || copy.uses[1]))
		return INVALID_VALUE;
	if (!stream)
		return memmove(copy.to, copy.from, len), 0;
	double start = now() + LATENESS;
	if (stream->first && stream->last->due > start)
		start = stream->last->due;
	copy.due = start + (stand_in.bytes_per_second ? len / stand_in.bytes_per_second : 0);
	copy.fails = stand_in.copies_until_failure && !--stand_in.copies_until_failure;
	for (int i = 0; i < 2; i++)
		if (copy.uses[i])
			copy.uses[i]->copies++;
	struct copy *kept = memcpy(malloc(sizeof copy), &copy, sizeof copy);
	*(stream->first ? &stream->last->next : &stream->first) = kept;
	stream->last = kept, stream->queued++;
	return 0;
}

int cuMemcpyHtoD_v2(uint64_t to, const char *from, size_t len) { return enqueue(NULL, to, NULL, 0, from, len); }
int cuMemcpyDtoH_v2(char *to, uint64_t from, size_t len) { return enqueue(NULL, 0, to, from, NULL, len); }
int cuMemcpyDtoD_v2(uint64_t to, uint64_t from, size_t len) { return enqueue(NULL, to, NULL, from, NULL, len); }
int cuMemcpyHtoDAsync_v2(uint64_t to, const char *from, size_t len, struct stream *in) { return enqueue(in, to, NULL, 0, from, len); }
int cuMemcpyDtoHAsync_v2(char *to, uint64_t from, size_t len, struct stream *in) { return enqueue(in, 0, to, from, NULL, len); }
int cuMemcpyDtoDAsync_v2(uint64_t to, uint64_t from, size_t len, struct stream *in) { return enqueue(in, to, NULL, from, NULL, len); }

/* Bytes move only once somebody asks whether they have, so code that does not ask finds none. */
static int advance(struct stream *stream, long until, bool waits)
{
	RULE(capture_mode == 2, "this call would spoil a graph that another thread captures");
	while (stream->ended < until) {
		struct copy *copy = stream->first;
		if (!waits && (stand_in.is_stalled || now() < copy->due))
			return NOT_READY;
		while (now() < copy->due)
			;
		size_t edge = stand_in.moves_only_edges && copy->len > 2 * EDGE ? EDGE : 0;
		if (copy->fails) {
			stream->failed = stream->ended + 1;
		} else {
			memmove(copy->to, copy->from, edge ?: copy->len);
			memmove(copy->to + copy->len - edge, copy->from + copy->len - edge, edge);
		}
		for (int i = 0; i < 2; i++)
			if (copy->uses[i])
				copy->uses[i]->copies--;
		stream->first = copy->next, stream->ended++;
		free(copy);
	}
	return until && stream->failed == until ? ILLEGAL_ADDRESS : 0;
}

int cuStreamCreate(struct stream **stream, unsigned flags)
{
	IN_CONTEXT;
	RULE(flags == 1, "a stream would wait for the program's kernels");
	return *stream = calloc(1, sizeof **stream), 0;
}

int cuStreamSynchronize(struct stream *stream) { IN_CONTEXT; return advance(stream, stream->queued, true); }
int cuEventCreate(struct event **event, unsigned flags) { IN_CONTEXT; return *event = calloc(1, sizeof **event), 0; }
int cuEventRecord(struct event *event, struct stream *stream) { IN_CONTEXT; return *event = (struct event){ stream, stream->queued }, 0; }
int cuEventQuery(struct event *event) { IN_CONTEXT; return event->stream ? advance(event->stream, event->after, false) : 0; }
int cuEventSynchronize(struct event *event) { IN_CONTEXT; return event->stream ? advance(event->stream, event->after, true) : 0; }
int cuEventDestroy_v2(struct event *event) { IN_CONTEXT; return free(event), 0; }
