/* Registrations, and the limit on locked memory, to which a card's driver charges its queues too. */
#include "card.h"
#include "stand_in.h"
#include <dlfcn.h>
#include <linux/capability.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/resource.h>
#include <sys/syscall.h>

static struct mr {
	struct mr *next;
	struct ibv_mr *real;
	uint64_t iova;
	long bytes;
	int access;
	void *device; /* our mapping of a device's bytes, which are not charged */
	size_t mapped;
} *mrs;
/* mlx5 gives the key of the latest region that has ended to the next. */
static struct { uint64_t iova, len; } latest_ended;

long whole_pages(long bytes)
{
	return (bytes + getpagesize() - 1) / getpagesize() * getpagesize();
}

static bool is_over_limit(long bytes)
{
	struct __user_cap_data_struct held[2];
	struct __user_cap_header_struct self = { .version = _LINUX_CAPABILITY_VERSION_3 };
	struct rlimit limit;
	getrlimit(RLIMIT_MEMLOCK, &limit);
	return (rlim_t)bytes > limit.rlim_cur && !syscall(SYS_capget, &self, held) && !(held[0].effective & CAP_TO_MASK(CAP_IPC_LOCK));
}

bool charge(long bytes)
{
	LOCKED;
	if (bytes > 0 && is_over_limit(card_usage.pinned + bytes))
		return errno = ENOMEM, false;
	card_usage.pinned += bytes;
	if (card_usage.peak_pinned < card_usage.pinned)
		card_usage.peak_pinned = card_usage.pinned;
	return true;
}

static const struct mr *find_mr(const struct ibv_pd *pd, uint32_t lkey)
{
	for (struct mr *mr = mrs; mr; mr = mr->next)
		if (mr->real->pd == pd && mr->real->lkey == lkey)
			return mr;
	broken_rule("work names a registration that does not exist");
}

int access_of(const struct ibv_pd *pd, uint32_t lkey)
{
	return find_mr(pd, lkey)->access;
}

bool is_on_device(const struct ibv_pd *pd, uint32_t lkey)
{
	return find_mr(pd, lkey)->device;
}

/* A connection's block is open to its peer. The large ring that it writes from is not, and shows only by its size. */
bool holds_a_ring(const struct ibv_pd *pd, uint32_t lkey)
{
	enum { LARGE_RING = 256 << 10, SLACK = 8320 };
	const struct mr *mr = find_mr(pd, lkey);
	return mr->access & (IBV_ACCESS_MW_BIND | IBV_ACCESS_REMOTE_WRITE) || mr->bytes == whole_pages(LARGE_RING + SLACK);
}

int access_at(const void *address)
{
	int access = -1;
	LOCKED;
	for (struct mr *mr = mrs; mr; mr = mr->next)
		if ((uintptr_t)address - (uintptr_t)mr->real->addr < mr->real->length)
			access &= mr->access;
	return access;
}

static bool is_region(int access)
{
	return (access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_RELAXED_ORDERING)) == IBV_ACCESS_REMOTE_WRITE;
}

/* `mapping` has the pages of `len` bytes from `at` on. */
static struct ibv_mr *register_device(struct ibv_pd *pd, char *mapping, size_t at, size_t len, uint64_t iova, unsigned access)
{
	RULE(mapping != MAP_FAILED && (iova - at) % getpagesize() == 0, "device memory and its iova must start alike within a page");
	struct ibv_mr *real = (ibv_reg_mr_iova2)(pd, mapping + at, len, iova, access);
	RULE(real, "soft-RoCE refuses the stand-in's memory");
	struct mr *mr = malloc(sizeof *mr);
	LOCKED;
	*mr = (struct mr){ mrs, real, iova, 0, access, mapping, at + len };
	mrs = mr;
	return real;
}

/* With the option, the stand-in's memfd passes for a dmabuf. */
WRAP(struct ibv_mr *, ibv_reg_dmabuf_mr, (struct ibv_pd *pd, uint64_t offset, size_t len, uint64_t iova, int fd, int access))
{
	struct stat status;
	if (!has_option("dmabuf"))
		return errno = EOPNOTSUPP, NULL;
	if (fstat(fd, &status))
		return NULL;
	RULE(offset + len <= (uint64_t)whole_pages(status.st_size), "a registration is outside its dmabuf");
	return register_device(pd, mmap(NULL, offset + len, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0), offset, len, iova, access);
}

WRAP(struct ibv_mr *, ibv_reg_mr_iova2, (struct ibv_pd *pd, void *start, size_t len, uint64_t iova, unsigned access))
{
	struct stand_in *cuda = dlsym(RTLD_DEFAULT, "stand_in");
	char *device = cuda ? cuda->bytes_at((uintptr_t)start) : NULL;
	size_t at = (uintptr_t)start % getpagesize();
	RULE(!device || access & IBV_ACCESS_LOCAL_WRITE, "for reading alone, the kernel would pin a device's empty host pages");
	if (device && has_option("peer-memory"))
		return register_device(pd, mremap(device - at, 0, at + len, MREMAP_MAYMOVE), at, len, iova, access);
	long bytes = whole_pages((uintptr_t)start % getpagesize() + len);
	if (!charge(bytes))
		return NULL;
	struct ibv_mr *real = real_ibv_reg_mr_iova2(pd, start, len, iova, access);
	if (!real)
		return charge(-bytes), NULL;
	struct mr *mr = malloc(sizeof *mr);
	LOCKED;
	*mr = (struct mr){ mrs, real, iova, bytes, access };
	mrs = mr;
	card_usage.registrations++;
	card_usage.reused_addresses += is_region(access) && iova < latest_ended.iova + latest_ended.len && latest_ended.iova < iova + len;
	return real;
}

static long remove_mr(struct ibv_mr *real)
{
	LOCKED;
	struct mr **link = &mrs;
	while ((*link)->real != real)
		link = &(*link)->next;
	struct mr mr = **link;
	RULE(!is_named_by_work(real), "a registration ends while posted work names it");
	if (is_region(mr.access))
		latest_ended.iova = mr.iova, latest_ended.len = real->length;
	if (mr.device)
		munmap(mr.device, mr.mapped);
	free(*link);
	*link = mr.next;
	return mr.bytes;
}

WRAP(int, ibv_dereg_mr, (struct ibv_mr *real))
{
	long bytes = remove_mr(real);
	RULE(!real_ibv_dereg_mr(real), "a registration ends while a window is bound to it");
	return !charge(-bytes);
}

WRAP(int, ibv_is_fork_initialized, (void))
{
	return has_option("old-kernel") ? IBV_FORK_DISABLED : real_ibv_is_fork_initialized();
}
