/* Buffers whose pages change behind weft's back, and what else a program does with them. Raw system calls slip past any hook in libc. */
#include "harness.h"
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <sys/syscall.h>

#define PAGE ((size_t)getpagesize())
enum { LEN = 512 * KIB };
enum change { UNMAP, MAP_OVER, MAP_OVER_PART, REMAP_ONTO, REMAP_AWAY, ADVISE, BREAK, FREE, CHANGES };

static bool privileged = true;

/* With CAP_SYS_ADMIN the cache compares frame numbers, and without it the cache takes events from userfaultfd. */
#define UNPRIVILEGED(id, function, ...)     \
	static void unprivileged_##id(void) \
	{                                   \
		give_up(CAP_SYS_ADMIN);     \
		privileged = false;         \
		function();                 \
	}                                   \
	VARIANT(id##_unprivileged, unprivileged_##id, .on = VERBS, .needs = RC, __VA_ARGS__)
#define BOTH_WAYS(id, function, ...)                                 \
	VARIANT(id, function, .on = VERBS, .needs = RC, __VA_ARGS__) \
	UNPRIVILEGED(id, function, __VA_ARGS__)

static char *map(void *at, size_t len)
{
	long made = syscall(SYS_mmap, at, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0), -1, 0);
	CHECK(made != -1);
	return (char *)made;
}

static char *replace_pages(enum change change, char *buffer)
{
	switch (change) {
	case UNMAP:
		OK(syscall(SYS_munmap, buffer, LEN));
		return map(buffer, LEN);
	case MAP_OVER:
		return map(buffer, LEN);
	case MAP_OVER_PART:
		return map(buffer + LEN / 2, LEN / 4) - LEN / 2;
	case REMAP_ONTO:
		return (char *)syscall(SYS_mremap, map(NULL, LEN), LEN, LEN, MREMAP_MAYMOVE | MREMAP_FIXED, buffer);
	case REMAP_AWAY:
		CHECK(syscall(SYS_mremap, buffer, LEN, LEN, MREMAP_MAYMOVE | MREMAP_FIXED, map(NULL, LEN)) != -1);
		return map(buffer, LEN);
	case ADVISE:
		OK(syscall(SYS_madvise, buffer, LEN, MADV_DONTNEED));
		return buffer;
	case BREAK: {
		long top = syscall(SYS_brk, 0);
		/* malloc has since taken memory above the buffer, so start again at the new top. */
		if (top != (long)buffer + LEN)
			return (char *)sbrk(LEN + (-top & 0xffff)) + (-top & 0xffff);
		EQUAL(syscall(SYS_brk, buffer), (long)buffer);
		EQUAL(syscall(SYS_brk, top), top);
		return buffer;
	}
	default:
		free(buffer);
		return malloc(LEN);
	}
}

static void move_part(char *buffer, size_t len, int sender, uint64_t seed)
{
	if (rank == sender) {
		RUN(fi_tsend(net.ep, fill(buffer, len, seed), len, NULL, peers[!rank], seed, &op));
	} else {
		RUN(fi_trecv(net.ep, buffer, len, NULL, ANY, seed, 0, &op));
		VERIFY(buffer, len, seed);
	}
}

static void move(char *buffer, int sender, uint64_t seed)
{
	move_part(buffer, LEN, sender, seed);
}

static void went_zero_copy(void)
{
	COMPARE(counter("verbs", "direct_bytes"), >, 0);
}

static void never_stale(void)
{
	JOIN();
	warm_up();
	EACH(change, CHANGES) {
		char *buffer = change == FREE ? malloc(LEN) : map(NULL, LEN);
		EACH(turn, 6) {
			buffer = replace_pages(change, buffer);
			move(buffer, turn / 3, change * 10 + turn);
		}
	}
}
VARIANT(memory_is_never_stale, never_stale, .also = NO_DATAGRAMS)
UNPRIVILEGED(memory_is_never_stale, never_stale)
VARIANT(memory_is_never_stale_uncached, never_stale, .on = VERBS, .env = "FI_WEFT_MR_CACHE=0")

enum silent_change { SEGMENT, THEN_MAPPING, THEN_WATCHED_MAPPING, THEN_MOVED_MAPPING, GUARD, SILENT_CHANGES };
enum { SHORT_PAGES = 9 };

/* Gives `at` another page, with no event from userfaultfd. Both ranks call this together. */
static void replace_silently(enum silent_change change, char *at)
{
	enum { GUARD_INSTALL = 102, GUARD_REMOVE = 103 };
	size_t len = (SHORT_PAGES + 1) * PAGE;
	if (change == GUARD) {
		/* Linux has guards since 6.13. */
		if (madvise(at, PAGE, GUARD_INSTALL))
			EQUAL(errno, EINVAL);
		else
			OK(madvise(at, PAGE, GUARD_REMOVE));
		return;
	}
	char *watched = map(NULL, len);
	move_part(watched, len, 0, 1);
	int segment = shmget(IPC_PRIVATE, PAGE, 0600);
	CHECK(shmat(segment, at, SHM_REMAP) == at);
	OK(shmctl(segment, IPC_RMID, NULL));
	if (change == SEGMENT)
		return;
	OK(shmdt(at));
	if (change == THEN_MOVED_MAPPING)
		CHECK(mremap(watched, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, at) == at);
	else
		*map(at, PAGE) = 1;
	if (change == THEN_WATCHED_MAPPING)
		move_part(at, len, 0, 2);
}

static void never_stale_without_events(void)
{
	size_t len = SHORT_PAGES * PAGE;
	uint64_t seed = 100;
	JOIN();
	warm_up();
	EACH(change, SILENT_CHANGES) EACH(third, 3) EACH(sender, 2) {
		char *buffer = map(NULL, 3 * len);
		move_part(buffer, len, sender, seed++);
		replace_silently(change, buffer + third * (SHORT_PAGES / 2) * PAGE);
		EACH(turn, 2)
			move_part(buffer, len, sender, seed++);
	}
}
BOTH_WAYS(memory_replaced_with_no_event, never_stale_without_events, .after = went_zero_copy)

static long registrations_after(size_t sends)
{
	static long earlier;
	char *buffer = map(NULL, LEN);
	/* This makes two mappings of it, as NumPy does with its large arrays. */
	OK(madvise(buffer + PAGE, LEN - PAGE, MADV_RANDOM));
	JOIN();
	EACH(i, sends)
		move(buffer, 0, i);
	barrier();
	close_port(&net);
	/* Each report has the process's total so far. */
	long sum = own_counter(NULL, "registrations"), total = sum - earlier;
	earlier = sum;
	return total;
}

static void registered_once(void)
{
	long first = registrations_after(1), second = registrations_after(1), third = registrations_after(30);
	COMPARE(second - first, >=, 1);
	/* On iWARP the target of a read must be open to remote writes, so it is registered for that read alone. */
	EQUAL(third - second, second - first + (rank == 1 && is_iwarp() ? 29 : 0));
}
BOTH_WAYS(memory_is_registered_once, registered_once, .env = "FI_WEFT_DATAGRAMS=0")

/* Closes the port. Only rank 0 is judged, because on iWARP a receiver registers for each read. */
static void sender_registered(long times)
{
	barrier();
	close_port(&net);
	if (rank == 0)
		EQUAL(own_counter(NULL, "registrations"), times);
}

/* Each transfer starts at another offset, and every other one gives the descriptor. */
static void move_within(char *buffer, void *desc)
{
	EACH(i, 16) {
		char *start = buffer + i * 4099;
		if (rank == 1)
			receive_checked(ANY, LEN / 2, i);
		else
			RUN(fi_tsend(net.ep, fill(start, LEN / 2, i), LEN / 2, i % 2 ? desc : NULL, peers[1], i, &op));
	}
}

/* With the cache off, only the region can spare a transfer its registration. */
CASE(memory_in_a_region_is_registered_once, .on = VERBS, .needs = RC, .env = "FI_WEFT_DATAGRAMS=0 FI_WEFT_MR_CACHE=0", .after = went_zero_copy)
{
	struct fid_mr *mr;
	char *buffer = map(NULL, LEN);
	JOIN(.provider_keys = true);
	region(buffer, LEN, FI_SEND, &mr);
	own(&mr->fid);
	CHECK(fi_mr_desc(mr));
	move_within(buffer, fi_mr_desc(mr));
	sender_registered(1);
}

static void merged(void)
{
	char *buffer = map(NULL, LEN);
	JOIN();
	move_part(fill(buffer, LEN, 0), LEN / 2 + 1, 0, 99);
	move_part(buffer + LEN / 2 - 1, LEN / 2, 0, 98);
	move_within(buffer, NULL);
	sender_registered(2);
}
VARIANT(memory_ranges_are_merged, merged, .on = VERBS, .needs = RC, .env = "FI_WEFT_DATAGRAMS=0", .after = went_zero_copy)

static void cached_after_a_shortage(void)
{
	struct rlimit usual;
	char *buffer = map(NULL, LEN);
	JOIN();
	warm_up();
	OK(getrlimit(RLIMIT_NOFILE, &usual));
	int lowest = dup(STDOUT_FILENO);
	OK(close(lowest));
	/* One spare descriptor is enough for the pagemap, but not for userfaultfd too. */
	EACH(spare, 2) {
		OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ lowest + spare, usual.rlim_max }));
		move(buffer, 0, spare);
	}
	OK(setrlimit(RLIMIT_NOFILE, &usual));
	EACH(i, 10)
		move(buffer, 0, 2 + i);
	sender_registered(privileged ? 2 : 3);
}
BOTH_WAYS(memory_is_cached_after_a_shortage_of_descriptors, cached_after_a_shortage, .env = "FI_WEFT_DATAGRAMS=0")

/* Rank 1 caches the rkey of that much of rank 0's memory. */
static void expose_and_read(size_t len)
{
	struct remote_buffer remotes[2];
	char *memory = map(NULL, len);
	JOIN();
	warm_up();
	expose(rank ? memory : fill(memory, LEN, 7), len, remotes);
	if (rank) {
		RUN(fi_read(net.ep, memory, LEN, NULL, peers[0], remotes[0].address, remotes[0].key, &op));
		VERIFY(memory, LEN, 7);
	}
	barrier();
}

CASE(memory_is_cached_beside_a_lease_of_1_gib, .on = VERBS, .needs = RC, .env = "FI_WEFT_DATAGRAMS=0", .seconds = 180)
{
	char *buffers = map(NULL, 2 * LEN);
	expose_and_read(1024 * MIB);
	EACH(i, 10)
		move(buffers + i % 2 * LEN, 0, i);
	sender_registered(1 + 2);
}

CASE(memory_is_not_evicted_in_vain, .on = VERBS, .needs = RC, .env = "FI_WEFT_DATAGRAMS=0")
{
	char *buffer = map(NULL, LEN), *too_long = map(NULL, 2 * MIB);
	/* The application's quarter is 4 MiB. */
	OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 16 * MIB, 16 * MIB }));
	give_up(CAP_IPC_LOCK);
	expose_and_read(3 * MIB);
	EACH(i, 3) {
		move(buffer, 0, i);
		move_part(too_long, 2 * MIB, 0, 10 + i);
	}
	sender_registered(1 + 1);
}

/* Forks, and returns the wait status of a child that checks the data. */
static int verified_in_child(const char *buffer, size_t len, uint64_t seed)
{
	int status;
	pid_t child = spawn();
	if (!child) {
		/* Unlike a load, this reports a missing mapping without a crash. */
		if (msync((void *)((uintptr_t)buffer / PAGE * PAGE), len, MS_ASYNC))
			_exit(ENOMEM);
		VERIFY(buffer, len, seed);
		_exit(0);
	}
	EQUAL(waitpid(child, &status, 0), child);
	return status;
}

/* libibverbs makes the same call when it finds RDMAV_FORK_SAFE or IBV_FORK_SAFE. */
static void inherited_with_fork_protection(void)
{
	enum { SIZE = 40000 };
	struct remote_buffer remotes[2];
	char *buffer = malloc(SIZE), *exposed = map(NULL, LEN);
	OK(ibv_fork_init());
	JOIN();
	warm_up();
	EACH(turn, 4) {
		move_part(buffer, SIZE, turn / 2, turn);
		OK(verified_in_child(buffer, SIZE, turn));
	}
	expose(fill(exposed, LEN, 10 + rank), LEN, remotes);
	RUN(fi_read(net.ep, buffer, SIZE, NULL, peers[!rank], remotes[!rank].address, remotes[!rank].key, &op));
	VERIFY(buffer, SIZE, 10 + !rank);
	barrier();
	OK(verified_in_child(exposed, LEN, 10 + rank));
}
BOTH_WAYS(memory_is_inherited_with_fork_protection, inherited_with_fork_protection, .after = went_zero_copy)

CASE(memory_stays_hidden_from_children, .on = VERBS, .needs = RC, .after = went_zero_copy)
{
	char *buffer = map(NULL, LEN);
	OK(madvise(buffer, LEN, MADV_DONTFORK));
	JOIN();
	warm_up();
	move(buffer, 0, 1);
	EQUAL(WEXITSTATUS(verified_in_child(buffer, LEN, 1)), ENOMEM);
}

static int open_userfaultfd(void)
{
	int fd = syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY);
	OK(ioctl(fd, UFFDIO_API, &(struct uffdio_api){ .api = UFFD_API }));
	return fd;
}

static void claim(int fd, char *memory, size_t len)
{
	struct uffdio_register request = { { (uintptr_t)memory, len }, UFFDIO_REGISTER_MODE_MISSING };
	if (ioctl(fd, UFFDIO_REGISTER, &request))
		FAIL("the program cannot register its own userfaultfd: %m");
}

static void beside_own_userfaultfd(void)
{
	char *buffer = map(NULL, 2 * LEN), *page = map(NULL, PAGE);
	/* A huge page would fill in the half that must stay missing. */
	OK(madvise(buffer, 2 * LEN, MADV_NOHUGEPAGE));
	JOIN();
	warm_up();
	/* A cache that needs userfaultfd itself can only make way for one that is open by then. */
	int fd = privileged ? -1 : open_userfaultfd();
	move(buffer, 0, 1);
	if (privileged)
		fd = open_userfaultfd();
	claim(fd, buffer + LEN, LEN);
	move(buffer, 1, 2);
	barrier();
	close_port(&net);
	/* This needs the registration, so weft has left it in place. */
	OK(ioctl(fd, UFFDIO_COPY, &(struct uffdio_copy){ (uintptr_t)buffer + LEN, (uintptr_t)fill(page, PAGE, 3), PAGE }));
	VERIFY(buffer + LEN, PAGE, 3);
}
BOTH_WAYS(memory_takes_the_programs_userfaultfd, beside_own_userfaultfd, .after = went_zero_copy)

static void resized_and_released(void)
{
	char *buffer = map(NULL, 3 * LEN), *block = malloc(3 * LEN);
	JOIN();
	warm_up();
	move(buffer + LEN, 0, 1);
	buffer = mremap(buffer, 3 * LEN, 4 * LEN, MREMAP_MAYMOVE);
	CHECK(buffer != MAP_FAILED);
	VERIFY(buffer + LEN, LEN, 1);
	move(buffer + LEN, 0, 2);
	move(block + LEN, 1, 3);
	block = realloc(block, 20 * LEN);
	VERIFY(block + LEN, LEN, 3);
	move(block + LEN, 1, 4);
	buffer = mremap(buffer, 4 * LEN, 5 * LEN, MREMAP_MAYMOVE | MREMAP_FIXED, map(NULL, 5 * LEN));
	CHECK(buffer != MAP_FAILED);
	barrier();
	close_port(&net);
	claim(open_userfaultfd(), buffer, 5 * LEN);
	VERIFY(buffer + LEN, LEN, 2);
}
BOTH_WAYS(memory_is_resized_and_then_released, resized_and_released, .after = went_zero_copy)

static void huge_pages_stay(void)
{
	enum { HUGE = 2 * MIB };
	char *buffer = (char *)(((uintptr_t)map(NULL, 3 * HUGE) + HUGE - 1) / HUGE * HUGE);
	JOIN();
	OK(madvise(buffer, 2 * HUGE, MADV_HUGEPAGE));
	fill(buffer, 2 * HUGE, 0);
	EACH(turn, 6)
		move(buffer + HUGE - LEN / 2, turn / 3, turn);
	shell("grep -A 20 ^%lx- /proc/%d/smaps | grep -q 'AnonHugePages: *4096 kB'", (uintptr_t)buffer, getpid());
}
BOTH_WAYS(memory_keeps_its_huge_pages, huge_pages_stay, .env = "FI_WEFT_DATAGRAMS=0", .after = went_zero_copy)

/* As under Docker's default profile. */
CASE(memory_is_uncached_aloud_without_userfaultfd, .on = VERBS, .needs = RC, .env = "FI_WEFT_DATAGRAMS=0", .after = went_zero_copy)
{
	struct sock_filter refusal[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_userfaultfd, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	char *buffer = map(NULL, LEN);
	OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ COUNT(refusal), refusal }));
	give_up(CAP_SYS_ADMIN);
	capture_errors();
	JOIN();
	EACH(turn, 4)
		move(buffer, turn / 2, turn);
	EQUAL(errors_with("userfaultfd is not available"), 1);
}

/* There a fork leaves the device with pages that the parent no longer has. */
CASE(memory_is_registered_anew_after_a_fork_on_an_old_kernel, .on = VERBS, .needs = RXE,
     .env = "FI_WEFT_DATAGRAMS=0 WEFT_STRICT=mlx5-roce,old-kernel")
{
	char *buffer = map(NULL, LEN);
	JOIN();
	EACH(turn, 4) {
		move(buffer, 0, turn);
		if (turn == 1)
			OK(verified_in_child(buffer, LEN, turn));
	}
	sender_registered(2);
}

enum { REFRESHES = 4 };

static void used_new_rkeys(void)
{
	/* The first read after a refresh may meet the old rkey, and is then emulated by the target. */
	if (place == VERBS && device_has(RC))
		COMPARE(counter("verbs", "direct_bytes"), >=, (REFRESHES + 1) * LEN);
}

/* Rank 0 owns the region, and rank 1 reads and writes it. */
CASE(memory_is_refreshed, .after = used_new_rkeys)
{
	struct fid_mr *mr;
	struct remote_buffer remotes[2];
	char *memory = map(NULL, LEN);
	JOIN();
	warm_up();
	struct remote_buffer mine = region(memory, LEN, FI_REMOTE_READ | FI_REMOTE_WRITE, &mr);
	own(&mr->fid);
	gather(&mine, sizeof mine, remotes);
	EACH(turn, REFRESHES + 1) {
		if (rank == 0 && turn) {
			struct iovec changed = turn % 2 ? (struct iovec){ memory, LEN } : (struct iovec){ memory + LEN / 2, LEN / 4 };
			map(changed.iov_base, changed.iov_len);
			OK(fi_mr_refresh(mr, &changed, 1, 0));
			EQUAL(fi_mr_key(mr), mine.key);
		}
		fill(memory, LEN, rank ? 99 : 2 * turn);
		barrier();
		if (rank) {
			RUN(fi_read(net.ep, memory, LEN, NULL, peers[0], remotes[0].address, remotes[0].key, &op));
			VERIFY(memory, LEN, 2 * turn);
			RUN(fi_write(net.ep, fill(memory, LEN, 2 * turn + 1), LEN, NULL, peers[0], remotes[0].address, remotes[0].key, &op));
			RUN(fi_read(net.ep, memory, LEN, NULL, peers[0], remotes[0].address, remotes[0].key, &op));
		}
		barrier();
		VERIFY(memory, LEN, 2 * turn + 1);
	}
}
