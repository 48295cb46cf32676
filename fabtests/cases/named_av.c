/* Address vectors that processes share by name, against fi_av(3). */
#include "harness.h"
#include <sched.h>

enum { TAG = 11 };

/* The case's folder gives a name that no other run has. */
static int open_named(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **av)
{
	attr->name = attr->name ? attr->name : folder;
	return fi_av_open(domain, attr, av, NULL);
}

/* Opens net on the shared vector, and returns its map_addr. */
static void *open_shared_port(struct fi_av_attr attr)
{
	open_domain(&net, (struct wants){ .caps = FI_SOURCE });
	OK(fi_close(&net.av->fid));
	OK(open_named(net.domain, &attr, &net.av));
	net.ep = open_endpoint(&net);
	return attr.map_addr;
}

static fi_addr_t insert_self(void)
{
	char name[NAME_ROOM];
	name_of(net.ep, name);
	return insert(&net, name);
}

static void expect_entry(struct fid_av *av, fi_addr_t address, const char *name)
{
	char found[NAME_ROOM] = "";
	size_t len = sizeof found;
	OK(fi_av_lookup(av, address, found, &len));
	CHECK(len > 0 && !memcmp(found, name, NAME_ROOM));
}

static void expect_no_entry(struct fid_av *av, fi_addr_t address)
{
	char found[NAME_ROOM];
	EQUAL(fi_av_lookup(av, address, found, &(size_t){ sizeof found }), -FI_EINVAL);
}

/* Each rank sends to the next, and receives from the one before by its address in `peers`. */
static void pass_around(void)
{
	struct op send = { 0 };
	int previous = (rank + ranks - 1) % ranks;
	void *data = pattern(5000, TAG + rank);
	POST(fi_tsend(net.ep, data, 5000, NULL, peers[(rank + 1) % ranks], TAG + rank, &send));
	receive_checked(peers[previous], 5000, TAG + previous);
	FINISH(&send);
	free(data);
}

CASE(named_av_gives_every_process_the_same_addresses, .ranks = 4, .except = QUICK_GUEST)
{
	char mine[NAME_ROOM], names[MAX_RANKS][NAME_ROOM];
	unsigned used = 0;
	open_shared_port((struct fi_av_attr){ .type = FI_AV_TABLE });
	name_of(net.ep, mine);
	gather(mine, NAME_ROOM, names);
	fi_addr_t address = insert_self();
	gather(&address, sizeof address, peers);
	EACH(i, ranks) {
		COMPARE(peers[i], <, ranks);
		used |= 1u << peers[i];
	}
	EQUAL(used, (1u << ranks) - 1);
	pass_around();
	EACH(i, ranks) {
		expect_entry(net.av, peers[i], names[i]);
		EQUAL(insert(&net, names[i]), peers[i]);
	}
	expect_no_entry(net.av, ranks);
}

CASE(named_av_takes_inserts_from_all_at_once, .ranks = 4, .links = "", .except = QUICK_GUEST)
{
	enum { EACH_INSERTS = 200 };
	struct name name;
	fi_addr_t addresses[EACH_INSERTS];
	open_shared_port((struct fi_av_attr){ .type = FI_AV_TABLE });
	name_of(net.ep, (char *)&name);
	uint64_t first = name.incarnation;
	barrier();
	EACH(i, EACH_INSERTS) {
		name.incarnation = first + i;
		addresses[i] = insert(&net, (char *)&name);
		sched_yield();
	}
	barrier();
	/* Another opening sees only what is shared. */
	struct fid_av *reader;
	OK(open_named(net.domain, &(struct fi_av_attr){ .flags = FI_READ }, &reader));
	own(&reader->fid);
	EACH(i, EACH_INSERTS) {
		name.incarnation = first + i;
		COMPARE(addresses[i], <, ranks * EACH_INSERTS);
		expect_entry(reader, addresses[i], (char *)&name);
	}
	expect_no_entry(reader, ranks * EACH_INSERTS);
}

CASE(named_av_opens_for_reading, .except = QUICK_GUEST)
{
	char mine[NAME_ROOM], names[MAX_RANKS][NAME_ROOM];
	if (rank == 0)
		open_shared_port((struct fi_av_attr){ .type = FI_AV_TABLE });
	barrier();
	if (rank == 1)
		open_shared_port((struct fi_av_attr){ .type = FI_AV_TABLE, .flags = FI_READ });
	name_of(net.ep, mine);
	gather(mine, NAME_ROOM, names);
	if (rank == 1) {
		int error = 0;
		fi_addr_t address = 0;
		EQUAL(fi_av_insert(net.av, mine, 1, &address, FI_SYNC_ERR, &error), 0);
		CHECK(address == FI_ADDR_NOTAVAIL && error == FI_EPERM);
	}
	barrier();
	expect_no_entry(net.av, 0);
	barrier();
	EACH(i, ranks) {
		peers[i] = i;
		if (rank == 0)
			EQUAL(insert(&net, names[i]), i);
	}
	barrier();
	pass_around();
	EACH(i, ranks)
		expect_entry(net.av, i, names[i]);
}

CASE(named_av_for_reading_must_exist, .ranks = 1, .links = "", .except = QUICK_GUEST)
{
	char name[NAME_ROOM], other_name[300];
	struct fid_av *av, *other;
	JOIN();
	name_of(net.ep, name);
	EQUAL(fi_av_open(net.domain, &(struct fi_av_attr){ .flags = FI_READ }, &av, NULL), -FI_EBADFLAGS);
	EQUAL(open_named(net.domain, &(struct fi_av_attr){ .flags = FI_READ }, &av), -FI_ENOENT);
	OK(open_named(net.domain, &(struct fi_av_attr){ 0 }, &av));
	EQUAL(fi_av_insert(av, name, 1, NULL, 0, NULL), 1);

	snprintf(other_name, sizeof other_name, "%s/other", folder);
	EQUAL(open_named(net.domain, &(struct fi_av_attr){ .name = other_name, .flags = FI_READ }, &other), -FI_ENOENT);
	OK(open_named(net.domain, &(struct fi_av_attr){ .name = other_name }, &other));
	expect_no_entry(other, 0);
	OK(fi_close(&other->fid));

	OK(fi_close(&av->fid));
	EQUAL(open_named(net.domain, &(struct fi_av_attr){ .flags = FI_READ }, &av), -FI_ENOENT);
}

CASE(named_av_shares_a_map_by_its_map_addr, .except = QUICK_GUEST)
{
	char mine[NAME_ROOM], names[MAX_RANKS][NAME_ROOM];
	struct fi_av_attr attr = { .type = FI_AV_MAP, .count = ranks };
	if (rank == 0) {
		attr.map_addr = open_shared_port(attr);
		CHECK(attr.map_addr);
		tell(0, &attr.map_addr, sizeof attr.map_addr);
	} else {
		hear(0, 0, &attr.map_addr, sizeof attr.map_addr);
		open_shared_port(attr);
	}
	name_of(net.ep, mine);
	gather(mine, NAME_ROOM, names);
	if (rank == 0) {
		EACH(i, ranks) {
			peers[i] = insert(&net, names[i]);
			/* fi_av(3) does not promise this, but programs written for the sockets provider read it. */
			EQUAL(((fi_addr_t *)attr.map_addr)[i], peers[i]);
		}
		tell(1, peers, sizeof peers);
	}
	hear(0, 1, peers, sizeof peers);
	pass_around();

	struct fid_av *unnamed;
	attr = (struct fi_av_attr){ .type = FI_AV_MAP };
	OK(fi_av_open(net.domain, &attr, &unnamed, NULL));
	own(&unnamed->fid);
	CHECK(!attr.map_addr);
}

/* Runs a job that fills the vector's first two entries, and kills it. */
static void leave_a_killed_jobs_vector(void)
{
	int status;
	pid_t job = spawn();
	if (!job) {
		open_shared_port((struct fi_av_attr){ .type = FI_AV_TABLE });
		EQUAL(insert_self(), 0);
		net.ep = open_endpoint(&net);
		EQUAL(insert_self(), 1);
		raise(SIGKILL);
	}
	EQUAL(waitpid(job, &status, 0), job);
	EQUAL(status, SIGKILL);
}

CASE(named_av_of_a_killed_job_starts_empty, .except = QUICK_GUEST)
{
	if (rank == 0)
		leave_a_killed_jobs_vector();
	barrier();
	open_shared_port((struct fi_av_attr){ .type = FI_AV_TABLE });
	expect_no_entry(net.av, 0);
	barrier();
	fi_addr_t address = insert_self();
	gather(&address, sizeof address, peers);
	EQUAL(peers[0] + peers[1], 1);
	pass_around();
}

CASE(named_av_keeps_its_entries_if_one_user_is_killed, .ranks = 3, .victims = 1 << 0, .except = QUICK_GUEST)
{
	char mine[NAME_ROOM];
	if (rank == 0) {
		hear(1, 0, NULL, 0);
		open_shared_port((struct fi_av_attr){ .type = FI_AV_TABLE });
		name_of(net.ep, mine);
		EQUAL(insert_self(), 1);
		excuse(rank);
		tell(1, mine, NAME_ROOM);
		raise(SIGKILL);
	}
	if (rank == 1) {
		open_shared_port((struct fi_av_attr){ .type = FI_AV_TABLE });
		EQUAL(insert_self(), 0);
		tell(0, NULL, 0);
	}
	hear(0, 1, mine, NAME_ROOM);
	while (!kill(*pid_of(0), 0))
		usleep(1000);
	if (rank == 2) {
		open_shared_port((struct fi_av_attr){ .type = FI_AV_TABLE });
		EQUAL(insert_self(), 2);
		send_checked(0, 5000, TAG);
	} else {
		receive_checked(ANY, 5000, TAG);
	}
	expect_entry(net.av, 1, mine);
}

CASE(named_av_of_a_killed_job_does_not_open_for_reading, .ranks = 1, .links = "", .except = QUICK_GUEST)
{
	struct fid_av *av;
	leave_a_killed_jobs_vector();
	open_domain(&net, (struct wants){ 0 });
	int result = open_named(net.domain, &(struct fi_av_attr){ .flags = FI_READ }, &av);
	if (!result)
		OK(fi_close(&av->fid));
	/* A writer takes the file over, and removes it. */
	OK(open_named(net.domain, &(struct fi_av_attr){ 0 }, &av));
	OK(fi_close(&av->fid));
	EQUAL(result, -FI_ENOENT);
}

CASE(named_av_outlives_its_creator, .ranks = 1, .links = "", .except = QUICK_GUEST)
{
	char name[NAME_ROOM];
	struct fid_av *creator, *user, *latecomer;
	JOIN();
	name_of(net.ep, name);
	OK(open_named(net.domain, &(struct fi_av_attr){ 0 }, &creator));
	OK(open_named(net.domain, &(struct fi_av_attr){ 0 }, &user));
	EQUAL(fi_av_insert(creator, name, 1, NULL, 0, NULL), 1);
	OK(fi_close(&creator->fid));
	OK(open_named(net.domain, &(struct fi_av_attr){ .flags = FI_READ }, &latecomer));
	expect_entry(latecomer, 0, name);
	OK(fi_close(&user->fid));
	OK(fi_close(&latecomer->fid));
	EQUAL(open_named(net.domain, &(struct fi_av_attr){ .flags = FI_READ }, &latecomer), -FI_ENOENT);
}

CASE(named_av_names_a_source_that_another_process_inserted, .except = QUICK_GUEST)
{
	struct op op = { 0 };
	char data[8];
	open_shared_port((struct fi_av_attr){ .type = FI_AV_TABLE });
	if (rank == 0)
		EQUAL(insert_self(), 0);
	barrier();
	if (rank == 1) {
		EQUAL(insert_self(), 1);
		send_checked(0, sizeof data, TAG);
		return;
	}
	POST(fi_trecv(net.ep, data, sizeof data, NULL, ANY, TAG, 0, &op));
	FINISH(&op);
	VERIFY(data, sizeof data, TAG);
	EQUAL(op.source, 1);
}
