/* Mistakes get libfabric's error codes, and leave the endpoint working. */
#include "harness.h"

CASE(input_bad_calls)
{
	static char data[MIB];
	struct iovec parts[64] = { { data, 8 } };
	struct fid_mr *mr, *twin;
	size_t len = 1;
	open_port(&net, (struct wants){ .disabled = true });
	EQUAL(fi_recv(net.ep, data, 8, NULL, ANY, NULL), -FI_EOPBADSTATE);
	OK(fi_enable(net.ep));
	introduce(net.ep, peers);
	fi_addr_t peer = peers[!rank], unknown = 999;
	EQUAL(fi_ep_bind(net.ep, &net.cq->fid, FI_RECV), -FI_EOPBADSTATE);
	EQUAL(fi_send(net.ep, data, 8, NULL, unknown, NULL), -FI_EINVAL);
	EQUAL(fi_send(net.ep, NULL, 8, NULL, peer, NULL), -FI_EINVAL);
	EQUAL(fi_inject(net.ep, data, net.info->tx_attr->inject_size + 1, peer), -FI_EMSGSIZE);
	EQUAL(fi_sendv(net.ep, parts, NULL, 17, peer, NULL), -FI_EINVAL);
	EQUAL(fi_sendmsg(net.ep, &(struct fi_msg){ parts, NULL, 1, peer, NULL, 0 }, FI_PEEK), -FI_EBADFLAGS);
	EQUAL(fi_trecvmsg(net.ep, &(struct fi_msg_tagged){ parts, NULL, 1, ANY, 0, 0, data, 0 }, FI_CLAIM), -FI_EINVAL);
	EQUAL(fi_sendmsg(net.ep, NULL, 0), -FI_EINVAL);
	EQUAL(fi_getname(&net.ep->fid, data, &len), -FI_ETOOSMALL);
	COMPARE(len, >, 1);
	EQUAL(fi_av_remove(net.av, &unknown, 1, 0), -FI_EINVAL);
	COMPARE(fi_av_insert(net.av, fill(data, NAME_ROOM, 1), 1, &unknown, 0, NULL), <=, 0);
	EQUAL(fi_cq_readerr(net.cq, &(struct fi_cq_err_entry){ 0 }, 0), -FI_EAGAIN);
	OK(fi_mr_reg(net.domain, data, 8, FI_REMOTE_READ, 0, 1, 0, &mr, NULL));
	EQUAL(fi_mr_reg(net.domain, data, 8, FI_REMOTE_READ, 0, 1, 0, &twin, NULL), -FI_ENOKEY);
	OK(fi_close(&mr->fid));
	send_checked(peer, 100, 1);
	receive_checked(peer, 100, 1);
}

CASE(input_objects_in_use)
{
	struct fid_ep *ep;
	JOIN(.counters = true);
	struct fid *busy[] = { &net.cq->fid, &net.av->fid, &net.counters[SENT]->fid, &net.domain->fid, &net.fabric->fid };
	EACH(i, COUNT(busy))
		EQUAL(fi_close(busy[i]), -FI_EBUSY);
	OK(fi_endpoint(net.domain, net.info, &ep, NULL));
	EQUAL(fi_enable(ep), -FI_ENOAV);
	OK(fi_ep_bind(ep, &net.av->fid, 0));
	EQUAL(fi_enable(ep), -FI_ENOCQ);
	OK(fi_close(&ep->fid));
	checked_mix(3);
}

CASE(input_receive_with_nowhere_to_complete)
{
	char data[8];
	open_domain(&net, (struct wants){ 0 });
	OK(fi_endpoint(net.domain, net.info, &net.ep, NULL) || fi_ep_bind(net.ep, &net.av->fid, 0));
	OK(fi_ep_bind(net.ep, &net.cq->fid, rank ? FI_RECV : FI_TRANSMIT) || fi_enable(net.ep));
	introduce(net.ep, peers);
	if (rank == 0) {
		EQUAL(fi_recv(net.ep, data, 8, NULL, ANY, NULL), -FI_ENOCQ);
		EQUAL(fi_trecv(net.ep, data, 8, NULL, ANY, 0, 0, NULL), -FI_ENOCQ);
	}
	(rank ? receive_checked : send_checked)(peers[!rank], 100, 1);
}

static int ask(struct fi_info *hints)
{
	struct fi_info *info = NULL;
	int result = fi_getinfo(API, NULL, NULL, 0, hints, &info);
	fi_freeinfo(info), fi_freeinfo(hints);
	return result;
}

CASE(input_unsupported_hints, .ranks = 1, .links = "")
{
	struct fi_info *connected = hints_for((struct wants){ 0 });
	connected->ep_attr->type = FI_EP_MSG;
	OK(ask(hints_for((struct wants){ 0 })));
	EQUAL(ask(connected), -FI_ENODATA);
	EQUAL(ask(hints_for((struct wants){ .caps = FI_MULTICAST })), -FI_ENODATA);
	EQUAL(ask(hints_for((struct wants){ .caps = FI_MULTICAST })), -FI_ENODATA);
}

CASE(input_bad_settings, .ranks = 1, .links = "")
{
	const char *bad[][2] = {
		{ "FI_WEFT_MAX_CONNS", "0" },  { "FI_WEFT_MAX_CONNS", "many" }, { "FI_WEFT_POLICY", "fifo" }, { "FI_WEFT_TIMEOUT", "-3" },
		{ "FI_WEFT_DATAGRAMS", "2" }, { "FI_WEFT_IFACE", "nosuch0" },  { "FI_WEFT_TCLASS", "256" },  { "FI_WEFT_LINKS", "ib" },
	};
	EACH(i, COUNT(bad)) {
		capture_errors();
		setenv(bad[i][0], bad[i][1], 1);
		EACH(repeat, 2)
			COMPARE(ask(hints_for((struct wants){ 0 })), <, 0);
		EQUAL(errors_with(bad[i][0]), 1);
		EQUAL(errors_with("it takes"), 1);
		unsetenv(bad[i][0]);
	}
}
