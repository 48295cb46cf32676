/*
 * star ROUNDS LINKS...
 *
 * A job with one message in flight at a time, as in a replay. In each round the hub asks each of its peers in turn to
 * echo a number. There is one peer for each LINKS, which is its FI_WEFT_LINKS.
 */
#include "../../../bench/fabric.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static struct side me;

static void meet(int line)
{
	char name[NAME_LEN];

	EXPECT(write(line, me.name, NAME_LEN) == NAME_LEN && read(line, name, NAME_LEN) == NAME_LEN);
	insert(&me, name);
}

static void send_number(fi_addr_t to, long number)
{
	POST(&me, fi_tinject(me.ep, &number, sizeof(number), to, 0));
}

static void expect_number(long expected)
{
	struct fi_context2 context;
	long number = -1;

	POST(&me, fi_trecv(me.ep, &number, sizeof(number), NULL, FI_ADDR_UNSPEC, 0, 0, &context));
	for (poll_once(&me); !me.received; poll_once(&me))
		usleep(200);
	me.received--;
	EXPECT(number == expected);
}

static int echo(int line, long rounds)
{
	char byte;

	prctl(PR_SET_PDEATHSIG, SIGKILL);
	open_side(&me, FI_TAGGED);
	meet(line);
	for (long round = 0; round < rounds; round++) {
		expect_number(round);
		send_number(0, ~round);
	}
	/* To leave early would free a slot at the hub. */
	EXPECT(read(line, &byte, 1) == 1);
	return fi_close(&me.ep->fid);
}

int main(int argc, char **argv)
{
	EXPECT(argc > 2);
	int rounds = atoi(argv[1]), peers = argc - 2, lines[peers][2], status = 0;

	alarm(120);
	for (int peer = 0; peer < peers; peer++) {
		MUST(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, lines[peer]));
		if (!MUST(fork())) {
			setenv("FI_WEFT_LINKS", argv[2 + peer], 1);
			return echo(lines[peer][1], rounds);
		}
	}
	open_side(&me, FI_TAGGED);
	for (int peer = 0; peer < peers; peer++)
		meet(lines[peer][0]);
	for (long round = 0; round < rounds; round++) {
		for (int peer = 0; peer < peers; peer++) {
			send_number(peer, round);
			expect_number(~round);
		}
	}
	MUST(fi_close(&me.ep->fid));
	for (int peer = 0; peer < peers; peer++)
		EXPECT(write(lines[peer][0], "", 1) == 1);
	while (!status && wait(&status) > 0)
		continue;
	return status != 0;
}
