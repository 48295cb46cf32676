/* Forked children that call weft, while their parents go on. */
#include "harness.h"

enum { LEN = 256 * KIB };
enum topic { NAME, REMOTE, FINISHED };

static void wait_for(pid_t child)
{
	int status;
	EQUAL(waitpid(child, &status, 0), child);
	OK(status);
}

static void refused_in_child(char *data, struct remote_buffer to)
{
	struct fi_cq_tagged_entry entry;
	struct fid_ep *ep;
	struct fid_mr *mr;
	struct op op = { 0 };
	char name[NAME_ROOM];
	uint64_t one = 1;
	fi_addr_t peer = peers[!rank];
	EQUAL(fi_tsend(net.ep, data, 8, NULL, peer, 1, &op), -FI_EOPBADSTATE);
	EQUAL(fi_tsend(net.ep, data, LEN, NULL, peer, 1, &op), -FI_EOPBADSTATE);
	EQUAL(fi_tinject(net.ep, data, 8, peer, 1), -FI_EOPBADSTATE);
	EQUAL(fi_trecv(net.ep, data, LEN, NULL, ANY, 1, 0, &op), -FI_EOPBADSTATE);
	EQUAL(fi_write(net.ep, data, 8, NULL, peer, to.address, to.key, &op), -FI_EOPBADSTATE);
	EQUAL(fi_read(net.ep, data, LEN, NULL, peer, to.address, to.key, &op), -FI_EOPBADSTATE);
	EQUAL(fi_atomic(net.ep, &one, 1, NULL, peer, to.address, to.key, FI_UINT64, FI_SUM, &op), -FI_EOPBADSTATE);
	EQUAL(fi_getname(&net.ep->fid, name, &(size_t){ NAME_ROOM }), -FI_EOPBADSTATE);
	EQUAL(fi_cq_read(net.cq, &entry, 1), -FI_EOPBADSTATE);
	EQUAL(fi_cq_sread(net.cq, &entry, 1, NULL, 1000), -FI_EOPBADSTATE);
	EQUAL(fi_cntr_add(net.counters[SENT], 1), -FI_EOPBADSTATE);
	EQUAL(fi_cntr_wait(net.counters[SENT], 1 << 30, 1000), -FI_EOPBADSTATE);
	EQUAL(fi_av_remove(net.av, &peer, 1, 0), -FI_EOPBADSTATE);
	EQUAL(fi_mr_reg(net.domain, data, LEN, FI_REMOTE_READ, 0, 1, 0, &mr, NULL), -FI_EOPBADSTATE);
	EQUAL(fi_endpoint(net.domain, net.info, &ep, NULL), -FI_EOPBADSTATE);
}

static void nothing_broke(void)
{
	EQUAL(counter(NULL, "connections_broken"), 0);
}

CASE(fork_leaves_inherited_objects_to_the_parent, .after = nothing_broke)
{
	static char memory[LEN], data[LEN], awaited[8];
	struct remote_buffer remotes[2];
	struct op posted = { 0 };
	JOIN(.counters = true, .wait = FI_WAIT_UNSPEC);
	warm_up();
	expose(fill(memory, LEN, rank), LEN, remotes);
	POST(fi_trecv(net.ep, awaited, sizeof awaited, NULL, ANY, 1, 0, &posted));
	pid_t child = spawn();
	if (!child) {
		refused_in_child(data, remotes[!rank]);
		close_port(&net);
		exit(0);
	}
	wait_for(child);
	barrier();
	send_checked(peers[!rank], sizeof awaited, 1);
	FINISH(&posted);
	VERIFY(awaited, sizeof awaited, 1);
	RUN(fi_read(net.ep, data, LEN, NULL, peers[!rank], remotes[!rank].address, remotes[!rank].key, &op));
	VERIFY(data, LEN, !rank);
	all_to_all(2);
}

/* The two ranks' children work with each other. The barriers are their parents'. */
static _Noreturn void work_in_child(void)
{
	static const size_t sizes[] = { 8, 5000, LEN };
	static struct {
		uint64_t count;
		char data[LEN];
	} memory;
	static char data[LEN];
	char name[NAME_ROOM];
	open_port(&net, (struct wants){ 0 });
	name_of(net.ep, name);
	tell(NAME, name, NAME_ROOM);
	hear(!rank, NAME, name, NAME_ROOM);
	fi_addr_t peer = insert(&net, name);
	struct remote_buffer remote = region(&memory, sizeof memory, FI_REMOTE_READ | FI_REMOTE_WRITE, NULL);
	tell(REMOTE, &remote, sizeof remote);
	hear(!rank, REMOTE, &remote, sizeof remote);
	/* The first is long enough to earn a connection. */
	(rank ? receive_checked : send_checked)(peer, 2 * MIB, 100);
	EACH(round, 4 * COUNT(sizes)) {
		uint64_t one = 1, before = -1;
		size_t len = sizes[round % COUNT(sizes)];
		(round % 2 == (size_t)rank ? receive_checked : send_checked)(peer, len, round);
		RUN(fi_write(net.ep, fill(data, len, round), len, NULL, peer, remote.address + 8, remote.key, &op));
		RUN(fi_read(net.ep, memset(data, 0, len), len, NULL, peer, remote.address + 8, remote.key, &op));
		VERIFY(data, len, round);
		RUN(fi_fetch_atomic(net.ep, &one, 1, NULL, &before, NULL, peer, remote.address, remote.key, FI_UINT64, FI_SUM, &op));
		EQUAL(before, round);
	}
	tell(FINISHED, NULL, 0);
	hear(!rank, FINISHED, NULL, 0);
	EQUAL(memory.count, 4 * COUNT(sizes));
	VERIFY(memory.data, LEN, 4 * COUNT(sizes) - 1);
	close_port(&net);
	const char *link = place == SHM ? "shm" : place == TCP ? "tcp" : "verbs";
	if (!device_has(RC))
		link = "datagram";
	COMPARE(own_counter(link, "atomics"), >, 0);
	COMPARE(own_counter(link, strcmp(link, "verbs") ? "bytes_sent" : "direct_bytes"), >, 0);
	exit(0);
}

CASE(fork_child_opens_a_domain_beside_its_parent)
{
	JOIN();
	warm_up();
	all_to_all(2);
	pid_t child = spawn();
	if (!child)
		work_in_child();
	checked_mix(18);
	wait_for(child);
	all_to_all(2);
}

CASE(fork_child_opens_a_domain_after_its_parent_closed)
{
	JOIN();
	warm_up();
	close_port(&net);
	pid_t child = spawn();
	if (!child)
		work_in_child();
	wait_for(child);
	JOIN();
	warm_up();
	checked_mix(9);
}
