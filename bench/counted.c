/*
 * counted WORK SCALE ROUNDS
 *
 * Work for callgrind to count, between endpoints of one process. Counting is on for the last ROUNDS only.
 *   message     post a receive, inject 8 bytes, poll both ends; with SCALE peers connected
 *   datagram    the same, from a peer whose rival keeps the only connection; needs FI_WEFT_MAX_CONNS=2
 *               and FI_WEFT_IMITATE=busy.
 *               Each round is a burst of messages, and gets a profile of its own
 *   hub         one endpoint's share of a message by datagram to each of SCALE peers in turn, and of each one's reply;
 *               with the same settings. Some peers are in copies of this program, which have no arguments
 *   sockaddr, counter, readfrom, untagged, tsendmsg
 *               a message with socket addresses; counted at both ends; read with its source; with no tag;
 *               or sent by fi_tsendmsg
 *   poll        one empty poll, with SCALE peers connected
 *   posted      one match, with SCALE receives posted and messages arriving in reverse order
 *   unexpected  one match, with SCALE messages waiting and receives posted in reverse order
 * It prints how many operations were counted, and how often this thread called the allocator meanwhile. Only the
 * sender and the receiver are closed, so only they report to FI_WEFT_STATS.
 */
#include "fabric.h"

#include <sys/socket.h>
#include <unistd.h>
#include <valgrind/callgrind.h>

#define WARM_UP 600
#define BURST 20
#define SPOKES_PER_HOST 400

static struct side sender, receiver, rival, spokes[SPOKES_PER_HOST];
/* A socket to each other process that has spokes. */
static int *hosts;
static struct fi_context2 *contexts;
static uint64_t word;
static void *desc;
static __thread long allocations;

void *__libc_malloc(size_t), *__libc_realloc(void *, size_t);

void *malloc(size_t len)
{
	allocations++;
	return __libc_malloc(len);
}

void *realloc(void *old, size_t len)
{
	allocations++;
	return __libc_realloc(old, len);
}

static void post(uint64_t tag)
{
	MUST(fi_trecv(receiver.ep, &word, 8, desc, FI_ADDR_UNSPEC, tag, 0, &contexts[tag]));
}

static void inject(struct side *from, uint64_t tag)
{
	long result;

	while ((result = fi_tinject(from->ep, &tag, 8, 0, tag)) == -FI_EAGAIN) {
		poll_once(from);
		poll_once(&receiver);
	}
	must(result, "fi_tinject");
}

static void arrive(struct side *from, uint64_t tag)
{
	do {
		poll_once(from);
		poll_once(&receiver);
	} while (!receiver.received);
	receiver.received--;
	EXPECT(word == tag);
}

static void message(struct side *from, uint64_t tag)
{
	post(tag);
	inject(from, tag);
	arrive(from, tag);
}

static void message_with_source(void)
{
	struct fi_cq_tagged_entry entry;
	fi_addr_t source = FI_ADDR_NOTAVAIL;

	post(0);
	inject(&sender, 0);
	do
		poll_once(&sender);
	while (fi_cq_readfrom(receiver.cq, &entry, 1, &source) != 1);
	EXPECT(source == 0);
}

static void untagged_message(void)
{
	uint64_t zero = 0;

	MUST(fi_recv(receiver.ep, &word, 8, desc, FI_ADDR_UNSPEC, contexts));
	POST(&sender, fi_inject(sender.ep, &zero, 8, 0));
	arrive(&sender, 0);
}

/* The sender's completions are selective, so this has no entry, like an inject. */
static void described_message(void)
{
	uint64_t zero = 0;
	struct fi_msg_tagged described = { .msg_iov = &(struct iovec){ &zero, 8 }, .iov_count = 1 };

	post(0);
	POST(&sender, fi_tsendmsg(sender.ep, &described, FI_INJECT));
	arrive(&sender, 0);
}

static void send_unexpected(long count)
{
	for (long tag = 0; tag < count; tag++) {
		inject(&sender, tag);
		poll_once(&receiver);
	}
}

/* Uncounted traffic that keeps the rival as busy as the sender, so that it keeps its slot. */
static void rival_burst(void)
{
	long before = allocations;

	CALLGRIND_TOGGLE_COLLECT;
	for (int i = 0; i < BURST; i++)
		message(&rival, 0);
	/* Takes the sender back from the progress thread. */
	poll_once(&sender);
	CALLGRIND_TOGGLE_COLLECT;
	allocations = before;
}

/* A transfer this long waits for its connection, whose two ends fill the cap. */
static void connect_rival(void)
{
	size_t len = 1 << 20;
	char *buffer = calloc(2, len);

	rival = receiver;
	open_side(&rival, FI_TAGGED);
	insert(&rival, receiver.name);
	MUST(fi_trecv(receiver.ep, buffer, len, NULL, FI_ADDR_UNSPEC, 0, 0, &contexts[0]));
	MUST(fi_tsend(rival.ep, buffer + len, len, NULL, 0, 0, &contexts[1]));
	while (!receiver.received || !rival.done) {
		poll_once(&rival);
		poll_once(&receiver);
	}
	receiver.received--;
}

static const char *open_spoke(long spoke, const char *hub)
{
	struct side *side = &spokes[spoke % SPOKES_PER_HOST];

	*side = receiver;
	open_side(side, FI_TAGGED);
	insert(side, hub);
	return side->name;
}

static void reply(long spoke)
{
	struct side *side = &spokes[spoke % SPOKES_PER_HOST];
	uint64_t echo;

	MUST(fi_trecv(side->ep, &echo, 8, NULL, FI_ADDR_UNSPEC, 0, 0, contexts + 1));
	while (!side->received) {
		poll_once(side);
		if (!side->received && sender.ep)
			poll_once(&sender);
	}
	side->received--;
	POST(side, fi_tinject(side->ep, &echo, 8, 0, 0));
}

/* A process can have only 500 endpoints on verbs, so all but the first spokes are in other processes. */
static void open_spokes(char *program, long count)
{
	char name[NAME_LEN];

	hosts = calloc(count / SPOKES_PER_HOST + 1, sizeof *hosts);
	for (long spoke = 0; spoke < count; spoke++) {
		int *host = &hosts[spoke / SPOKES_PER_HOST], pair[2];

		if (host == hosts) {
			insert(&sender, open_spoke(spoke, sender.name));
			continue;
		}
		if (spoke % SPOKES_PER_HOST == 0) {
			EXPECT(!socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair));
			if (!fork()) {
				dup2(pair[1], STDIN_FILENO);
				execl(program, program, NULL);
				_exit(1);
			}
			close(pair[1]);
			*host = pair[0];
		}
		EXPECT(write(*host, sender.name, NAME_LEN) == NAME_LEN && read(*host, name, NAME_LEN) == NAME_LEN);
		insert(&sender, name);
	}
}

/* Reads the hub's requests: its name, for one more spoke, or the number of a spoke that is to reply. */
static int host_spokes(void)
{
	union { char name[NAME_LEN]; long spoke; } request;

	contexts = calloc(2, sizeof(*contexts));
	open_side(&receiver, FI_TAGGED);
	connect_rival();
	for (long len, count = 0; (len = read(STDIN_FILENO, &request, sizeof request)) > 0;) {
		if (len == NAME_LEN)
			EXPECT(write(STDIN_FILENO, open_spoke(count++, request.name), NAME_LEN) == NAME_LEN);
		else
			reply(request.spoke);
	}
	_exit(0);
}

/* The sender is the hub. Its address 0 is the receiver's. A visit to another process is not counted, because the hub
 * polls in vain for its reply. Returns whether this one was. */
static int visit(long spoke)
{
	int is_here = spoke < SPOKES_PER_HOST;
	long before = allocations;

	if (!is_here)
		CALLGRIND_TOGGLE_COLLECT;
	MUST(fi_trecv(sender.ep, &word, 8, desc, FI_ADDR_UNSPEC, 0, 0, contexts));
	POST(&sender, fi_tinject(sender.ep, &spoke, 8, 1 + spoke, 0));
	if (is_here) {
		CALLGRIND_TOGGLE_COLLECT;
		before = allocations;
		reply(spoke);
	} else {
		EXPECT(write(hosts[spoke / SPOKES_PER_HOST], &spoke, sizeof spoke) == sizeof spoke);
		while (!sender.received)
			poll_once(&sender);
	}
	allocations = before;
	CALLGRIND_TOGGLE_COLLECT;
	await(&sender, &sender.received, 1);
	EXPECT(word == (uint64_t)spoke);
	return is_here;
}

static long round_of(char work, long scale)
{
	long visits = 0;

	switch (work) {
	case 'h':
		for (long spoke = 0; spoke < scale; spoke++)
			visits += visit(spoke);
		return visits;
	case 'm':
		message(&sender, 0);
		return 1;
	case 'r':
		message_with_source();
		return 1;
	case 'n':
		untagged_message();
		return 1;
	case 't':
		described_message();
		return 1;
	case 'd':
		rival_burst();
		for (int i = 0; i < BURST; i++)
			message(&sender, 0);
		CALLGRIND_DUMP_STATS;
		return BURST;
	case 'e':
		poll_once(&receiver);
		return 1;
	case 'p':
		for (long tag = 0; tag < scale; tag++)
			post(tag);
		for (long tag = scale; tag--;) {
			inject(&sender, tag);
			arrive(&sender, tag);
		}
		return scale;
	default:
		send_unexpected(scale);
		for (long tag = scale; tag--;) {
			post(tag);
			arrive(&sender, tag);
		}
		return scale;
	}
}

int main(int argc, char **argv)
{
	if (argc == 1)
		return host_spokes();
	EXPECT(argc == 4);
	long scale = atol(argv[2]), rounds = atol(argv[3]), operations = 0;
	char work = argv[1][0];

	receiver.addr_format = work == 's' ? FI_SOCKADDR_IN : FI_FORMAT_UNSPEC;
	receiver.counts = work == 'c';
	if (work == 's' || work == 'c')
		work = 'm';
	else if (!strcmp(argv[1], "poll"))
		work = 'e';
	else if (!strcmp(argv[1], "untagged"))
		work = 'n';
	alarm(900);
	contexts = calloc(scale + 1, sizeof(*contexts));
	open_side(&receiver, FI_TAGGED | (work == 'n' ? FI_MSG : 0) | (work == 'r' ? FI_SOURCE : 0));
	sender = receiver;
	sender.selective = work == 't';
	open_side(&sender, FI_TAGGED);
	desc = fi_mr_desc(region(&receiver, &word, 8));
	insert(&sender, receiver.name);
	insert(&receiver, sender.name);
	for (long peer = 2; (work == 'm' || work == 'e') && peer < scale; peer++) {
		struct side other = receiver;

		open_side(&other, FI_TAGGED);
		insert(&other, receiver.name);
		insert(&other, sender.name);
		message(&other, 0);
		POST(&other, fi_tinject(other.ep, &word, 8, 1, 0));
	}
	if (work == 'd' || work == 'h')
		connect_rival();
	if (work == 'h')
		open_spokes(argv[0], scale);
	for (int i = 0; i < WARM_UP; i++)
		message(&sender, 0);
	round_of(work, scale);

	allocations = 0;
	CALLGRIND_START_INSTRUMENTATION;
	while (rounds--)
		operations += round_of(work, scale);
	CALLGRIND_STOP_INSTRUMENTATION;
	rounds = allocations;
	EXPECT(!receiver.counts || fi_cntr_read(receiver.cntr) > (uint64_t)operations);
	printf("%ld %ld\n", operations, rounds);
	fflush(stdout);
	/* The first half of one more round, so that the receiver's report shows where such messages wait. */
	if (work == 'u')
		send_unexpected(scale);
	/* Stock shm leaves a file behind otherwise. */
	fi_close(&sender.ep->fid);
	fi_close(&receiver.ep->fid);
	_exit(0);
}
