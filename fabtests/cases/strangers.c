/* Peers that do not belong to the job. Rank 2 is the stranger, and calls only on the ranks of its own case. */
#include "harness.h"
#include <arpa/inet.h>
#include <poll.h>
#include <rdma/fi_ext.h>
#include <rdma/rdma_cma.h>
#include <sys/socket.h>

static const char *reason;
static int warnings;

static int is_logged(const struct fi_provider *provider, enum fi_log_level level, enum fi_log_subsys subsystem, uint64_t flags)
{
	return level == FI_LOG_WARN;
}

static void on_log(const struct fi_provider *provider, enum fi_log_level level, enum fi_log_subsys subsystem, const char *function,
		   int line, const char *text)
{
	warnings += strstr(text, "turned away") && strstr(text, reason);
}

static void count_warnings(const char *about)
{
	static struct fi_ops_log ops = { .size = sizeof ops, .enabled = is_logged, .log = on_log };
	static struct fid_logging logging = { .ops = &ops };
	reason = about;
	OK(fi_import_log(API, 0, &logging));
}

static void with_wrong_key(struct wants wants)
{
	struct op stray = { 0 }, send = { 0 };
	char data[8] = "";
	struct iovec part = { data, sizeof data };
	count_warnings("job key");
	join(wants);
	if (rank == 2) {
		POST(fi_tsendmsg(net.ep, &(struct fi_msg_tagged){ &part, NULL, 1, peers[0], 77, 0, &send, 0 }, FI_DELIVERY_COMPLETE));
		EQUAL(outcome(&send), FI_ECONNREFUSED);
	}
	POST(fi_trecv(net.ep, data, sizeof data, NULL, ANY, 77, 0, &stray));
	warm_up();
	idle(0.1);
	CHECK(!stray.done);
	EQUAL(warnings, rank == 0);
}

CASE(stranger_with_wrong_job_key, .ranks = 3, .also = NO_DATAGRAMS)
{
	setenv("FI_WEFT_JOB_KEY", rank == 2 ? "theirs" : "ours", 1);
	with_wrong_key((struct wants){ 0 });
}

CASE(stranger_with_wrong_auth_key, .ranks = 3, .also = NO_DATAGRAMS)
{
	with_wrong_key((struct wants){ .auth_key = rank == 2 ? "theirs" : "ours" });
}

/* As when two hosts have the same private address: the first route to rank 1 ends at the stranger. */
CASE(stranger_on_one_route, .ranks = 3, .on = VERBS, .needs = RC, .links = "tcp", .env = "FI_WEFT_LINKS=verbs,tcp FI_WEFT_DATAGRAMS=0")
{
	struct name mine, names[3];
	setenv("FI_WEFT_JOB_KEY", rank == 2 ? "theirs" : "ours", 1);
	capture_errors();
	count_warnings("job key");
	open_port(&net, (struct wants){ 0 });
	name_of(net.ep, (char *)&mine);
	gather(&mine, sizeof mine, names);
	names[1].port = names[2].port;
	if (device_has(UD))
		names[1].datagram_qp = names[2].datagram_qp;
	if (rank == 0)
		send_checked(insert(&net, (char *)&names[1]), 1000, 1);
	if (rank == 1)
		receive_checked(ANY, 1000, 1);
	barrier();
	EQUAL(warnings, rank == 2);
}

static struct sockaddr *address(uint32_t ip, uint16_t port)
{
	static struct sockaddr_in place;
	place = (struct sockaddr_in){ AF_INET, htons(port), { ip } };
	return (struct sockaddr *)&place;
}

static void call_by_tcp(const struct name *to, const char *bytes, size_t len)
{
	int stream = socket(AF_INET, SOCK_STREAM, 0);
	OK(connect(stream, address(to->ip, to->tcp_port), sizeof(struct sockaddr_in)));
	EQUAL(send(stream, bytes, len, MSG_NOSIGNAL), len);
	/* The others stay open, some as unfinished handshakes. */
	if (len % 2)
		close(stream);
}

static struct rdma_cm_id *queue_pair(const struct name *to, enum rdma_port_space space, enum ibv_qp_type type)
{
	struct rdma_cm_id *id;
	OK(rdma_create_id(NULL, &id, NULL, space));
	OK(rdma_resolve_addr(id, NULL, address(to->ip, to->port), 10000));
	OK(rdma_resolve_route(id, 10000));
	OK(rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){ .cap = { 1, 1, 1, 1, type == IBV_QPT_UD ? 256 : 0 }, .qp_type = type, .sq_sig_all = 1 }));
	return id;
}

static void call_by_rdma_cm(const struct name *to, const char *bytes, size_t len)
{
	struct rdma_cm_id *id = queue_pair(to, RDMA_PS_TCP, IBV_QPT_RC);
	CHECK(rdma_connect(id, &(struct rdma_conn_param){ .private_data = bytes, .private_data_len = len % 57 }) && errno == ECONNREFUSED);
	rdma_destroy_ep(id);
}

static void call_by_datagram(const struct name *to, const char *bytes, size_t len)
{
	struct rdma_cm_id *id = queue_pair(to, RDMA_PS_UDP, IBV_QPT_UD);
	/* Entry 1 of soft-RoCE's GID table is its IPv4 address. */
	struct ibv_ah_attr path = { { .dgid = id->route.addr.addr.ibaddr.dgid, .sgid_index = 1, .hop_limit = 1 }, .is_global = 1, .port_num = 1 };
	struct ibv_send_wr *bad, request = { .sg_list = &(struct ibv_sge){ (uintptr_t)bytes, len }, .num_sge = 1, .opcode = IBV_WR_SEND,
		.send_flags = IBV_SEND_INLINE, .wr.ud = { ibv_create_ah(id->pd, &path), to->datagram_qp, 0x77656674 } };
	struct ibv_wc done;
	CHECK(request.wr.ud.ah);
	OK(ibv_post_send(id->qp, &request, &bad));
	while (!ibv_poll_cq(id->send_cq, 1, &done))
		;
	OK(done.status || ibv_destroy_ah(request.wr.ud.ah));
	rdma_destroy_ep(id);
}

enum { CALLS = 12 };

/* Ranks 0 and 1 exchange checked messages until the stranger has made its calls. */
static void babble(bool as_next_version)
{
	bool by_datagram = place == VERBS && device_has(UD), by_tcp = place == TCP || by_datagram;
	struct name target;
	count_warnings("wire protocol");
	JOIN();
	name_of(net.ep, (char *)&target);
	tell(0, &target, sizeof target);
	hear(0, 0, &target, sizeof target);
	struct op end = { 0 };
	if (rank == 2) {
		EACH(i, CALLS) {
			char bytes[256];
			size_t len = as_next_version ? 32 : 1 + 21 * i;
			fill(bytes, len, i);
			/* The version, then the request to connect. */
			if (as_next_version)
				bytes[0] = net.info->ep_attr->protocol_version + 1, bytes[1] = 1;
			(by_tcp ? call_by_tcp : call_by_rdma_cm)(&target, bytes, len);
			if (by_datagram)
				call_by_datagram(&target, bytes, len);
		}
		RUN(fi_send(net.ep, NULL, 0, NULL, peers[0], &op));
	} else if (rank == 0) {
		POST(fi_recv(net.ep, NULL, 0, NULL, ANY, &end));
	}
	for (uint64_t turn = 0, last = 0; rank < 2 && !last; turn++) {
		last = end.done;
		RUN(rank ? fi_trecv(net.ep, &last, 8, NULL, peers[0], 1, 0, &op) : fi_tsend(net.ep, &last, 8, NULL, peers[1], 1, &op));
		(rank ? send_checked : receive_checked)(peers[!rank], 5000, 2 + turn);
	}
	idle(0.1);
	barrier();
	close_port(&net);
	EQUAL(warnings, rank == 0);
	/* On tcp, two of the random connection requests are unfinished. */
	if (rank == 0)
		COMPARE(own_counter(NULL, "strangers"), >=, (by_tcp ? CALLS - 2 : CALLS) + by_datagram * CALLS);
}

CASE(stranger_with_random_bytes, .ranks = 3, .on = TCP | VERBS, .also = DEVICES) { babble(false); }
CASE(stranger_with_another_version, .ranks = 3, .on = TCP | VERBS, .also = DEVICES) { babble(true); }

/* The stranger has the right key, and knows where rank 0 listens. */
CASE(stranger_without_the_name_of_a_private_endpoint, .ranks = 3, .env = "FI_WEFT_PRIVATE=yes")
{
	struct op stray = { 0 };
	struct name target;
	char port[8];
	capture_errors();
	count_warnings("FI_WEFT_PRIVATE");
	JOIN();
	name_of(net.ep, (char *)&target);
	tell(0, &target, sizeof target);
	hear(0, 0, &target, sizeof target);
	POST(fi_trecv(net.ep, NULL, 0, NULL, ANY, 77, 0, &stray));
	if (rank == 2) {
		struct fi_msg_tagged message = { .tag = 77 };
		snprintf(port, sizeof port, "%u", place == SHM || (place == VERBS && is_iwarp()) ? target.port : target.tcp_port);
		target.incarnation++;
		message.addr = insert(&net, (char *)&target), message.context = &(struct op){ 0 };
		POST(fi_tsendmsg(net.ep, &message, FI_DELIVERY_COMPLETE));
		EQUAL(outcome(message.context), FI_ECONNRESET);
		message.addr = insert_service(inet_ntoa((struct in_addr){ target.ip }), port);
		POST(fi_tsendmsg(net.ep, &message, FI_DELIVERY_COMPLETE));
		EQUAL(outcome(message.context), FI_ECONNREFUSED);
	}
	warm_up();
	idle(0.1);
	CHECK(!stray.done);
	EQUAL(warnings, rank == 0);
}

/* Passes one connection on until rank 1 has finished with it. Returns how many bytes it has recorded of that end's. */
static size_t record(int listener, const struct name *to, char *bytes, size_t room)
{
	struct pollfd ends[] = { { accept(listener, NULL, NULL), POLLIN }, { socket(AF_INET, SOCK_STREAM, 0), POLLIN } };
	size_t count = 0;
	OK(connect(ends[1].fd, address(to->ip, to->tcp_port), sizeof(struct sockaddr_in)));
	while (!has_told(1, 2))
		EACH(from, poll(ends, 2, 10) > 0 ? 2 : 0) {
			ssize_t len = ends[from].revents ? read(ends[from].fd, bytes + count, room - count) : 0;
			EQUAL(write(ends[!from].fd, bytes + count, len), len);
			count += from ? 0 : len;
		}
	OK(close(ends[0].fd) || close(ends[1].fd));
	return count;
}

CASE(stranger_replays_a_recorded_connection, .ranks = 3, .on = TCP)
{
	enum { REQUEST = 32, REPLY = 97, BELL_RECORD = 24, RELAY = 7482 };
	struct name target;
	JOIN();
	name_of(net.ep, (char *)&target);
	tell(0, &target, sizeof target);
	hear(0, 0, &target, sizeof target);
	if (rank == 0) {
		receive_checked(ANY, 100, 1);
	} else if (rank == 1) {
		struct port client;
		struct iovec data = { pattern(100, 1), 100 };
		struct fi_cq_tagged_entry entry;
		hear(2, 1, NULL, 0);
		open_port(&client, (struct wants){ 0 });
		target.tcp_port = RELAY;
		POST(fi_tsendmsg(client.ep, &(struct fi_msg_tagged){ &data, NULL, 1, insert(&client, (char *)&target), 1 }, FI_DELIVERY_COMPLETE));
		while (fi_cq_read(client.cq, &entry, 1) == -FI_EAGAIN)
			;
		tell(2, NULL, 0);
		hear(2, 3, NULL, 0);
		close_port(&client);
	} else {
		char bytes[4096], reply[REPLY];
		int listener = socket(AF_INET, SOCK_STREAM, 0), stream = socket(AF_INET, SOCK_STREAM, 0);
		OK(setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)));
		OK(bind(listener, address(target.ip, RELAY), sizeof(struct sockaddr_in)) || listen(listener, 1));
		tell(1, NULL, 0);
		size_t count = record(listener, &target, bytes, sizeof bytes);
		/* It is told to try again until the recorded connection has ended. */
		for (reply[REPLY - 1] = 0; !reply[REPLY - 1]; usleep(10000)) {
			OK(close(stream) || connect(stream = socket(AF_INET, SOCK_STREAM, 0), address(target.ip, target.tcp_port), sizeof(struct sockaddr_in)));
			EQUAL(write(stream, bytes, REQUEST), REQUEST);
			EQUAL(recv(stream, reply, REPLY, MSG_WAITALL), REPLY);
		}
		EQUAL(write(stream, bytes + REQUEST, count - REQUEST), count - REQUEST);
		/* The stream is not opened to it. */
		COMPARE(recv(stream, reply, REPLY, MSG_WAITALL), <=, BELL_RECORD);
		OK(close(listener));
		tell(3, NULL, 0);
	}
}

CASE(stranger_address_of_version_1_is_refused_aloud, .ranks = 1, .links = "", .on = SHM)
{
	char name[NAME_ROOM];
	fi_addr_t address;
	capture_errors();
	JOIN();
	name_of(net.ep, name);
	EQUAL(net.info->src_addrlen, 48);
	EQUAL(name[1]--, 2);
	COMPARE(fi_av_insert(net.av, name, 1, &address, 0, NULL), <, 1);
	EQUAL(errors_with("another wire protocol"), 1);
}
