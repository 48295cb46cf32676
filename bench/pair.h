/* Two processes, each with an endpoint and a region that the other knows. */
#pragma once
#include "fabric.h"

#include <netdb.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define DEPTH 1000

static struct side me;
static struct card { char name[NAME_LEN]; uint64_t addr, key; } theirs;
static struct fi_context2 contexts[2][DEPTH];
static fi_addr_t peer;
static char *out, *in;
static void *desc;
/* How far past `in` results and atomic counters lie. */
static size_t spare;
static int partner, leader;

static void swap(const void *mine, void *other, size_t len)
{
	EXPECT(write(partner, mine, len) == (ssize_t)len);
	/* Some providers send nothing unless they are polled. */
	while (recv(partner, other, 1, MSG_PEEK | MSG_DONTWAIT) < 0)
		poll_once(&me);
	EXPECT(recv(partner, other, len, MSG_WAITALL) == (ssize_t)len);
}

static void expect_one(size_t size, uint64_t tag)
{
	POST(&me, fi_trecv(me.ep, in, size, desc, FI_ADDR_UNSPEC, tag, 0, &contexts[0][tag % DEPTH]));
}

/* Returns how many completions it leaves to wait for. */
static int send_one(size_t size, uint64_t tag)
{
	if (size <= me.info->tx_attr->inject_size) {
		POST(&me, fi_tinject(me.ep, out, size, peer, tag));
		return 0;
	}
	POST(&me, fi_tsend(me.ep, out, size, desc, peer, tag, &contexts[1][tag % DEPTH]));
	return 1;
}

static inline void ping_pong(size_t size)
{
	expect_one(size, 0);
	if (!leader)
		await(&me, &me.received, 1);
	await(&me, &me.done, send_one(size, 0));
	if (leader)
		await(&me, &me.received, 1);
}

static void find_partner(char ***argv)
{
	struct addrinfo hints = { .ai_socktype = SOCK_STREAM, .ai_family = AF_INET, .ai_flags = AI_PASSIVE }, *place;
	int pair[2], on = 1, cpu = 0;
	cpu_set_t allowed;

	if (!strcmp(**argv, "--listen")) {
		EXPECT(!getaddrinfo(NULL, (*argv)[1], &hints, &place));
		pair[0] = socket(AF_INET, SOCK_STREAM, 0);
		setsockopt(pair[0], SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
		EXPECT(!bind(pair[0], place->ai_addr, place->ai_addrlen) && !listen(pair[0], 1));
		partner = accept(pair[0], NULL, NULL);
		close(pair[0]);
		*argv += 2;
	} else if (!strcmp(**argv, "--connect")) {
		EXPECT(!getaddrinfo((*argv)[1], (*argv)[2], &hints, &place));
		while (partner = socket(AF_INET, SOCK_STREAM, 0), connect(partner, place->ai_addr, place->ai_addrlen)) {
			close(partner);
			usleep(100000);
		}
		leader = 1;
		*argv += 3;
	} else {
		EXPECT(!socketpair(AF_UNIX, SOCK_STREAM, 0, pair) && !sched_getaffinity(0, sizeof(allowed), &allowed));
		leader = fork() != 0;
		partner = pair[leader];
		close(pair[!leader]);
		/* The first two allowed cores, one each. */
		for (int skip = leader && CPU_COUNT(&allowed) > 1; !CPU_ISSET(cpu, &allowed) || skip--;)
			cpu++;
		CPU_ZERO(&allowed);
		CPU_SET(cpu, &allowed);
		sched_setaffinity(0, sizeof(allowed), &allowed);
	}
}

/* Opens the endpoint, with room for messages of up to `longest` bytes. */
static void meet(uint64_t caps, size_t longest)
{
	struct card mine = { 0 };
	struct fid_mr *mr;
	size_t len;

	open_side(&me, caps);
	len = (longest + 4095) / 4096 * 4096;
	out = aligned_alloc(4096, 3 * len);
	in = memset(out + len, 0, 2 * len);
	spare = len;
	mr = region(&me, out, 3 * len);
	desc = fi_mr_desc(mr);
	memcpy(mine.name, me.name, NAME_LEN);
	mine.addr = me.info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uint64_t)in : len;
	mine.key = fi_mr_key(mr);
	swap(&mine, &theirs, sizeof(mine));
	insert(&me, leader ? mine.name : theirs.name);
	insert(&me, leader ? theirs.name : mine.name);
	peer = leader;
}

/* Returns the exit status. */
static int part(void)
{
	char none = 0;

	fflush(stdout);
	swap(&none, &none, 1);
	fi_close(&me.ep->fid);
	return leader && wait(&partner) > 0 && partner != 0;
}
