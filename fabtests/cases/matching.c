/* Which receive a message meets: tags, sources, probes, cancelling and floods. */
#include "harness.h"

CASE(match_tags_and_order, .also = NO_DATAGRAMS)
{
	const uint64_t tags[] = { 0x10, 0x21, 0x11, 1ul << 63, 0x10, 0x22 };
	const struct { uint64_t tag, ignore, message; } receives[] = {
		{ 0x20, 0xf, 1 }, { 0x11, 0, 2 }, { 0, ~0ul, 0 }, { 0, 0x10, 4 }, { 1ul << 63, 0, 3 }, { 0x2f, 0xf, 5 },
	};
	JOIN();
	EACH(unexpected, 2) {
		struct op ops[COUNT(tags)] = { 0 };
		uint64_t got[COUNT(tags)];
		EACH(step, 2) {
			EACH(i, COUNT(tags))
				if (rank == 0 && step != unexpected)
					POST(fi_tinject(net.ep, &i, 8, peers[1], tags[i]));
				else if (rank == 1 && step == unexpected)
					POST(fi_trecv(net.ep, &got[i], 8, NULL, ANY, receives[i].tag, receives[i].ignore, &ops[i]));
			idle(0.05);
			barrier();
		}
		EACH(i, rank ? COUNT(tags) : 0) {
			FINISH(&ops[i]);
			EQUAL(got[i], receives[i].message);
			EQUAL(ops[i].entry.tag, tags[got[i]]);
		}
	}
}

CASE(match_sources, .ranks = 4, .also = NO_DATAGRAMS | CAP_1)
{
	JOIN(.caps = FI_SOURCE);
	uint64_t value = rank;
	EACH(i, rank ? 2 : 0)
		RUN(fi_send(net.ep, &value, 8, NULL, peers[0], &op));
	EACH(i, rank ? 0 : 6) {
		struct op op = { 0 };
		POST(fi_recv(net.ep, &value, 8, NULL, i < 3 ? peers[3 - i] : ANY, &op));
		FINISH(&op);
		CHECK(value > 0 && value < 4 && (i >= 3 || value == 3 - i));
		EQUAL(op.source, peers[value]);
	}
}

static int probe(struct op *op, uint64_t tag, uint64_t flags, void *buffer, size_t len)
{
	struct iovec part = { buffer, len };
	POST(fi_trecvmsg(net.ep, &(struct fi_msg_tagged){ &part, NULL, buffer != NULL, ANY, tag, 0, op, 0 }, flags));
	return outcome(op);
}

CASE(match_peek_claim_discard, .also = NO_DATAGRAMS)
{
	JOIN();
	EACH(large, 2) {
		size_t len = large ? 200000 : 50;
		struct op op = { 0 }, claim = { 0 }, sends[4] = { 0 };
		if (rank == 0) {
			EACH(tag, 4)
				POST(fi_tsenddata(net.ep, pattern(len, tag), len, NULL, 40 + tag, peers[1], tag, &sends[tag]));
			EACH(tag, 4)
				FINISH(&sends[tag]);
		} else {
			void *data = malloc(len);
			while (probe(&op, 3, FI_PEEK, NULL, 0))
				EQUAL(op.error, FI_ENOMSG);
			CHECK(op.entry.len == len && op.entry.tag == 3 && op.entry.data == 43);
			OK(probe(&claim, 0, FI_PEEK | FI_CLAIM, NULL, 0));
			EQUAL(probe(&op, 0, FI_PEEK, NULL, 0), FI_ENOMSG);
			OK(probe(&op, 1, FI_PEEK | FI_DISCARD, NULL, 0));
			OK(probe(&op, 2, FI_PEEK | FI_CLAIM, NULL, 0));
			OK(probe(&op, 2, FI_CLAIM | FI_DISCARD, NULL, 0));
			OK(probe(&claim, 0, FI_CLAIM, data, len));
			VERIFY(data, len, 0);
			receive_checked(ANY, len, 3);
			EACH(tag, 4)
				EQUAL(probe(&op, tag, FI_PEEK, NULL, 0), FI_ENOMSG);
		}
		barrier();
	}
}

CASE(match_cancel, .also = NO_DATAGRAMS)
{
	struct op tagged = { 0 }, untagged = { 0 };
	uint64_t untouched = 0;
	JOIN();
	POST(fi_trecv(net.ep, &untouched, 8, NULL, ANY, 5, 0, &tagged));
	POST(fi_recv(net.ep, &untouched, 8, NULL, peers[!rank], &untagged));
	OK(fi_cancel(&net.ep->fid, &tagged));
	OK(fi_cancel(&net.ep->fid, &untagged));
	EQUAL(outcome(&tagged), FI_ECANCELED);
	EQUAL(outcome(&untagged), FI_ECANCELED);
	OK(fi_cancel(&net.ep->fid, &tagged));
	barrier();
	send_checked(peers[!rank], 8, 5);
	receive_checked(ANY, 8, 5);
	EQUAL(untouched, 0);
}

CASE(match_flood_is_cheap, .seconds = 120)
{
	size_t count = place == VERBS ? 100000 : 1000000;
	JOIN();
	warm_up();
	long before = status_kib("RssAnon");
	barrier();
	if (rank == 0) {
		EACH(i, count)
			POST(fi_tinject(net.ep, &i, 8, peers[1], 1));
		send_checked(peers[1], 8, 2);
		return;
	}
	receive_checked(ANY, 8, 2);
	COMPARE((status_kib("RssAnon") - before) * KIB / count, <=, 128);
	EACH(i, count) {
		uint64_t value;
		RUN(fi_trecv(net.ep, &value, 8, NULL, ANY, 1, 0, &op));
		EQUAL(value, i);
	}
}
