/* What real cards do and soft-RoCE does not, under the strict layer's profiles. */
#include "harness.h"
#include "strict.h"
#include <linux/capability.h>
#include <sys/resource.h>

#define AS(profile_and_settings) .on = VERBS, .needs = RXE, .env = "WEFT_STRICT=" profile_and_settings

static void without_rdma_cm(void)
{
	JOIN();
	all_to_all(2);
	COMPARE(card_usage.queue_pairs, >, 0);
	EQUAL(card_usage.cm_calls + card_usage.path_queries, 0);
}
VARIANT(card_on_roce_connects_without_rdma_cm, without_rdma_cm, AS("mlx5-roce FI_WEFT_DATAGRAMS=0"), .ranks = 12, .cap = 2,
	.after = evicted, .seconds = 120, .except = QUICK_GUEST)
VARIANT(card_on_infiniband_connects_without_rdma_cm, without_rdma_cm, AS("mlx5-ib FI_WEFT_DATAGRAMS=0"), .ranks = 12, .cap = 2,
	.after = evicted, .seconds = 120)

CASE(card_makes_nothing_for_an_eviction, AS("mlx5-roce FI_WEFT_DATAGRAMS=0 FI_WEFT_POLICY=lru"), .ranks = 4, .cap = 2, .seconds = 120)
{
	enum { EVICTIONS = 1000 };
	JOIN();
	long registered = card_usage.registrations;
	EACH(i, EVICTIONS + 20) {
		if (rank == 0)
			send_checked(peers[1 + i % 3], 100, i);
		else if (i % 3 == (size_t)rank - 1)
			receive_checked(ANY, 100, i);
	}
	barrier();
	COMPARE(card_usage.queue_pairs, <=, 2 + RESERVE);
	COMPARE(card_usage.registrations - registered, <=, 2 + RESERVE);
	close_port(&net);
	if (rank == 0)
		COMPARE(own_counter(NULL, "connections_evicted"), >=, EVICTIONS);
}

/* Requests cross while queue pairs are being made, so connections close before they have theirs. */
CASE(card_that_is_slow_has_a_slot_for_each_queue_pair, AS("mlx5-roce FI_WEFT_DATAGRAMS=0"), .ranks = 12, .also = THREAD_SAFE)
{
	JOIN();
	card_faults.slows_creations = true;
	barrier();
	all_to_all(1);
	barrier();
	close_port(&net);
	COMPARE(card_usage.peak_alive, >, 1);
	COMPARE(card_usage.peak_alive, <=, own_counter(NULL, "peak_conns"));
}

CASE(card_pins_its_queues_within_8_mib, AS("mlx5-roce"), .ranks = 10, .cap = 8, .after = used_datagrams, .seconds = 120)
{
	OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 8 * MIB, 8 * MIB }));
	give_up(CAP_IPC_LOCK);
	JOIN();
	all_to_all(2);
	barrier();
	close_port(&net);
	EQUAL(own_counter(NULL, "max_conns"), 8);
	COMPARE(own_counter(NULL, "peak_pinned_bytes"), >=, card_usage.peak_pinned);
	COMPARE(own_counter(NULL, "peak_pinned_bytes"), <=, card_usage.peak_pinned + 256 * KIB);
	if (getenv("WEFT_TEST_VERBOSE"))
		printf("  %ld KiB pinned\n", card_usage.peak_pinned / 1024);
}

/* By datagram at first, and then by connection. */
static void both_ways(void)
{
	JOIN();
	checked_mix(3);
	warm_up();
	checked_mix(9);
	EQUAL(card_usage.dropped, 0);
}

static void used_both_ways(void)
{
	used_datagrams();
	COMPARE(carried("verbs"), >, 0);
}

CASE(card_gets_a_full_pkey_a_global_header_and_the_service_level, AS("mlx5-ib,grh FI_WEFT_SERVICE_LEVEL=9"), .after = used_both_ways)
{
	both_ways();
	EQUAL(card_usage.levels, 1 << 9);
}

CASE(card_gets_the_class_that_rdma_cm_would_give, AS("mlx5-roce"), .after = used_both_ways)
{
	const char *port = "/sys/kernel/config/rdma_cm/rxe0";
	if (rank == 0)
		shell("mount -t configfs none /sys/kernel/config && mkdir %s && echo 106 >%s/ports/1/default_roce_tos", port, port);
	barrier();
	both_ways();
	if (rank == 0)
		shell("echo 0 >%s/ports/1/default_roce_tos && rmdir %s && umount /sys/kernel/config", port, port);
	EACH(class, COUNT(card_usage.classes))
		EQUAL(card_usage.classes[class], class == 106);
}

CASE(card_has_buffers_for_a_gather_and_spreads_its_interrupts, AS("mlx5-roce"), .after = used_both_ways)
{
	both_ways();
	COMPARE(card_usage.most_receives, >=, 1024);
	own(&open_endpoint(&net)->fid);
	EQUAL(__builtin_popcount(card_usage.vectors), 2);
}

CASE(card_keeps_its_inline_size_after_a_shortage, AS("mlx5-roce FI_WEFT_DATAGRAMS=0"))
{
	card_faults.creations = 1;
	both_ways();
	own(&net.ep->fid);
	net.ep = open_endpoint(&net);
	introduce(net.ep, peers);
	warm_up();
	EQUAL(card_faults.creations, 0);
	EQUAL(card_usage.inline_size, 256);
}

CASE(card_of_erdma_gets_immediate_data, AS("erdma"))
{
	both_ways();
	COMPARE(card_usage.immediates, >, 0);
}

static void after_failed_sends(void)
{
	join_by_datagram((struct wants){ 0 });
	EACH(turn, 3) {
		card_faults.datagram_sends = 1;
		checked_mix(2);
		EQUAL(card_faults.datagram_sends, 0);
	}
	OK(fi_close(&net.ep->fid));
	net.ep = NULL;
	EQUAL(own_counter("datagram", "atomics"), 6);
}
VARIANT(card_sends_datagrams_again_after_an_error, after_failed_sends, AS("mlx5-ib"))
VARIANT(card_of_efa_sends_again_after_an_error, after_failed_sends, AS("efa"))

enum { MORE_THAN_SLOTS = 70 }; /* of a queue pair's sends, so that none may stay taken */
static void after_failed_posts(volatile int *fault, int count)
{
	join_by_datagram((struct wants){ 0 });
	checked_mix(1);
	COMPARE(card_usage.longest_chain, >=, 3);
	*fault = count;
	EACH(turn, 100)
		(rank ? receive_checked : send_checked)(peers[!rank], 60 * KIB, turn);
	barrier();
	close_port(&net);
	if (rank == 0) {
		EQUAL(*fault, 0);
		COMPARE(own_counter("datagram", "bytes_sent"), >=, 100 * 60 * KIB);
	}
}

CASE(card_gets_datagrams_in_chains_and_may_refuse_part_of_one, AS("mlx5-roce"))
{
	after_failed_posts(&card_faults.chains, MORE_THAN_SLOTS);
}

CASE(card_may_keep_datagrams_whose_doorbell_has_failed, AS("mlx5-roce"))
{
	after_failed_posts(&card_faults.doorbells, MORE_THAN_SLOTS);
}

CASE(card_that_tells_of_no_drain_is_reset_all_the_same, AS("mlx5-roce"))
{
	card_faults.hides_drains = true;
	after_failed_posts(&card_faults.doorbells, 3);
}

CASE(card_of_efa_gets_its_own_receives_again_after_a_reset, AS("efa"))
{
	after_failed_posts(&card_faults.doorbells, 3);
}

VARIANT(card_of_efa_works_without_srd, both_ways, AS("efa,no-srd"), .after = used_datagrams)

CASE(card_orders_writes_to_regions_alone_and_gives_each_new_addresses, AS("mlx5-roce FI_WEFT_DATAGRAMS=0"))
{
	static char memory[2][256 * KIB];
	struct remote_buffer remotes[2];
	JOIN();
	RUN(rank ? fi_recv(net.ep, memory[0], sizeof *memory, NULL, ANY, &op) :
		   fi_send(net.ep, fill(memory[0], sizeof *memory, 9), sizeof *memory, NULL, peers[1], &op));
	VERIFY(memory[0], sizeof *memory, 9);
	char *target = memory[1] + 64 * KIB;
	EACH(turn, 3) {
		struct fid_mr *mr;
		struct remote_buffer mine = region(target, 64 * KIB, FI_REMOTE_WRITE, &mr);
		struct iovec data = { fill(memory[0], 64 * KIB, turn), 64 * KIB };
		gather(&mine, sizeof mine, remotes);
		struct fi_rma_iov to = { 0, data.iov_len, remotes[!rank].key };
		RUN(fi_writemsg(net.ep, &(struct fi_msg_rma){ &data, NULL, 1, peers[!rank], &to, 1, &op, 0 }, FI_DELIVERY_COMPLETE));
		barrier();
		VERIFY(target, data.iov_len, turn);
		EQUAL(access_at(target) & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_RELAXED_ORDERING), IBV_ACCESS_REMOTE_WRITE);
		OK(fi_close(&mr->fid));
	}
	int access = access_at(memory[0] + 200 * KIB);
	CHECK(access != -1 && access & IBV_ACCESS_RELAXED_ORDERING);
	EQUAL(card_usage.reused_addresses, 0);
}

CASE(card_with_slow_reads_is_written_to, AS("mlx5-roce FI_WEFT_DATAGRAMS=0 FI_WEFT_RENDEZVOUS=write"))
{
	JOIN();
	EACH(turn, 4)
		(turn % 2 == (size_t)rank ? send_checked : receive_checked)(peers[!rank], 3 * MIB, turn);
	COMPARE(card_usage.bytes_written, >=, 6 * MIB);
	COMPARE(card_usage.bytes_read, <, 100);
}

/* Rank 0 loses its only device, and the pair goes on by tcp. */
static void lose_device(int event)
{
	capture_errors();
	both_ways();
	if (rank == 0 && event >= 0)
		raise_event(event);
	card_faults.polls = rank == 0 && event < 0;
	idle(0.1);
	barrier();
	checked_mix(9);
	EQUAL(errors_with("rxe0 port 1 has failed"), rank == 0);
}
#define LOSING AS("mlx5-roce FI_WEFT_LINKS=verbs,tcp"), .links = "verbs tcp"
CASE(card_is_given_up_after_a_fatal_event, LOSING) { lose_device(IBV_EVENT_DEVICE_FATAL); }
CASE(card_is_given_up_after_a_cq_error, LOSING) { lose_device(IBV_EVENT_CQ_ERR); }
CASE(card_is_given_up_after_an_srq_error, LOSING) { lose_device(IBV_EVENT_SRQ_ERR); }
CASE(card_is_given_up_after_a_negative_poll, LOSING) { lose_device(-1); }

CASE(card_goes_on_after_fatal_queue_pairs_and_tells_of_a_new_lid, AS("mlx5-ib"), .after = used_both_ways)
{
	capture_errors();
	both_ways();
	if (rank == 0)
		raise_event(IBV_EVENT_QP_FATAL);
	checked_mix(9);
	raise_event(IBV_EVENT_LID_CHANGE);
	while (!errors_with("from LID 1 to 2"))
		idle(0.01);
}

/* Under a low limit the endpoints share one receive queue, and the strict layer checks how each leaves it. */
CASE(card_drains_a_queue_pair_that_shares_its_receives, AS("mlx5-roce"), .after = used_datagrams)
{
	OK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 16 * MIB, 16 * MIB }));
	give_up(CAP_IPC_LOCK);
	JOIN();
	long pinned = card_usage.pinned;
	EACH(turn, 3) {
		struct fid_ep *ep = open_endpoint(&net);
		COMPARE(card_usage.pinned, <, pinned + 2 * MIB);
		RUN(fi_tsend(ep, pattern(100, turn), 100, NULL, peers[!rank], turn, &op));
		receive_checked(ANY, 100, turn);
		OK(fi_close(&ep->fid));
	}
}

/* Through rdma_cm. No fault may move the pair to tcp, or be taken for a death. */
#define BY_CM(profile) AS(profile " FI_WEFT_LINKS=verbs,tcp FI_WEFT_RDMA_CM=yes")
static void connect_despite(volatile int *fault, int at)
{
	JOIN();
	*fault = rank == at ? 4 : 0;
	barrier();
	(rank ? receive_checked : send_checked)(peers[!rank], 1000, 1);
	EQUAL(*fault, 0);
}
CASE(card_stays_on_verbs_after_resolution_errors, BY_CM("mlx5-ib")) { connect_despite(&card_faults.resolutions, 0); }
CASE(card_takes_no_full_backlog_for_a_death, BY_CM("irdma")) { connect_despite(&card_faults.requests, 1); }

CASE(card_listens_again_after_a_failover, BY_CM("mlx5-roce"))
{
	JOIN();
	card_faults.moves_listeners = rank == 1;
	barrier();
	(rank ? receive_checked : send_checked)(peers[!rank], 1000, 1);
	CHECK(!card_faults.moves_listeners);
}

CASE(card_that_waits_in_a_connect_freezes_no_rank, AS("irdma FI_WEFT_TIMEOUT=1"), .ranks = 3)
{
	struct op held = { 0 };
	capture_errors();
	JOIN();
	warm_up();
	card_faults.holds_dials = true;
	if (rank == 0) {
		POST(fi_tsend(net.ep, NULL, 0, NULL, peers[2], 1, &held));
		EQUAL(outcome(&held), FI_ETIMEDOUT);
	}
	barrier();
	warm_up();
	card_faults.holds_dials = false;
}
