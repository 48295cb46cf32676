/* Each collective against a serial computation, for groups of 1 to 9 with late members. */
#include "gpu.h"

enum { MEMBERS = 9, MOST = 3000 };
static int64_t in[MEMBERS * MOST], out[MEMBERS * MOST];

static int64_t input(size_t member, size_t index)
{
	return (member + 1) * 1000003 * (index % 7 + 1) + index;
}

static int64_t total(size_t size, size_t index)
{
	int64_t sum = 0;
	EACH(member, size)
		sum += input(member, index);
	return sum;
}

static void check_group(fi_addr_t group, size_t size, size_t count)
{
	size_t root = (size + count) / 2 % size, me = rank;
	fi_addr_t at = peers[root];
#define COLLECTIVE(call, results, wanted)        \
	do {                                     \
		memset(out, 0, size * count * 8); \
		usleep(rand() % 2000);           \
		RUN(call);                       \
		EACH(i, results)                 \
			EQUAL(out[i], wanted);   \
	} while (0)
	EACH(i, size * count)
		in[i] = input(me, i);
	COLLECTIVE(fi_allreduce(net.ep, in, count, NULL, out, NULL, group, FI_INT64, FI_SUM, 0, &op), count, total(size, i));
	COLLECTIVE(fi_reduce(net.ep, in, count, NULL, out, NULL, group, at, FI_INT64, FI_MAX, 0, &op), me == root ? count : 0, input(size - 1, i));
	COLLECTIVE(fi_broadcast(net.ep, me == root ? in : out, count, NULL, group, at, FI_INT64, 0, &op), me == root ? 0 : count, input(root, i));
	COLLECTIVE(fi_scatter(net.ep, in, count, NULL, out, NULL, group, at, FI_INT64, 0, &op), count, input(root, me * count + i));
	COLLECTIVE(fi_gather(net.ep, in, count, NULL, out, NULL, group, at, FI_INT64, 0, &op), me == root ? size * count : 0, input(i / count, i % count));
	COLLECTIVE(fi_allgather(net.ep, in, count, NULL, out, NULL, group, FI_INT64, 0, &op), size * count, input(i / count, i % count));
	COLLECTIVE(fi_alltoall(net.ep, in, count, NULL, out, NULL, group, FI_INT64, 0, &op), size * count, input(i / count, me * count + i % count));
	COLLECTIVE(fi_reduce_scatter(net.ep, in, count, NULL, out, NULL, group, FI_INT64, FI_SUM, 0, &op), count, total(size, me * count + i));
}

/* No member leaves before the last, which is late, has entered. */
static void check_barrier(fi_addr_t group, size_t size)
{
	double entered = 0;
	if (rank == (int)size - 1)
		usleep(20000), entered = now(), tell(size, &entered, sizeof entered);
	RUN(fi_barrier(net.ep, group, &op));
	double left = now();
	hear(size - 1, size, &entered, sizeof entered);
	CHECK(left >= entered);
}

static struct fid_eq *eq;
static struct fid_av_set *set;
static struct fid_mc *group;

static void open_member(const char *service)
{
	open_port(&net, (struct wants){ .caps = FI_COLLECTIVE | (cuda.init ? FI_HMEM : 0), .service = service, .disabled = true });
	OK(fi_eq_open(net.fabric, &(struct fi_eq_attr){ .wait_obj = FI_WAIT_UNSPEC }, &eq, NULL));
	OK(fi_ep_bind(net.ep, &eq->fid, 0));
	OK(fi_enable(net.ep));
	introduce(net.ep, peers);
}

static void join_first(size_t size)
{
	struct fi_eq_entry entry;
	uint32_t event;
	fi_addr_t address;
	OK(fi_av_set(net.av, &(struct fi_av_set_attr){ .count = size, .start_addr = 0, .end_addr = size - 1, .stride = 1 }, &set, NULL));
	OK(fi_av_set_addr(set, &address));
	OK(fi_join_collective(net.ep, address, set, 0, &group, &address));
	EQUAL(fi_eq_sread(eq, &event, &entry, sizeof entry, -1, 0), sizeof entry);
	CHECK(event == FI_JOIN_COMPLETE && entry.context == &address);
}

static void close_member(void)
{
	barrier();
	OK(fi_close(&net.ep->fid));
	net.ep = NULL;
	OK(fi_close(&eq->fid));
}

CASE(collectives_match_serial_results, .ranks = MEMBERS, .cap = 2, .seconds = 180)
{
	open_member(NULL);
	srand(rank);
	for (size_t size = rank + 1; size <= MEMBERS; size++) {
		join_first(size);
		check_barrier(fi_mc_addr(group), size);
		check_group(fi_mc_addr(group), size, 1);
		check_group(fi_mc_addr(group), size, size % 3 ? 37 : MOST);
		OK(fi_close(&group->fid) || fi_close(&set->fid));
	}
	close_member();
}

CASE(gpu_memory_is_refused_in_collectives, .on = SHM)
{
	load_cuda();
	open_member(NULL);
	join_first(2);
	struct buffer device = make_buffer(true, 8);
	EQUAL(fi_allreduce(net.ep, device.at, 1, NULL, out, NULL, fi_mc_addr(group), FI_INT64, FI_SUM, 0, NULL), -FI_EOPNOTSUPP);
	EQUAL(fi_allreduce(net.ep, in, 1, NULL, device.at, NULL, fi_mc_addr(group), FI_INT64, FI_SUM, 0, NULL), -FI_EOPNOTSUPP);
	check_group(fi_mc_addr(group), 2, 37);
	OK(fi_close(&group->fid) || fi_close(&set->fid));
	close_member();
}

/* Rank 0 never talks to rank 3 in an allreduce of four, so only the others can tell it. */
static void lose_a_member(const char *service)
{
	struct op ops[4] = { 0 };
	capture_errors();
	open_member(service);
	join_first(4);
	fi_addr_t all = fi_mc_addr(group);
	barrier();
	if (rank == 3)
		raise(SIGKILL);
	await_death(3);
	POST(fi_allreduce(net.ep, in, MOST, NULL, out, NULL, all, FI_INT64, FI_SUM, 0, &ops[0]));
	POST(fi_barrier(net.ep, all, &ops[1]));
	POST(fi_allgather(net.ep, in, 1, NULL, out, NULL, all, FI_INT64, 0, &ops[2]));
	POST(fi_broadcast(net.ep, out, 1, NULL, all, peers[3], FI_INT64, 0, &ops[3]));
	EACH(i, COUNT(ops))
		EQUAL(outcome_within(15, &ops[i]), FI_ECONNRESET);
	POST(fi_barrier(net.ep, all, &ops[0]));
	EQUAL(outcome_within(15, &ops[0]), FI_ECONNRESET);
	OK(fi_close(&group->fid) || fi_close(&set->fid));
	join_first(3);
	check_group(fi_mc_addr(group), 3, 37);
	OK(fi_close(&group->fid) || fi_close(&set->fid));
	close_member();
}

CASE(collectives_fail_on_every_survivor, .ranks = 4, .victims = 8) { lose_a_member(NULL); }
CASE(collectives_fail_on_every_survivor_by_socket_address, .ranks = 4, .victims = 8) { lose_a_member("0"); }
