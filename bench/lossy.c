/*
 * lossy [--listen PORT | --connect HOST PORT] TRIPS INTERFACE
 *
 * Makes 8-byte round trips by datagram. For each it prints the seconds, and how many packets the interface's queueing
 * discipline dropped meanwhile. It needs FI_WEFT_MAX_CONNS=1 and FI_WEFT_IMITATE=busy, so that a first pair of endpoints
 * keeps the only connection.
 */
#include "pair.h"

#include <linux/pkt_sched.h>
#include <linux/rtnetlink.h>
#include <net/if.h>

#define LONG (64 << 10)

/* As `tc -statistics qdisc` would tell, which takes many round trips to start. */
static unsigned drops(int netlink, int interface)
{
	struct { struct nlmsghdr head; struct tcmsg qdisc; char attributes[4096]; } message = {
		.head = { NLMSG_LENGTH(sizeof(struct tcmsg)), RTM_GETQDISC, NLM_F_REQUEST | NLM_F_ECHO, 0, 0 },
		.qdisc = { .tcm_ifindex = interface, .tcm_parent = TC_H_ROOT },
	};
	struct rtattr *attribute = TCA_RTA(&message.qdisc);

	EXPECT(write(netlink, &message, message.head.nlmsg_len) > 0 && read(netlink, &message, sizeof(message)) > 0);
	EXPECT(message.head.nlmsg_type == RTM_NEWQDISC);
	for (int left = TCA_PAYLOAD(&message.head); attribute->rta_type != TCA_STATS; attribute = RTA_NEXT(attribute, left))
		EXPECT(RTA_OK(attribute, left));
	return ((struct tc_stats *)RTA_DATA(attribute))->drops;
}

static void round_trip(size_t size, uint64_t number)
{
	memcpy(out, &number, sizeof(number));
	ping_pong(size);
	EXPECT(!memcmp(in, &number, sizeof(number)));
}

int main(int argc, char **argv)
{
	EXPECT(argc > 1);
	argv++;
	find_partner(&argv);
	alarm(600);
	meet(FI_TAGGED, LONG);
	/* A message this long waits for the connection. */
	round_trip(LONG, 0);
	meet(FI_TAGGED, 8);

	int netlink = socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE), interface = if_nametoindex(argv[1]);
	unsigned after = leader ? drops(netlink, interface) : 0;

	for (long trip = 1; trip <= atol(*argv); trip++) {
		unsigned before = after;
		double seconds = now();

		round_trip(8, trip);
		seconds = now() - seconds;
		if (leader) {
			after = drops(netlink, interface);
			printf("%g %u\n", seconds, after - before);
		}
	}
	return part();
}
