/* Other ways to name a peer: user ids, text, and sources that only tagged receives heed. */
#include "harness.h"

#define TAGGED_DIRECTED_RECV (1ull << 45)

static void open_with(struct fi_info *hints, uint64_t av_flags)
{
	struct fi_info *info;
	OK(fi_getinfo(API, NULL, NULL, 0, hints, &info));
	EQUAL(info->caps & hints->caps, hints->caps);
	open_domain_as(&net, info, (struct fi_av_attr){ .flags = av_flags }, (struct fi_cq_attr){ .format = FI_CQ_FORMAT_TAGGED });
	net.ep = open_endpoint(&net);
}

/* Passes a short and a long message each way, which must both show that source. */
static void expect_source(fi_addr_t peer, fi_addr_t source)
{
	static char in[100000];
	EACH(i, 2) {
		struct op send = { 0 }, receive = { 0 };
		size_t len = i ? sizeof in : 8;
		POST(fi_trecv(net.ep, in, len, NULL, ANY, 1, 0, &receive));
		POST(fi_tsend(net.ep, pattern(len, source), len, NULL, peer, 1, &send));
		FINISH(&send);
		FINISH(&receive);
		VERIFY(in, len, source);
		EQUAL(receive.source, source);
	}
	barrier();
}

CASE(source_is_the_user_id_that_was_inserted)
{
	char names[2][NAME_ROOM];
	open_with(hints_for((struct wants){ .caps = FI_SOURCE | FI_AV_USER_ID }), 0);
	name_of(net.ep, names[rank]);
	gather(names[rank], NAME_ROOM, names);
	EQUAL(insert(&net, names[rank]), 0);
	fi_addr_t peer = 0xfeed00000001;
	EQUAL(fi_av_insert(net.av, names[!rank], 1, &peer, FI_AV_USER_ID, NULL), 1);
	EQUAL(peer, 1);
	barrier();
	expect_source(peer, 0xfeed00000001);
	OK(fi_av_remove(net.av, &peer, 1, 0));
	peer = insert(&net, names[!rank]);
	barrier();
	expect_source(peer, 1);
}

/* fi_av_set_user_id, which came with libfabric 1.20. */
static int set_user_id(fi_addr_t address, fi_addr_t id)
{
	typedef int (*call)(struct fid_av *, fi_addr_t, fi_addr_t, uint64_t);
	COMPARE(net.av->ops->size, >=, 11 * sizeof(call));
	return ((call *)net.av->ops)[10](net.av, address, id, 0);
}

CASE(source_is_the_user_id_that_was_set, .except = QUICK_GUEST)
{
	open_with(hints_for((struct wants){ .caps = FI_SOURCE | FI_AV_USER_ID }), FI_AV_USER_ID);
	introduce(net.ep, peers);
	expect_source(peers[!rank], FI_ADDR_NOTAVAIL);
	EACH(i, 2) {
		OK(set_user_id(peers[!rank], 77 + i));
		barrier();
		expect_source(peers[!rank], 77 + i);
	}
	EQUAL(set_user_id(5, 1), -FI_EINVAL);
	EQUAL(fi_av_insert(net.av, (char[NAME_ROOM]){ 0 }, 1, &(fi_addr_t){ 1 }, FI_AV_USER_ID, NULL), -FI_EINVAL);
}

CASE(source_is_named_in_text)
{
	struct fi_info *hints = hints_for((struct wants){ .caps = FI_SOURCE });
	char names[2][NAME_ROOM], packed[2 * NAME_ROOM], found[NAME_ROOM];
	size_t len = sizeof found;
	fi_addr_t again[3];
	hints->addr_format = FI_ADDR_STR;
	open_with(hints, 0);
	EQUAL(net.info->addr_format, FI_ADDR_STR);
	name_of(net.ep, names[rank]);
	gather(names[rank], NAME_ROOM, names);
	CHECK(!strncmp(names[rank], "weft://", 7));
	const char *list[] = { names[!rank], names[rank], "weft://10.0.0.1:1/1/not-hex" };
	EQUAL(fi_av_insert(net.av, list, 3, again, 0, NULL), 2);
	CHECK(again[0] == 0 && again[1] == 1 && again[2] == FI_ADDR_NOTAVAIL);
	OK(fi_av_lookup(net.av, 0, found, &len));
	CHECK(!strcmp(found, names[!rank]) && len == strlen(found) + 1);
	barrier();
	expect_source(0, 0);
	strcpy(stpcpy(packed, names[rank]) + 1, names[!rank]);
	EQUAL(fi_av_insert(net.av, packed, 2, again, 0, NULL), 2);
	EACH(i, 2) {
		send_checked(i ? insert_service(names[!rank], NULL) : again[1], 100, i);
		receive_checked(ANY, 100, i);
	}
	barrier();
}

CASE(source_is_heeded_only_by_tagged_receives, .except = QUICK_GUEST)
{
	struct fi_info *hints = hints_for((struct wants){ .caps = TAGGED_DIRECTED_RECV });
	struct op tagged = { 0 };
	char data[100];
	hints->caps &= ~FI_DIRECTED_RECV;
	open_with(hints, 0);
	introduce(net.ep, peers);
	POST(fi_trecv(net.ep, NULL, 0, NULL, peers[rank], 1, 0, &tagged));
	send_checked(peers[!rank], 100, 1);
	RUN(fi_send(net.ep, pattern(sizeof data, 2), sizeof data, NULL, peers[!rank], &op));
	RUN(fi_recv(net.ep, data, sizeof data, NULL, peers[rank], &op));
	VERIFY(data, sizeof data, 2);
	CHECK(!tagged.done);
	receive_checked(peers[!rank], 100, 1);
}
