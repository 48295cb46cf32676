/*
 * Devices, ports and paths. InfiniBand and EFA addresses are made from the port's IPv4 address, 198.18.RAIL.HOST: the
 * GUID ends in it, the LID is its low half, and each rail is a subnet.
 */
#include "card.h"
#include <search.h>

enum { VECTORS = 8, GID_TABLE = 32, IPV4_AT = 12, RAIL_AT = 14 };
/* Two limited members of the default partition cannot reach each other. */
static const uint16_t pkeys[] = { 0x7fff, 0x8001 };
int lid_offset;

/* librdmacm reads the type of the real device, so weft gets a copy. */
struct device {
	struct ibv_device copy, *real;
};

static enum fabric fabric_of(const struct ibv_context *context)
{
	return profile_of(context->device)->fabric;
}

WRAP(struct ibv_device **, ibv_get_device_list, (int *count))
{
	struct ibv_device **list = real_ibv_get_device_list(count);
	for (int i = 0; list && i < *count; i++) {
		struct device *device = malloc(sizeof *device);
		*device = (struct device){ *list[i], list[i] };
		if (profile_of(list[i])->fabric == IWARP)
			device->copy.transport_type = IBV_TRANSPORT_IWARP;
		list[i] = &device->copy;
	}
	return list;
}

WRAP(void, ibv_free_device_list, (struct ibv_device **list))
{
	for (struct ibv_device **at = list; *at; at++) {
		struct device *device = (struct device *)*at;
		*at = device->real;
		free(device);
	}
	real_ibv_free_device_list(list);
}

WRAP(struct ibv_context *, ibv_open_device, (struct ibv_device *device))
{
	struct ibv_context *context = real_ibv_open_device(((struct device *)device)->real);
	if (context) {
		context->num_comp_vectors = VECTORS;
		take_over_events(context);
		take_over_work(context);
	}
	return context;
}

WRAP(int, ibv_query_device, (struct ibv_context *context, struct ibv_device_attr *attr))
{
	int error = real_ibv_query_device(context, attr);
	attr->vendor_id = profile_of(context->device)->vendor;
	if (fabric_of(context) == IWARP || fabric_of(context) == EFA) {
		attr->max_srq = 0;
		attr->device_cap_flags &= ~IBV_DEVICE_MEM_WINDOW_TYPE_2B;
	}
	return error;
}

WRAP(int, ibv_query_gid, (struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid));

/* Returns its index. */
static int ipv4_gid(struct ibv_context *context, union ibv_gid *gid)
{
	for (int index = 0; index < GID_TABLE; index++)
		if (!real_ibv_query_gid(context, 1, index, gid) && !gid->global.subnet_prefix && gid->raw[IPV4_AT - 1] == 0xff)
			return index;
	broken_rule("this profile needs an IPv4 address on each rail");
}

static int wrap_ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
	if (fabric_of(context) == ROCE || fabric_of(context) == IWARP)
		return real_ibv_query_gid(context, port, index, gid);
	ipv4_gid(context, gid);
	gid->raw[0] = 0xfe, gid->raw[1] = 0x80;
	gid->raw[7] = fabric_of(context) == INFINIBAND ? gid->raw[RAIL_AT] : 0;
	return index ? -1 : 0;
}

WRAP(int, ibv_query_pkey, (struct ibv_context *context, uint8_t port, int index, __be16 *key))
{
	if (fabric_of(context) != INFINIBAND)
		return real_ibv_query_pkey(context, port, index, key);
	*key = htobe16(pkeys[index]);
	return 0;
}

WRAP(int, ibv_query_port, (struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr))
{
	enum { ONE_LANE = 1, FOUR_LANES = 2, EDR = 32, HDR = 64 };
	bool is_slow = has_option_for("slow", context->device);
	int error = real_ibv_query_port(context, port, attr);
	union ibv_gid gid;
	attr->active_width = is_slow ? ONE_LANE : FOUR_LANES;
	attr->active_speed = is_slow ? EDR : HDR;
	if (fabric_of(context) == EFA)
		attr->link_layer = IBV_LINK_LAYER_UNSPECIFIED;
	if (fabric_of(context) == INFINIBAND) {
		ipv4_gid(context, &gid);
		attr->link_layer = IBV_LINK_LAYER_INFINIBAND;
		attr->lid = (gid.raw[RAIL_AT] << 8 | gid.raw[RAIL_AT + 1]) + lid_offset;
		attr->pkey_tbl_len = sizeof pkeys / sizeof *pkeys;
		attr->flags = has_option("grh") ? IBV_QPF_GRH_REQUIRED : 0;
	}
	return error;
}

bool translate(struct ibv_context *context, struct ibv_ah_attr *path, int *error)
{
	enum fabric fabric = fabric_of(context);
	union ibv_gid own, to;
	LOCKED;
	*error = !path->is_global && (fabric != INFINIBAND || has_option("grh")) ? EINVAL : 0;
	card_usage.levels |= 1u << path->sl;
	card_usage.classes[path->grh.traffic_class] = true;
	if (fabric == ROCE)
		return true;
	int index = ipv4_gid(context, &own);
	bool arrives = true;
	to = own;
	if (fabric == EFA) {
		memcpy(to.raw + IPV4_AT, path->grh.dgid.raw + IPV4_AT, 4);
	} else {
		to.raw[RAIL_AT + 1] = path->dlid;
		arrives = path->dlid >> 8 == own.raw[RAIL_AT];
		if (path->is_global)
			arrives &= path->grh.dgid.raw[7] == own.raw[RAIL_AT] && !memcmp(path->grh.dgid.raw + IPV4_AT, to.raw + IPV4_AT, 4);
	}
	*path = (struct ibv_ah_attr){ { .dgid = to, .sgid_index = index, .hop_limit = 64 }, .is_global = 1, .port_num = 1 };
	return arrives;
}

/* The handles that lead nowhere. */
static void *dead_ends;

static int by_address(const void *one, const void *other)
{
	return (one > other) - (one < other);
}

bool is_deliverable(const struct ibv_ah *handle)
{
	return !tfind(handle, &dead_ends, by_address);
}

WRAP(struct ibv_ah *, ibv_create_ah, (struct ibv_pd *pd, struct ibv_ah_attr *asked))
{
	enum { NEIGHBOUR_TIME = 20000 };
	struct ibv_ah_attr path = *asked;
	int error = EOPNOTSUPP;
	bool arrives = fabric_of(pd->context) != IWARP && translate(pd->context, &path, &error);
	if (error)
		return errno = error, NULL;
	if (fabric_of(pd->context) == ROCE)
		usleep(NEIGHBOUR_TIME);
	struct ibv_ah *handle = real_ibv_create_ah(pd, &path);
	LOCKED;
	if (handle && !arrives)
		tsearch(handle, &dead_ends, by_address);
	return handle;
}

WRAP(int, ibv_destroy_ah, (struct ibv_ah *handle))
{
	LOCKED;
	tdelete(handle, &dead_ends, by_address);
	return real_ibv_destroy_ah(handle);
}
