/* Servers that are known by socket address: they restart, share a port, sit behind a forward and outlive clients. */
#include "harness.h"
#include <malloc.h>
#include <netinet/in.h>
#include <poll.h>
#include <sched.h>
#include <sys/socket.h>

enum change { CLOSES, IS_KILLED };
enum renewal { SAME_ENTRY, NEW_ENTRY };

static void serve_once(uint64_t tag)
{
	struct sockaddr_in client;
	receive_checked(ANY, 1000, tag);
	hear(0, 0, &client, sizeof client);
	send_checked(insert(&net, (char *)&client), 1000, tag);
}

/* Rank 2 listens where rank 1 did. The client posts the receive for each reply before it asks. */
static void restart(enum change change, enum renewal renewal, bool connected)
{
	char name[NAME_ROOM], reply[1000];
	if (rank == 2)
		hear(0, 1, NULL, 0);
	open_port(&net, (struct wants){ .service = rank ? "7471" : "7470" });
	name_of(net.ep, name);
	tell(0, name, sizeof name);
	if (rank == 1) {
		EACH(i, connected ? 20 : 0)
			receive_checked(ANY, 32 * KIB, i);
		serve_once(101);
		hear(0, 2, NULL, 0);
		if (change == IS_KILLED)
			raise(SIGKILL);
		close_port(&net);
		excuse(rank), exit(0);
	}
	if (rank == 2)
		return serve_once(102);
	hear(1, 0, name, sizeof name);
	fi_addr_t server = insert(&net, name);
	EACH(i, connected ? 20 : 0)
		send_checked(server, 32 * KIB, i);
	for (uint64_t tag = 101; tag <= 102; tag++) {
		struct op receive = { 0 };
		POST(fi_trecv(net.ep, reply, sizeof reply, NULL, server, tag, 0, &receive));
		send_checked(server, 1000, tag);
		OK(outcome_within(10, &receive));
		VERIFY(reply, sizeof reply, tag);
		if (tag == 102)
			break;
		idle(0.1);
		tell(2, NULL, 0);
		await_death(1);
		tell(1, NULL, 0);
		hear(2, 0, name, sizeof name);
		/* Only time shows that a peer with no connection has been killed. */
		idle(change == IS_KILLED && place == VERBS && !(connected && device_has(RC)) ? 3 : 0.3);
		if (renewal == NEW_ENTRY) {
			OK(fi_av_remove(net.av, &server, 1, 0));
			server = insert(&net, name);
		}
	}
}

CASE(server_closes_and_is_replaced, .ranks = 3) { restart(CLOSES, SAME_ENTRY, false); }
CASE(server_is_killed_and_replaced, .ranks = 3, .victims = 2) { restart(IS_KILLED, SAME_ENTRY, false); }
CASE(server_is_killed_and_inserted_again, .ranks = 3, .victims = 2) { restart(IS_KILLED, NEW_ENTRY, true); }

CASE(server_is_killed_and_not_replaced, .victims = 2)
{
	struct op op = { 0 };
	JOIN(.service = "0");
	warm_up();
	if (rank == 1)
		raise(SIGKILL);
	await_death(1);
	idle(0.3);
	POST(fi_tsend(net.ep, NULL, 0, NULL, peers[1], 1, &op));
	EQUAL(outcome_within(5, &op), FI_ECONNRESET);
}

/* The client's second message must meet the directed receive, which is older than the other. */
static void directed_receive(bool client_closes)
{
	char name[NAME_ROOM], first[100], second[100];
	struct op directed = { 0 }, open = { 0 };
	open_port(&net, (struct wants){ .service = "0" });
	name_of(net.ep, name);
	tell(0, name, sizeof name);
	hear(!rank, 0, name, sizeof name);
	if (rank == 1) {
		fi_addr_t server = insert(&net, name);
		send_checked(server, 100, 1);
		hear(0, 1, NULL, 0);
		send_checked(server, 100, 2);
		if (client_closes)
			close_port(&net);
		tell(1, NULL, 0);
		return;
	}
	receive_checked(ANY, 100, 1);
	fi_addr_t client = insert(&net, name);
	POST(fi_trecv(net.ep, first, sizeof first, NULL, client, 2, 0, &directed));
	POST(fi_trecv(net.ep, second, sizeof second, NULL, ANY, 2, 0, &open));
	tell(1, NULL, 0);
	hear(1, 1, NULL, 0);
	OK(outcome_within(5, &directed));
	VERIFY(first, sizeof first, 2);
	CHECK(!open.done);
}

CASE(server_directs_a_receive_at_a_client) { directed_receive(false); }
CASE(server_directs_a_receive_at_a_client_that_closes) { directed_receive(true); }

CASE(server_receives_from_a_client_that_has_gone)
{
	JOIN(.service = "0");
	if (rank == 1) {
		EACH(i, 2)
			send_checked(peers[0], 100, i);
		close_port(&net);
	}
	barrier();
	if (rank == 1)
		return;
	receive_checked(peers[1], 100, 0);
	ENDS(FI_ECONNRESET, fi_tsend(net.ep, NULL, 0, NULL, peers[1], 1, &op));
	receive_checked(peers[1], 100, 1);
}

CASE(server_is_reached_only_where_it_listens, .ranks = 3, .env = "FI_WEFT_TIMEOUT=2")
{
	const char *nodes[] = { "127.0.0.3", "127.0.0.1", "127.0.0.2" };
	struct op stray = { 0 };
	struct port twin;
	if (rank == 2)
		hear(0, 0, NULL, 0);
	open_port(&net, (struct wants){ .node = nodes[rank], .service = rank ? "7472" : "0" });
	if (rank) {
		POST(fi_trecv(net.ep, NULL, 0, NULL, ANY, 9, 0, &stray));
		tell(0, NULL, 0);
		receive_checked(ANY, 100000, rank);
		open_port(&twin, (struct wants){ .node = nodes[rank], .service = "7472", .disabled = true });
		EQUAL(fi_enable(twin.ep), -FI_EADDRINUSE);
		close_port(&twin);
		CHECK(!stray.done);
		return;
	}
	fi_addr_t first = insert_service(nodes[1], "7472"), second = insert_service(nodes[2], "7472");
	hear(1, 0, NULL, 0);
	ENDS(FI_ETIMEDOUT, fi_tsend(net.ep, NULL, 0, NULL, second, 9, &op));
	tell(0, NULL, 0);
	send_checked(second, 100000, 2);
	send_checked(first, 100000, 1);
}

CASE(server_that_names_no_address_is_reached_at_each)
{
	open_port(&net, (struct wants){ .service = rank ? "7473" : "0" });
	barrier();
	EACH(i, 2) {
		if (rank)
			receive_checked(ANY, 1000, i);
		else
			send_checked(insert_service(i ? "127.0.0.2" : "localhost", "7473"), 1000, i);
	}
}

static struct sockaddr *loopback(uint16_t port)
{
	static struct sockaddr_in place;
	place = (struct sockaddr_in){ AF_INET, htons(port), { htonl(INADDR_LOOPBACK) } };
	return (struct sockaddr *)&place;
}

static _Noreturn void forward(int listener, uint16_t port)
{
	for (;;) {
		struct pollfd ends[] = { { accept(listener, NULL, NULL), POLLIN }, { socket(AF_INET, SOCK_STREAM, 0), POLLIN } };
		if (!spawn()) {
			OK(connect(ends[1].fd, loopback(port), sizeof(struct sockaddr_in)));
			for (char bytes[16 * KIB]; poll(ends, 2, -1) > 0;) {
				int from = !ends[0].revents;
				ssize_t len = read(ends[from].fd, bytes, sizeof bytes);
				if (len <= 0 || send(ends[!from].fd, bytes, len, MSG_NOSIGNAL) != len)
					_exit(0);
			}
		}
		close(ends[0].fd), close(ends[1].fd);
	}
}

/* Rank 1 has a network of its own, and only the forward leads there. Rank 2 makes the client connect again. */
CASE(server_behind_a_port_forward, .ranks = 3, .on = TCP, .cap = 1)
{
	if (rank == 1) {
		int listener = socket(AF_INET, SOCK_STREAM, 0);
		OK(setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)));
		OK(bind(listener, loopback(7475), sizeof(struct sockaddr_in)) || listen(listener, 8) || unshare(CLONE_NEWNET));
		shell("ip link set lo up");
		if (!spawn())
			forward(listener, 7474);
	}
	open_port(&net, (struct wants){ .service = (const char *[]){ "0", "7474", "7476" }[rank] });
	barrier();
	fi_addr_t servers[] = { insert_service("127.0.0.1", "7475"), insert_service("127.0.0.1", "7476") };
	EACH(i, 6) {
		if (rank == 0)
			send_checked(servers[i % 2], 300000, i);
		else if (i % 2 == (size_t)rank - 1)
			receive_checked(ANY, 300000, i);
		barrier();
	}
}

static void close_after_inject(bool has_met)
{
	JOIN(.service = "0");
	if (has_met)
		(rank ? receive_checked : send_checked)(peers[!rank], 100, 1);
	if (rank == 1)
		close_port(&net);
	barrier();
	if (rank == 1)
		return;
	idle(0.2);
	if (has_met)
		ENDS(FI_ECONNRESET, fi_send(net.ep, NULL, 0, NULL, peers[1], &op));
	POST(fi_inject(net.ep, "late", 4, peers[1]));
	double start = now();
	close_port(&net);
	COMPARE(now() - start, <, 5 * patience);
}

CASE(server_has_closed_before_an_inject) { close_after_inject(true); }
CASE(server_has_closed_before_the_first_inject, .links = "") { close_after_inject(false); }

CASE(server_gets_an_empty_inject_from_a_client_that_closes)
{
	JOIN(.service = "0");
	if (rank == 0)
		return receive_checked(ANY, 0, 1);
	POST(fi_tinject(net.ep, NULL, 0, peers[0], 1));
	close_port(&net);
}

enum { BATCH = 20 };

/* Clients that the server never inserts. Every other batch is killed. */
static void run_batch(size_t batch)
{
	char name[NAME_ROOM];
	struct fid_ep *clients[BATCH];
	int status;
	pid_t pid = spawn();
	if (pid) {
		EQUAL(waitpid(pid, &status, 0), pid);
		EQUAL(status, batch % 2 ? SIGKILL : 0);
		return;
	}
	unsetenv("FI_WEFT_STATS");
	open_domain(&net, (struct wants){ 0 });
	hear(0, 0, name, sizeof name);
	fi_addr_t server = insert(&net, name);
	EACH(i, BATCH) {
		struct iovec data = { pattern(8, batch), 8 };
		clients[i] = open_endpoint(&net);
		RUN(fi_tsendmsg(clients[i], &(struct fi_msg_tagged){ &data, NULL, 1, server, batch, 0, &op, 0 }, FI_DELIVERY_COMPLETE));
	}
	if (batch % 2)
		raise(SIGKILL);
	EACH(i, BATCH)
		OK(fi_close(&clients[i]->fid));
	_exit(0);
}

static size_t heap(void)
{
	struct mallinfo2 info = mallinfo2();
	return info.uordblks + info.hblkhd;
}

CASE(server_forgets_clients_that_it_never_inserted, .seconds = 180, .except = LIBFABRIC_2)
{
	size_t batches = (place == VERBS ? SIZED(300, 2000) : SIZED(1000, 8000)) / BATCH, before = 0;
	char name[NAME_ROOM];
	if (rank == 1) {
		EACH(batch, batches)
			run_batch(batch);
		return;
	}
	open_port(&net, (struct wants){ 0 });
	name_of(net.ep, name);
	tell(0, name, sizeof name);
	EACH(batch, batches) {
		EACH(i, BATCH)
			receive_checked(ANY, 8, batch);
		before = batch == 1 ? heap() : before;
	}
	/* What stays is its list of the last 1,024. */
	size_t most = before + 32 * KIB;
	for (double end = now() + 20 * patience; heap() > most; usleep(100000))
		if (now() > end)
			FAIL("the heap has grown by %zu bytes", heap() - before);
}
