/* Two guests with two rails, and what tc and ip can do to the cables. */
#include "harness.h"

CASE(network_mixes_shm_and_verbs, .ranks = 4, .on = TWO_GUESTS, .links = "shm verbs", .env = "FI_WEFT_LINKS=shm,verbs")
{
	JOIN();
	all_to_all(2);
}

static void mix_over_a_bad_cable(void)
{
	shell("tc qdisc replace dev rail0 root netem delay 1ms loss 5%% duplicate 5%% reorder 5%%");
	barrier();
	checked_mix(SIZED(30, 1000));
	shell("tc qdisc del dev rail0 root");
}

CASE(network_loses_packets, .on = TWO_GUESTS, .env = "FI_WEFT_DEVICES=rxe0", .after = used_datagrams, .seconds = 120)
{
	JOIN();
	mix_over_a_bad_cable();
}

CASE(network_loses_datagrams, .on = TWO_GUESTS, .env = "FI_WEFT_DEVICES=rxe0", .seconds = 120)
{
	const char *kinds[] = { "messages_sent", "writes", "reads", "atomics" };
	join_by_datagram((struct wants){ 0 });
	mix_over_a_bad_cable();
	/* The first report is this endpoint's alone. */
	OK(fi_close(&net.ep->fid));
	net.ep = NULL;
	EQUAL(carried("verbs"), 0);
	EACH(i, COUNT(kinds))
		EQUAL(own_counter("datagram", kinds[i]), SIZED(30, 1000));
	COMPARE(own_counter(NULL, "retransmissions"), >, 0);
}

static void rail_fails(int rail)
{
	enum { LEN = 16 * MIB };
	char *data = pattern(LEN, rank ? 9 : 0);
	struct op op = { 0 };
	JOIN();
	/* Slow enough that the transfer outlasts the commands below. */
	shell("for n in 0 1; do tc qdisc replace dev rail$n root tbf rate 24mbit burst 64k limit 8m; done");
	warm_up();
	POST(rank ? fi_trecv(net.ep, data, LEN, NULL, ANY, 0, 0, &op) : fi_tsend(net.ep, data, LEN, NULL, peers[1], 0, &op));
	idle(0.3);
	if (rank == 0) {
		shell("ip link set rail%d down", rail);
		progress();
		CHECK(!op.done);
		idle(2);
		shell("ip link set rail%d up", rail);
	}
	FINISH(&op);
	VERIFY(data, LEN, 0);
	shell("for n in 0 1; do tc qdisc del dev rail$n root; done");
	checked_mix(9);
}

CASE(network_loses_rail_0, .on = TWO_GUESTS) { rail_fails(0); }
CASE(network_loses_rail_1, .on = TWO_GUESTS) { rail_fails(1); }
