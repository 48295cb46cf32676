/* Two guests whose ports differ in their addresses, speeds and kinds. */
#include "harness.h"
#include "strict.h"

static void readdress(const char *first)
{
	shell("ip -4 address flush dev rail0 && ip -4 address flush dev rail1 && %s", first);
}

static void restore_addresses(void)
{
	readdress("for n in 0 1; do ip address add 198.18.$n.$((GUEST_ID + 1))/24 dev rail$n; done");
	used_datagrams();
	COMPARE(counter("verbs", "direct_bytes"), >, 0);
}

static void work(void)
{
	checked_mix(3);
	warm_up();
	checked_mix(9);
}

static void put_a_dead_end_first(void)
{
	readdress("ip address add 198.19.$GUEST_ID.1/24 dev rail0 && ip address add $GUEST_ADDR/24 dev rail0");
	barrier();
}

CASE(port_whose_first_address_has_no_route, .on = TWO_GUESTS, .env = "FI_WEFT_DEVICES=rxe0", .after = restore_addresses)
{
	put_a_dead_end_first();
	JOIN();
	work();
}

CASE(port_serves_at_its_second_address, .on = TWO_GUESTS, .env = "FI_WEFT_DEVICES=rxe0", .after = restore_addresses)
{
	put_a_dead_end_first();
	open_port(&net, (struct wants){ .service = "7481" });
	barrier();
	peers[!rank] = insert_service(getenv("GUEST_PEER"), "7481");
	work();
}

CASE(port_with_no_ipv4_address, .on = TWO_GUESTS, .after = restore_addresses)
{
	readdress("true");
	barrier();
	JOIN();
	work();
}

static void restore_rdma_cm(void)
{
	OK(rename("/dev/infiniband/hidden", "/dev/infiniband/rdma_cm"));
	COMPARE(counter("verbs", "direct_bytes"), >, 0);
}

CASE(port_without_rdma_cm, .on = TWO_GUESTS, .after = restore_rdma_cm)
{
	OK(rename("/dev/infiniband/rdma_cm", "/dev/infiniband/hidden"));
	JOIN();
	work();
}

static void avoid(const char *device)
{
	long before = rdma_packets(device);
	JOIN();
	work();
	EACH(turn, 2)
		(turn == (size_t)rank ? send_checked : receive_checked)(peers[!rank], 2 * MIB, turn);
	EQUAL(rdma_packets(device), before);
}
CASE(port_that_is_slow_and_first_is_left_out, .on = TWO_GUESTS, .env = "WEFT_STRICT=mlx5-roce,slow:rxe0") { avoid("rxe0"); }
CASE(port_that_is_slow_and_second_is_left_out, .on = TWO_GUESTS, .env = "WEFT_STRICT=mlx5-roce,slow:rxe1") { avoid("rxe1"); }

CASE(port_of_iwarp_sets_no_rules_for_another, .on = TWO_GUESTS, .env = "WEFT_STRICT=mlx5-ib,irdma:rxe0")
{
	avoid("rxe0");
	COMPARE(card_usage.immediates, >, 0);
}

/* Guest 1 has only the subnet that comes second on guest 0. */
CASE(port_that_meets_the_peer_carries_its_datagrams, .on = TWO_GUESTS, .env = "WEFT_STRICT=mlx5-ib", .after = used_datagrams)
{
	if (rank == 1)
		setenv("FI_WEFT_DEVICES", "rxe1", 1);
	avoid("rxe0");
	EQUAL(card_usage.dropped, 0);
}

/* An acknowledgement from one card orders nothing on another. */
CASE(ports_each_flush_their_stripes_before_a_fence, .on = TWO_GUESTS, .env = "WEFT_STRICT=mlx5-roce FI_WEFT_DATAGRAMS=0")
{
	static char memory[4 * MIB];
	struct remote_buffer remotes[2];
	long before[] = { rdma_packets("rxe0"), rdma_packets("rxe1") };
	JOIN(.caps = FI_FENCE);
	expose(memory, sizeof memory, remotes);
	EACH(turn, 3) {
		struct op write = { 0 };
		if (rank == 0) {
			POST(fi_write(net.ep, fill(memory, sizeof memory, turn), sizeof memory, NULL, peers[1], 0, remotes[1].key, &write));
			RUN(fi_sendmsg(net.ep, &(struct fi_msg){ NULL, NULL, 0, peers[1], &op, 0 }, FI_FENCE));
			FINISH(&write);
			EQUAL(turn ? unflushed_queue_pairs() : 0, 0);
		} else {
			RUN(fi_recv(net.ep, NULL, 0, NULL, ANY, &op));
			VERIFY(memory, sizeof memory, turn);
		}
		barrier();
	}
	if (rank == 0)
		CHECK(rdma_packets("rxe0") > before[0] + 64 && rdma_packets("rxe1") > before[1] + 64);
}

CASE(port_that_a_domain_is_named_after_carries_everything, .on = TWO_GUESTS)
{
	struct fi_info *hints = hints_for((struct wants){ 0 }), *info;
	OK(fi_getinfo(API, NULL, NULL, 0, hints, &info));
	CHECK(!strcmp(info->domain_attr->name, "rxe0+rxe1") && !info->nic);
	CHECK(!strcmp(info->next->nic->device_attr->name, "rxe0") && !info->next->next->next);
	long before = rdma_packets("rxe0");
	open_domain_as(&net, fi_dupinfo(info->next->next), (struct fi_av_attr){ 0 }, (struct fi_cq_attr){ .format = FI_CQ_FORMAT_TAGGED });
	CHECK(!strcmp(net.info->domain_attr->name, "rxe1"));
	introduce(net.ep = open_endpoint(&net), peers);
	work();
	EACH(turn, 4)
		(turn % 2 == (size_t)rank ? send_checked : receive_checked)(peers[!rank], 2 * MIB, turn);
	EQUAL(rdma_packets("rxe0"), before);
}

/* The rails are in different subnets, and MPI libraries give each rank any of the entries. */
CASE(port_domains_of_different_devices_reach_each_other, .on = TWO_GUESTS)
{
	struct fi_info *hints = hints_for((struct wants){ 0 }), *info;
	hints->domain_attr->name = strdup(rank ? "rxe1" : "rxe0");
	OK(fi_getinfo(API, NULL, NULL, 0, hints, &info));
	CHECK(!info->next);
	open_domain_as(&net, info, (struct fi_av_attr){ 0 }, (struct fi_cq_attr){ .format = FI_CQ_FORMAT_TAGGED });
	introduce(net.ep = open_endpoint(&net), peers);
	work();
}
