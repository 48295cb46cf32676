/* Atomics against C's own arithmetic, and against each other. */
#include "harness.h"
#include <complex.h>

enum { ELEMENTS = 6 };
/* Operand, comparand and target: below, equal and above, with zeros and negatives. */
static const int samples[3][ELEMENTS] = { { 3, 0, -7, 5, 0, 11 }, { 2, 9, 4, -6, 0, 1 }, { 2, 4, 9, 0, 0, -3 } };

/* Each gives fi_atomic(3)'s new value of target t, for operand o and comparand c. */
#define ANY_TYPE                              \
	case FI_SUM: t = t + o; break;        \
	case FI_PROD: t = t * o; break;       \
	case FI_LOR: t = t || o; break;       \
	case FI_LAND: t = t && o; break;      \
	case FI_LXOR: t = !t != !o; break;    \
	case FI_ATOMIC_READ: break;           \
	case FI_ATOMIC_WRITE: t = o; break;   \
	case FI_CSWAP: t = c == t ? o : t; break; \
	case FI_CSWAP_NE: t = c != t ? o : t; break;
#define ORDERED                                      \
	ANY_TYPE                                     \
	case FI_MIN: t = o < t ? o : t; break;       \
	case FI_MAX: t = o > t ? o : t; break;       \
	case FI_CSWAP_LE: t = c <= t ? o : t; break; \
	case FI_CSWAP_LT: t = c < t ? o : t; break;  \
	case FI_CSWAP_GE: t = c >= t ? o : t; break; \
	case FI_CSWAP_GT: t = c > t ? o : t; break;
#define INTEGER                        \
	ORDERED                        \
	case FI_BOR: t |= o; break;    \
	case FI_BAND: t &= o; break;   \
	case FI_BXOR: t ^= o; break;   \
	case FI_MSWAP: t = (o & c) | (t & ~c); break;

#define TYPES(X)                                                                                                  \
	X(FI_INT8, int8_t, INTEGER, 1) X(FI_UINT8, uint8_t, INTEGER, 21) X(FI_INT16, int16_t, INTEGER, 13)        \
	X(FI_UINT16, uint16_t, INTEGER, 1) X(FI_INT32, int32_t, INTEGER, 1001) X(FI_UINT32, uint32_t, INTEGER, 70001u) \
	X(FI_INT64, int64_t, INTEGER, 70001l) X(FI_UINT64, uint64_t, INTEGER, 0x100000001ul)                      \
	X(FI_INT128, __int128, INTEGER, (__int128)0x100000001) X(FI_UINT128, unsigned __int128, INTEGER, ((unsigned __int128)1 << 70 | 1)) \
	X(FI_FLOAT, float, ORDERED, 0.25f) X(FI_DOUBLE, double, ORDERED, 0.1) X(FI_LONG_DOUBLE, long double, ORDERED, 0.1L) \
	X(FI_FLOAT_COMPLEX, float complex, ANY_TYPE, (0.5f + 2 * I)) X(FI_DOUBLE_COMPLEX, double complex, ANY_TYPE, (1.5 - I)) \
	X(FI_LONG_DOUBLE_COMPLEX, long double complex, ANY_TYPE, (0.25L + 3 * I))

enum form { BASE, FETCH, COMPARING };
static struct remote_buffer remotes[MAX_RANKS];

static bool is_offered(enum form form, enum fi_datatype type, enum fi_op op, size_t size)
{
	size_t most = 0;
	struct fi_atomic_attr attr;
	int valid = (form == BASE ? fi_atomicvalid : form == FETCH ? fi_fetch_atomicvalid : fi_compare_atomicvalid)(net.ep, type, op, &most);
	EQUAL(fi_query_atomic(net.domain, type, op, &attr, form == BASE ? 0 : form == FETCH ? FI_FETCH_ATOMIC : FI_COMPARE_ATOMIC), valid);
	CHECK(valid || (most >= ELEMENTS && attr.count == most && attr.size == size));
	return !valid;
}

static void apply(enum form form, enum fi_datatype type, enum fi_op kind, size_t size, void *operands, void *comparands, void *target, void *old)
{
	uint64_t at = remotes[1].address, key = remotes[1].key;
	RUN(fi_write(net.ep, target, ELEMENTS * size, NULL, peers[1], at, key, &op));
	RUN(form == BASE  ? fi_atomic(net.ep, operands, ELEMENTS, NULL, peers[1], at, key, type, kind, &op) :
	    form == FETCH ? fi_fetch_atomic(net.ep, operands, ELEMENTS, NULL, old, NULL, peers[1], at, key, type, kind, &op) :
			    fi_compare_atomic(net.ep, operands, ELEMENTS, NULL, comparands, NULL, old, NULL, peers[1], at, key, type, kind, &op));
	RUN(fi_read(net.ep, target, ELEMENTS * size, NULL, peers[1], at, key, &op));
}

#define CHECKER(name, type, cases, scale)                                                                  \
	static void check_##name(enum form form, enum fi_op op)                                            \
	{                                                                                                  \
		type values[3][ELEMENTS], old[ELEMENTS] = { 0 }, wanted[ELEMENTS];                         \
		bool valid = form == COMPARING ? op >= FI_CSWAP : op < FI_CSWAP && (form == FETCH || op != FI_ATOMIC_READ); \
		EACH(i, ELEMENTS) {                                                                        \
			EACH(row, 3)                                                                       \
				values[row][i] = samples[row][i] * scale;                                  \
			type o = values[0][i], c = values[1][i], t = values[2][i];                         \
			switch (op) {                                                                      \
				cases                                                                      \
			default: valid = false;                                                            \
			}                                                                                  \
			wanted[i] = t;                                                                     \
		}                                                                                          \
		if (is_offered(form, name, op, sizeof(type)) != valid)                                     \
			FAIL("form %d of op %d on " #type " is wrongly %s", form, op, valid ? "refused" : "offered"); \
		if (valid)                                                                                 \
			apply(form, name, op, sizeof(type), values[0], values[1], values[2], old);         \
		EACH(i, valid ? ELEMENTS : 0)                                                              \
			if (values[2][i] != wanted[i] || (form != BASE && old[i] != (type)(samples[2][i] * scale))) \
				FAIL("form %d of op %d on " #type " is wrong at element %zu", form, op, i); \
	}
TYPES(CHECKER)

CASE(atomic_every_operation_and_type, .also = NO_DATAGRAMS)
{
	static long double complex memory[ELEMENTS];
	JOIN();
	expose(memory, sizeof memory, remotes);
#define CALL(name, ...) check_##name(form, op);
	EACH(form, rank ? 0 : 3) EACH(op, FI_MSWAP + 1) {
		TYPES(CALL)
	}
}

CASE(atomic_vectors_order_and_errors, .also = THREAD_SAFE | NO_DATAGRAMS | DEVICES)
{
	static uint32_t memory[4];
	JOIN(.provider_keys = true);
	expose(memory, sizeof memory, remotes);
	uint64_t at = remotes[1].address, key = remotes[1].key;
	uint32_t values[] = { 1, 2, 3, 4 }, old[4], wanted[4] = { 0 };
	struct fi_ioc parts[] = { { values, 1 }, { values + 1, 3 } }, results[] = { { old, 3 }, { old + 3, 1 } };
	if (rank == 1)
		return;
	/* Sums and products do not commute, so any reordering shows. */
	EACH(i, 200) {
		POST(fi_inject_atomic(net.ep, values, 4, peers[1], at, key, FI_UINT32, i % 2 ? FI_PROD : FI_SUM));
		EACH(j, 4)
			wanted[j] = i % 2 ? wanted[j] * values[j] : wanted[j] + values[j];
	}
	RUN(fi_atomicv(net.ep, parts, NULL, 2, peers[1], at, key, FI_UINT32, FI_BXOR, &op));
	EACH(bad_key, 2) {
		struct op op = { 0 };
		POST(fi_atomic(net.ep, values, 4, NULL, peers[1], at + (bad_key ? 0 : 4), key + bad_key, FI_UINT32, FI_SUM, &op));
		EQUAL(outcome(&op), bad_key ? EKEYREJECTED : FI_EACCES);
	}
	RUN(fi_fetch_atomicv(net.ep, parts, NULL, 2, results, NULL, 2, peers[1], at, key, FI_UINT32, FI_ATOMIC_WRITE, &op));
	EACH(j, 4)
		EQUAL(old[j], wanted[j] ^ values[j]);
	EQUAL(fi_atomic(net.ep, values, 1, NULL, peers[1], at, key, FI_FLOAT, FI_BOR, NULL), -FI_EOPNOTSUPP);
}

CASE(atomic_read_has_no_operands_and_counts_as_a_read)
{
	static uint64_t memory[2] = { 11, 22 };
	uint64_t got[2] = { 0 };
	struct fi_ioc ignored = { NULL, 77 }, result = { got, 2 };
	JOIN(.caps = FI_RMA_EVENT, .counters = true);
	expose(memory, sizeof memory, remotes);
	RUN(fi_fetch_atomicv(net.ep, &ignored, NULL, 1, &result, NULL, 1, peers[!rank], 0, remotes[!rank].key, FI_UINT64, FI_ATOMIC_READ, &op));
	CHECK(got[0] == 11 && got[1] == 22);
	OK(fi_cntr_wait(net.counters[REMOTELY_READ], 1, -1));
	CHECK(fi_cntr_read(net.counters[READ]) == 1 && !fi_cntr_read(net.counters[REMOTELY_WRITTEN]));
}

CASE(atomic_inject_size_is_true)
{
	enum { INJECT_ATOMIC_SIZE = 19 }; /* FI_OPT_INJECT_ATOMIC_SIZE, which 1.17's headers lack */
	static uint8_t memory[16 * KIB], data[16 * KIB];
	size_t most, len = sizeof most;
	JOIN();
	expose(memory, sizeof memory, remotes);
	OK(fi_getopt(&net.ep->fid, FI_OPT_ENDPOINT, INJECT_ATOMIC_SIZE, &most, &len));
	COMPARE(most, <, sizeof data);
	fill(data, most, rank);
	EQUAL(fi_inject_atomic(net.ep, data, most + 1, peers[!rank], 0, remotes[!rank].key, FI_UINT8, FI_SUM), -FI_EMSGSIZE);
	POST(fi_inject_atomic(net.ep, data, most, peers[!rank], 0, remotes[!rank].key, FI_UINT8, FI_SUM));
	RUN(fi_fetch_atomic(net.ep, NULL, most, NULL, data + most, NULL, peers[!rank], 0, remotes[!rank].key, FI_UINT8, FI_ATOMIC_READ, &op));
	VERIFY(data + most, most, rank);
}

/* Every rank draws tickets from rank 0, which then checks that no two are equal. */
static void draw_tickets(void)
{
	enum { WINDOW = 50, MOST = 10000 };
	static uint64_t next, tickets[MOST], all[8][MOST];
	static bool seen[8 * MOST];
	size_t count = SIZED(place == VERBS ? 1000 : MOST, MOST);
	uint64_t one = 1;
	JOIN();
	expose(&next, sizeof next, remotes);
	EACH(batch, count / WINDOW) {
		struct op ops[WINDOW] = { 0 };
		EACH(i, WINDOW)
			POST(fi_fetch_atomic(net.ep, &one, 1, NULL, &tickets[batch * WINDOW + i], NULL, peers[0], 0, remotes[0].key, FI_UINT64, FI_SUM, &ops[i]));
		EACH(i, WINDOW)
			FINISH(&ops[i]);
	}
	struct op send = { 0 };
	POST(fi_tsend(net.ep, tickets, count * 8, NULL, peers[0], rank, &send));
	EACH(from, rank ? 0 : ranks) {
		RUN(fi_trecv(net.ep, all[from], count * 8, NULL, ANY, from, 0, &op));
		EACH(i, count) {
			CHECK(all[from][i] < ranks * count && !seen[all[from][i]]);
			seen[all[from][i]] = true;
		}
	}
	FINISH(&send);
	EQUAL(next, rank ? 0 : ranks * count);
}
VARIANT(atomic_tickets, draw_tickets, .ranks = 8, .cap = 2, .seconds = 120)
VARIANT(atomic_tickets_evicting, draw_tickets, .ranks = 8, .cap = 2, .on = VERBS, .env = "FI_WEFT_DATAGRAMS=0", .seconds = 120)

CASE(atomic_tickets_on_mixed_links, .ranks = 8, .cap = 2, .on = VERBS, .links = "shm verbs", .seconds = 120)
{
	setenv("FI_WEFT_LINKS", rank % 2 ? "verbs" : "shm,verbs", 1);
	draw_tickets();
}
