/* Every way to send and receive, as fi_msg(3) and fi_tagged(3) describe. */
#include "harness.h"

static const size_t sizes[] = { 0, 1, 7, 64, 255, 1000, 4096, 8191, 8192, 8193, 16385, 65536, 300001, 2 * MIB + 3 };
enum call { PLAIN, VECTOR, MESSAGE, DATA, MESSAGE_DATA, INJECT, INJECT_DATA, MESSAGE_INJECT, CALLS };
static const uint64_t TAG = 0xfedcba9876543210, CQ_DATA = 0x8877665544332211;

static void split(struct iovec parts[3], char *buffer, size_t len, size_t first)
{
	parts[0] = (struct iovec){ buffer, first };
	parts[1] = (struct iovec){ buffer + first, 0 };
	parts[2] = (struct iovec){ buffer + first, len - first };
}

static ssize_t send_by(enum call call, bool tagged, char *data, size_t len, struct op *op)
{
	struct iovec parts[3];
	fi_addr_t to = peers[1];
	uint64_t flags = call == MESSAGE_DATA ? FI_REMOTE_CQ_DATA : call == MESSAGE_INJECT ? FI_INJECT : 0;
	split(parts, data, len, len / 3);
	switch (call) {
	case PLAIN:
		return tagged ? fi_tsend(net.ep, data, len, NULL, to, TAG, op) : fi_send(net.ep, data, len, NULL, to, op);
	case VECTOR:
		return tagged ? fi_tsendv(net.ep, parts, NULL, 3, to, TAG, op) : fi_sendv(net.ep, parts, NULL, 3, to, op);
	case DATA:
		return tagged ? fi_tsenddata(net.ep, data, len, NULL, CQ_DATA, to, TAG, op) :
				fi_senddata(net.ep, data, len, NULL, CQ_DATA, to, op);
	case INJECT:
		return tagged ? fi_tinject(net.ep, data, len, to, TAG) : fi_inject(net.ep, data, len, to);
	case INJECT_DATA:
		return tagged ? fi_tinjectdata(net.ep, data, len, CQ_DATA, to, TAG) : fi_injectdata(net.ep, data, len, CQ_DATA, to);
	default:
		return tagged ? fi_tsendmsg(net.ep, &(struct fi_msg_tagged){ parts, NULL, 3, to, TAG, 0, op, CQ_DATA }, flags) :
				fi_sendmsg(net.ep, &(struct fi_msg){ parts, NULL, 3, to, op, CQ_DATA }, flags);
	}
}

static ssize_t receive_by(enum call call, bool tagged, char *data, size_t len, struct op *op)
{
	struct iovec parts[3];
	split(parts, data, len, len / 2);
	if (call == PLAIN)
		return tagged ? fi_trecv(net.ep, data, len, NULL, ANY, TAG, 0, op) : fi_recv(net.ep, data, len, NULL, ANY, op);
	if (call == VECTOR)
		return tagged ? fi_trecvv(net.ep, parts, NULL, 3, ANY, TAG, 0, op) : fi_recvv(net.ep, parts, NULL, 3, ANY, op);
	return tagged ? fi_trecvmsg(net.ep, &(struct fi_msg_tagged){ parts, NULL, 3, ANY, TAG, 0, op, 0 }, 0) :
			fi_recvmsg(net.ep, &(struct fi_msg){ parts, NULL, 3, ANY, op, 0 }, 0);
}

static void transfer(enum call call, bool tagged, size_t len, size_t turn)
{
	struct op op = { 0 };
	char *data = pattern(len, rank ? ~turn : turn);
	bool expected = turn % 2, has_data = call == DATA || call == MESSAGE_DATA || call == INJECT_DATA;
	data[len] = 'x';
	if (rank == expected)
		POST(rank ? receive_by(turn % 3, tagged, data, len, &op) : send_by(call, tagged, data, len, &op));
	barrier();
	if (rank != expected)
		POST(rank ? receive_by(turn % 3, tagged, data, len, &op) : send_by(call, tagged, data, len, &op));
	if (rank == 0 && call >= INJECT)
		memset(data, 0, len);
	if (rank == 1 || (call != INJECT && call != INJECT_DATA)) {
		FINISH(&op);
		EQUAL(op.entry.flags, (tagged ? FI_TAGGED : FI_MSG) | (rank ? FI_RECV | (has_data ? FI_REMOTE_CQ_DATA : 0) : FI_SEND));
	}
	if (rank == 1) {
		EQUAL(op.entry.len, len);
		CHECK((!tagged || op.entry.tag == TAG) && (!has_data || op.entry.data == CQ_DATA) && data[len] == 'x');
		VERIFY(data, len, turn);
	}
	free(data);
}

static void every_call(bool tagged)
{
	JOIN();
	EACH(call, CALLS) EACH(i, COUNT(sizes)) {
		size_t most = net.info->tx_attr->inject_size;
		transfer(call, tagged, call >= INJECT && sizes[i] > most ? most : sizes[i], call * (COUNT(sizes) + 1) + i);
	}
	EQUAL(notice_count, 0);
}

CASE(msg_untagged_calls, .also = NO_DATAGRAMS) { every_call(false); }
CASE(msg_tagged_calls, .also = THREAD_SAFE | NO_DATAGRAMS | CAP_1 | DEVICES) { every_call(true); }

CASE(msg_to_self, .ranks = 1, .links = "self", .also = NO_DATAGRAMS)
{
	JOIN();
	EACH(i, COUNT(sizes)) {
		struct op op = { 0 };
		void *data = pattern(sizes[i], i);
		POST(fi_tsend(net.ep, data, sizes[i], NULL, peers[0], i, &op));
		receive_checked(peers[0], sizes[i], i);
		FINISH(&op);
		free(data);
	}
}

/* Aliased pages keep the sender small, and a period of 3 MiB shows an offset that wraps at 4 GiB. */
CASE(msg_past_4_gib, .on = SHM, .seconds = 120)
{
	const size_t period = 3 * MIB, len = 1366 * period;
	JOIN();
	char *data = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	int file = memfd_create("period", 0);
	CHECK(data != MAP_FAILED && !ftruncate(file, 2 * period));
	/* The receiver's last period, which spans the 4 GiB mark, has pages of its own. */
	for (size_t at = 0; at < len; at += period)
		CHECK(mmap(data + at, period, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, at + period == len ? period : 0) != MAP_FAILED);
	if (rank == 0) {
		fill(data, period, 1), fill(data + len - period, period, 2);
		RUN(fi_tsend(net.ep, data, len, NULL, peers[1], 0, &op));
		return;
	}
	struct op op = { 0 };
	POST(fi_trecv(net.ep, data, len, NULL, ANY, 0, 0, &op));
	FINISH(&op);
	EQUAL(op.entry.len, len);
	VERIFY(data, period, 1);
	VERIFY(data + len - period, period, 2);
}

CASE(msg_truncation, .also = NO_DATAGRAMS | DEVICES)
{
	JOIN();
	EACH(i, COUNT(sizes)) EACH(eighths, sizes[i] ? 2 : 0) {
		size_t room = sizes[i] * eighths * 7 / 8;
		struct op op = { 0 };
		if (rank == 0) {
			send_checked(peers[1], sizes[i], i);
			continue;
		}
		char *data = calloc(1, sizes[i]);
		POST(fi_trecv(net.ep, data, room, NULL, ANY, i, 0, &op));
		EQUAL(outcome(&op), FI_ETRUNC);
		CHECK(op.entry.len == room && op.overflow == sizes[i] - room && op.entry.tag == i);
		VERIFY(data, room, i);
		for (size_t at = room; at < sizes[i]; at++)
			EQUAL(data[at], 0);
		free(data);
	}
}

CASE(msg_multi_receive, .also = NO_DATAGRAMS)
{
	enum { MESSAGES = 10, LEN = 30000 };
	JOIN(.caps = FI_MULTI_RECV);
	if (rank == 0) {
		EACH(i, 2 * MESSAGES)
			RUN(fi_send(net.ep, pattern(LEN - i, i), LEN - i, NULL, peers[1], &op));
		return;
	}
	size_t minimum = LEN, seen = 0;
	OK(fi_setopt(&net.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &minimum, sizeof minimum));
	EACH(round, 2) {
		struct iovec buffer = { malloc(MESSAGES * LEN + 500), MESSAGES * LEN + 500 };
		OK(fi_recvmsg(net.ep, &(struct fi_msg){ &buffer, NULL, 1, ANY, NULL, 0 }, FI_MULTI_RECV));
		for (notice_count = 0; !notice_count || !(notices[notice_count - 1].entry.flags & FI_MULTI_RECV);)
			progress();
		EACH(i, notice_count) {
			struct fi_cq_tagged_entry *entry = &notices[i].entry;
			FINISH(&notices[i]);
			if (!(entry->flags & FI_RECV) || !entry->len)
				continue;
			CHECK(entry->buf >= buffer.iov_base && entry->buf + entry->len <= buffer.iov_base + buffer.iov_len);
			VERIFY(entry->buf, entry->len, LEN - entry->len);
			seen |= 1ul << (LEN - entry->len);
		}
		EQUAL(seen, (1ul << (round + 1) * MESSAGES) - 1);
	}
}

CASE(msg_selective_completion, .also = NO_DATAGRAMS)
{
	JOIN(.bind_flags = FI_SELECTIVE_COMPLETION, .counters = true);
	struct op ops[4] = { 0 };
	struct iovec parts[4];
	EACH(i, 4) {
		parts[i] = (struct iovec){ pattern(100, rank ? 99 : i), 100 };
		struct fi_msg_tagged message = { &parts[i], NULL, 1, peers[!rank], 0, 0, &ops[i], 0 };
		POST((rank ? fi_trecvmsg : fi_tsendmsg)(net.ep, &message, (i % 2 ? FI_COMPLETION : 0) | (i < 3 ? FI_MORE : 0)));
	}
	OK(fi_cntr_wait(net.counters[rank ? RECEIVED : SENT], 4, -1));
	idle(0.05);
	EQUAL(fi_cntr_read(net.counters[rank ? RECEIVED : SENT]), 4);
	EACH(i, 4) {
		EQUAL(ops[i].done, i % 2);
		VERIFY(parts[i].iov_base, 100, i);
	}
}

CASE(msg_completion_levels, .also = NO_DATAGRAMS)
{
	const uint64_t levels[] = { FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE, FI_MATCH_COMPLETE };
	JOIN();
	EACH(i, COUNT(levels)) EACH(large, 2) {
		struct op op = { 0 };
		struct iovec data = { pattern(large ? 200000 : 8, i), large ? 200000 : 8 };
		if (rank == 0) {
			POST(fi_tsendmsg(net.ep, &(struct fi_msg_tagged){ &data, NULL, 1, peers[1], i, 0, &op, 0 }, levels[i]));
			idle(0.05);
			CHECK(levels[i] != FI_MATCH_COMPLETE || !op.done);
		}
		barrier();
		if (rank == 0)
			FINISH(&op);
		else
			receive_checked(ANY, data.iov_len, i);
	}
}

CASE(msg_queue_formats, .also = NO_DATAGRAMS)
{
	const size_t entry_sizes[] = { sizeof(struct fi_cq_entry), sizeof(struct fi_cq_msg_entry), sizeof(struct fi_cq_data_entry),
				       sizeof(struct fi_cq_tagged_entry) };
	EACH(i, COUNT(entry_sizes)) {
		struct fi_cq_tagged_entry entries[2];
		char *data = pattern(40, rank ? 99 : i);
		ssize_t count;
		JOIN(.format = FI_CQ_FORMAT_CONTEXT + i, .av_type = i % 2 ? FI_AV_MAP : FI_AV_TABLE);
		memset(entries, 0x55, sizeof entries);
		OK(rank ? fi_trecv(net.ep, data, 40, NULL, ANY, TAG, 0, data) : fi_tsenddata(net.ep, data, 40, NULL, CQ_DATA, peers[1], TAG, data));
		while ((count = fi_cq_read(net.cq, entries, 1)) == -FI_EAGAIN)
			;
		CHECK(count == 1 && entries[0].op_context == data && ((char *)entries)[entry_sizes[i]] == 0x55);
		CHECK(!rank || ((i < 1 || entries[0].len == 40) && (i < 2 || entries[0].data == CQ_DATA) && (i < 3 || entries[0].tag == TAG)));
		VERIFY(data, 40, i);
		barrier();
		close_port(&net);
	}
}

CASE(msg_receive_takes_flags_that_change_nothing, .also = NO_DATAGRAMS)
{
	const uint64_t flags[] = { FI_MORE, FI_REMOTE_CQ_DATA, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE };
	char data[100];
	struct iovec part = { data, sizeof data };
	JOIN();
	EACH(i, COUNT(flags)) {
		send_checked(peers[!rank], sizeof data, i);
		RUN(fi_trecvmsg(net.ep, &(struct fi_msg_tagged){ &part, NULL, 1, ANY, i, 0, &op, 0 }, flags[i]));
		VERIFY(data, sizeof data, i);
	}
}
