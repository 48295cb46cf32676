/* fi_getinfo gives at least what was asked for, or no match. */
#include "harness.h"
#include <dlfcn.h>
#include <netinet/in.h>
#include <stddef.h>

#define FIELD(kind, name) { #name, offsetof(struct fi_info, kind##_attr), offsetof(struct fi_##kind##_attr, name) }
static const struct field {
	const char *name;
	size_t attr, at;
} sizes[] = {
	FIELD(tx, inject_size),		FIELD(tx, size),
	FIELD(tx, iov_limit),		FIELD(tx, rma_iov_limit),
	FIELD(rx, total_buffered_recv), FIELD(rx, size),
	FIELD(rx, iov_limit),		FIELD(ep, max_msg_size),
	FIELD(ep, max_order_raw_size),	FIELD(ep, max_order_war_size),
	FIELD(ep, max_order_waw_size),	FIELD(ep, tx_ctx_cnt),
	FIELD(ep, rx_ctx_cnt),		FIELD(ep, msg_prefix_size),
	FIELD(domain, mr_key_size),	FIELD(domain, cq_data_size),
	FIELD(domain, cq_cnt),		FIELD(domain, ep_cnt),
	FIELD(domain, tx_ctx_cnt),	FIELD(domain, rx_ctx_cnt),
	FIELD(domain, max_ep_tx_ctx),	FIELD(domain, max_ep_rx_ctx),
	FIELD(domain, max_ep_stx_ctx),	FIELD(domain, max_ep_srx_ctx),
	FIELD(domain, cntr_cnt),	FIELD(domain, mr_iov_limit),
	FIELD(domain, max_err_data),	FIELD(domain, mr_cnt),
	/* These came with libfabric 1.20 and 2.0. */
	{ "max_ep_auth_key", offsetof(struct fi_info, domain_attr), 192 },
	{ "max_group_id", offsetof(struct fi_info, domain_attr), 200 },
};

static size_t *field_of(struct fi_info *info, const struct field *field)
{
	return (size_t *)(*(char **)((char *)info + field->attr) + field->at);
}

static struct fi_info *plain_hints(void)
{
	struct fi_info *hints = hints_for((struct wants){ 0 });
	hints->caps = FI_MSG;
	return hints;
}

CASE(hints_for_sizes_are_met_or_refused, .ranks = 1, .links = "", .except = QUICK_GUEST)
{
	const size_t values[] = { 1, 4, 1000, 4096, 100000 };
	size_t known = COUNT(sizes) - (fi_version() < FI_VERSION(2, 0)) - (fi_version() < FI_VERSION(1, 20)), matches = 0;
	/* The version that this program is linked to may drop the later fields. */
	typeof(fi_getinfo) *newest_getinfo = dlsym(RTLD_DEFAULT, "fi_getinfo");
	EACH(i, known) EACH(j, COUNT(values)) {
		struct fi_info *hints = plain_hints(), *info = NULL;
		*field_of(hints, &sizes[i]) = values[j];
		int result = newest_getinfo(fi_version(), NULL, NULL, 0, hints, &info);
		if (result ? result != -FI_ENODATA : *field_of(info, &sizes[i]) < values[j])
			FAIL("%s of %zu gives %d and %zu", sizes[i].name, values[j], result, info ? *field_of(info, &sizes[i]) : 0);
		matches += !result;
		fi_freeinfo(info), fi_freeinfo(hints);
	}
	COMPARE(matches, >=, 99);
}

CASE(hints_for_one_side_are_met, .ranks = 1, .links = "self", .except = QUICK_GUEST)
{
	struct fi_info *hints = plain_hints();
	hints->tx_attr->caps = FI_TAGGED | FI_RMA | FI_WRITE | FI_FENCE;
	hints->rx_attr->caps = FI_TAGGED | FI_DIRECTED_RECV | FI_SOURCE;
	open_domain(&net, (struct wants){ 0 });
	OK(fi_getinfo(API, NULL, NULL, 0, hints, &net.info));
	EQUAL(hints->tx_attr->caps & ~(net.info->tx_attr->caps & net.info->caps), 0);
	EQUAL(hints->rx_attr->caps & ~(net.info->rx_attr->caps & net.info->caps), 0);
	net.ep = open_endpoint(&net);
	introduce(net.ep, peers);
	send_checked(peers[0], 100, 1);
	receive_checked(peers[0], 100, 1);
}

/* Returns the port of the source address. */
static int source_port(const char *node, const char *service, uint64_t flags, void *source, size_t len)
{
	struct fi_info *hints = hints_for((struct wants){ .service = "" }), *info;
	hints->src_addr = source, hints->src_addrlen = len;
	OK(fi_getinfo(API, node, service, flags, hints, &info));
	EQUAL(info->src_addrlen, sizeof(struct sockaddr_in));
	return ntohs(((struct sockaddr_in *)info->src_addr)->sin_port);
}

CASE(hints_with_addresses_as_programs_write_them, .ranks = 1, .links = "", .except = QUICK_GUEST)
{
	struct sockaddr_storage zeros = { 0 }, storage = { 0 }, rubbish;
	*(struct sockaddr_in *)&storage = (struct sockaddr_in){ AF_INET, htons(7479), { htonl(INADDR_LOOPBACK) } };
	EQUAL(source_port(NULL, NULL, 0, &storage, sizeof storage), 7479);
	EQUAL(source_port(NULL, NULL, 0, &zeros, sizeof(struct sockaddr_in)), 0);
	EQUAL(source_port(NULL, NULL, FI_SOURCE, &zeros, sizeof zeros), 0);
	EQUAL(source_port(NULL, "7480", FI_SOURCE, &zeros, sizeof(struct sockaddr_in)), 7480);
	EQUAL(source_port(NULL, "7480", FI_SOURCE, fill(&rubbish, sizeof rubbish, 1), sizeof rubbish), 7480);
	EQUAL(source_port("127.0.0.1", "", FI_SOURCE, NULL, 0), 0);
	EQUAL(source_port("", " 7481 ", FI_SOURCE, NULL, 0), 7481);
}

static struct fi_info *answer_to(struct fi_info *hints)
{
	struct fi_info *info;
	OK(fi_getinfo(API, NULL, NULL, 0, hints, &info));
	return info;
}

CASE(hints_get_an_entry_for_the_device, .ranks = 1, .on = VERBS, .links = "", .needs = RXE)
{
	setenv("FI_WEFT_LINKS", "verbs,tcp", 1);
	struct fi_info *all = answer_to(plain_hints()), *device = fi_dupinfo(all->next);
	CHECK(!strcmp(all->domain_attr->name, "rxe0+tcp") && !all->nic && !all->next->next);
	fi_freeinfo(all);
	CHECK(!strcmp(device->domain_attr->name, "rxe0") && !strcmp(device->nic->device_attr->name, "rxe0"));
	CHECK(strstr(device->nic->device_attr->driver, "rxe") && device->nic->bus_attr->bus_type != FI_BUS_PCI);
	CHECK(device->nic->link_attr->state == FI_LINK_UP && device->nic->link_attr->speed >= 1e9 && device->nic->link_attr->mtu == 9000);
	char *text = fi_tostr(device, FI_TYPE_INFO);
	CHECK(strstr(text, "fi_domain_attr") && strstr(text, "network_type: Ethernet"));
	fi_freeinfo(device);
	setenv("FI_WEFT_LIST_DEVICES", "No", 1);
	CHECK(!answer_to(plain_hints())->next);
	setenv("FI_WEFT_LINKS", "verbs", 1);
	all = answer_to(plain_hints());
	CHECK(!strcmp(all->domain_attr->name, "rxe0") && all->nic && !all->next);
}

CASE(hints_for_either_protocol_number_are_met, .ranks = 1, .links = "", .except = QUICK_GUEST)
{
	struct fi_info *hints = plain_hints(), *info;
	uint32_t usual = answer_to(hints)->ep_attr->protocol, numbers[] = { usual, 0x80776566 };
	COMPARE((int)usual, >, 0);
	EACH(i, 2) {
		hints->ep_attr->protocol = numbers[i];
		EQUAL(answer_to(hints)->ep_attr->protocol, numbers[i]);
	}
	hints->ep_attr->protocol = FI_PROTO_RXM;
	EQUAL(fi_getinfo(API, NULL, NULL, 0, hints, &info), -FI_ENODATA);
}

/* MPICH and Open MPI's one-sided component would turn on whatever they are shown. */
CASE(hints_show_contexts_and_orders_only_to_those_who_want_them, .ranks = 1, .links = "", .except = QUICK_GUEST)
{
	struct fi_info *hints = plain_hints(), *info;
	hints->caps = 0;
	info = answer_to(hints);
	CHECK(info->domain_attr->max_ep_tx_ctx == 1 && !(info->caps & (FI_NAMED_RX_CTX | FI_AV_USER_ID)));
	EQUAL(info->tx_attr->msg_order & (FI_ORDER_RAW | FI_ORDER_WAW | FI_ORDER_SAW | FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAW), 0);
	hints->caps = FI_RMA | FI_ATOMIC;
	EQUAL(answer_to(hints)->domain_attr->max_ep_tx_ctx, 1);
	hints->caps = FI_TAGGED | FI_DIRECTED_RECV;
	info = answer_to(hints);
	CHECK(info->domain_attr->max_ep_tx_ctx > 1 && !(info->caps & FI_NAMED_RX_CTX));
	hints->tx_attr->msg_order = FI_ORDER_WAR;
	EQUAL(fi_getinfo(API, NULL, NULL, 0, hints, &info), -FI_ENODATA);
}

CASE(hints_may_name_a_service, .ranks = 1, .links = "", .except = QUICK_GUEST)
{
	struct fi_info *info;
	EQUAL(source_port(NULL, " SSH ", FI_SOURCE, NULL, 0), 22);
	EQUAL(fi_getinfo(API, NULL, "no-such-service", FI_SOURCE, plain_hints(), &info), -FI_ENODATA);
	EQUAL(fi_getinfo(API, NULL, "65536", FI_SOURCE, plain_hints(), &info), -FI_ENODATA);
}
