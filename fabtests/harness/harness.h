/* What every black-box case uses. Cases see only libfabric's public interface. */
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_collective.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <rdma/fi_trigger.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define EACH(index, count) for (size_t index = 0; index < (size_t)(count); index++)
#define KIB 1024ul
#define MIB (KIB * KIB)
#define API FI_VERSION(1, 17)
#define ANY FI_ADDR_UNSPEC
enum { MAX_RANKS = 16, NAME_ROOM = 256 };
enum { RESERVE = 4 }; /* queue pairs that a process may hold beyond its cap */

/* runner.c: a case is a function that each of its ranks runs in a process of its own. */
enum place { SHM = 1, TCP = 2, VERBS = 4, TWO_GUESTS = 8 };
/* Guests are slow, so their runs take a case as NAME:mpi only, and few cases are repeated. */
enum also {
	THREAD_SAFE = 1,  /* in a guest, as NAME:safe too; the full size does that for every case */
	NO_DATAGRAMS = 2, /* again with FI_WEFT_DATAGRAMS=0 */
	CAP_1 = 4,	  /* again with FI_WEFT_MAX_CONNS=1 */
	DEVICES = 8,	  /* again on soft-iWARP, and under each profile of the strict layer */
};
/* What a case needs of an RDMA device, or of CUDA. */
enum needs {
	UD = 1,
	RC = 2,
	RXE = 4, /* soft-RoCE as it is, since the case counts on its ways or picks a profile itself */
	STAND_IN = 8, /* and not a real GPU */
};
enum except {
	QUICK_GUEST = 1, /* in a guest, only at the full size */
	LIBFABRIC_2 = 2, /* not again on the newer libfabric */
};
struct test {
	const char *name;
	void (*run)(void);
	int ranks;	    /* 2 unless given */
	int seconds;	    /* the deadline: 60 unless given */
	int on;		    /* places where it runs: every single-host link unless given */
	enum also also;	    /* further runs of scripts/test that take it */
	enum except except; /* usual runs that leave it out */
	enum needs needs;
	const char *env;    /* NAME=VALUE words */
	int cap;	    /* FI_WEFT_MAX_CONNS, which the kernel's count is held against */
	const char *links;  /* the links that must carry its traffic, if not the run's; "" for none */
	unsigned victims;   /* a bit for each rank that is to die of SIGKILL */
	void (*after)(void); /* checks the counters once all ranks have exited */
};
void add_test(const struct test *test);
#define VARIANT(id, function, ...)                                                          \
	static const struct test test_##id = { .name = #id, .run = function, __VA_ARGS__ }; \
	__attribute__((constructor)) static void add_##id(void) { add_test(&test_##id); }
#define CASE(id, ...)                       \
	static void run_##id(void);         \
	VARIANT(id, run_##id, __VA_ARGS__) \
	static void run_##id(void)

extern int rank, ranks;
extern enum place place;
extern bool full_size;
extern bool as_mpi; /* each case runs twice; this time with FI_THREAD_DOMAIN and fi_cq_read, as MPI does */
extern double patience; /* stretches every deadline */
extern char folder[]; /* removed after the case */
extern const char *current_case;
#define SIZED(quick, full) (full_size ? (full) : (quick))

_Noreturn void fail(const char *file, int line, const char *format, ...) __attribute__((format(printf, 3, 4)));
#define FAIL(...) fail(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s is false", #condition))
#define COMPARE(left, operator, right)                                                 \
	do {                                                                           \
		long long left_ = (left), right_ = (right);                            \
		if (!(left_ operator right_))                                          \
			FAIL("%s is %lld, not %s %lld", #left, left_, #operator, right_); \
	} while (0)
#define EQUAL(left, right) COMPARE(left, ==, right)
#define OK(call) EQUAL(call, 0)
double now(void);
pid_t spawn(void); /* forks a child that cannot outlive its parent */

/* board.c: how ranks talk without libfabric. A rank that waits here makes no libfabric call. */
enum { TOPICS = 16 };
void open_board(void);
void tell(int topic, const void *data, size_t len);
void hear(int from, int topic, void *data, size_t len);
bool has_told(int from, int topic); /* on one host */
void gather(const void *mine, size_t len, void *all);
void barrier(void);
void excuse(int absent); /* later barriers do not wait for that rank */
void await_death(int of); /* and excuses it */
pid_t *pid_of(int of);

/* evidence.c: what weft's reports and the kernel say. */
long counter(const char *link, const char *field); /* summed over closed endpoints; link may be NULL */
long own_counter(const char *link, const char *field);
long carried(const char *link);
bool is_iwarp(void); /* real or imitated */
bool device_has(enum needs all);
bool uses_datagrams(void);
void used_datagrams(void); /* if the device and the settings have them, and otherwise none */
void evicted(void); /* some connection was */
long rdma_packets(const char *device); /* a pattern */
long rdma_objects(const char *kind, const char *having, long per_rank[MAX_RANKS]);
long status_kib(const char *field);
long descriptors(void);
void give_up(int capability);
void shell(const char *format, ...) __attribute__((format(printf, 1, 2)));
void capture_errors(void);
int errors_with(const char *text);

/* port.c: an endpoint with all that it needs. */
struct op {
	struct fi_triggered_context2 context;
	int done, error;
	size_t overflow;
	fi_addr_t source;
	struct fi_cq_tagged_entry entry;
};
struct wants {
	uint64_t caps, bind_flags;
	bool provider_keys, counters, disabled;
	bool describes;		     /* FI_MR_HMEM */
	bool manual;		     /* FI_PROGRESS_MANUAL */
	enum fi_threading threading; /* if several threads call at once */
	enum fi_cq_format format;
	enum fi_wait_obj wait;
	enum fi_av_type av_type;
	size_t contexts;
	const char *node, *service; /* where to listen; a service means socket addresses */
	const char *auth_key;
	uint64_t order; /* msg_order */
};
enum { SENT, RECEIVED, WRITTEN, READ, REMOTELY_WRITTEN, REMOTELY_READ, COUNTERS };
struct port {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_ep *ep;
	struct fid_cntr *counters[COUNTERS];
	struct fid *owned[64];
	size_t owned_count;
};
/* The start of an endpoint's name, as docs/wire-protocol.md gives it. */
struct name {
	uint32_t head;
	uint16_t port, tcp_port;
	uint64_t incarnation;
	uint32_t host, ip;
	uint32_t first_port : 8, datagram_qp : 24; /* if the address is IPv4, and the port is not one of rdma_cm */
	char rest[NAME_ROOM - 32];
};
struct remote_buffer {
	uint64_t address, key;
};
extern struct port net;
extern fi_addr_t peers[MAX_RANKS];
extern struct op notices[256]; /* completions with no context */
extern size_t notice_count;

struct fi_info *hints_for(struct wants wants);
void open_domain(struct port *port, struct wants wants);
void open_domain_as(struct port *port, struct fi_info *info, struct fi_av_attr av, struct fi_cq_attr cq); /* takes `info` */
void open_port(struct port *port, struct wants wants);
void close_port(struct port *port);
struct fid_ep *open_endpoint(struct port *port);
struct fid_cntr *open_counter(void);
void own(struct fid *fid); /* closed with net, last first */
void name_of(struct fid_ep *ep, char name[NAME_ROOM]);
fi_addr_t insert(struct port *port, const char *name);
fi_addr_t insert_service(const char *node, const char *service);
void introduce(struct fid_ep *ep, fi_addr_t *addresses);
void join(struct wants wants);
#define JOIN(...) join((struct wants){ __VA_ARGS__ })
struct remote_buffer region(void *memory, size_t len, uint64_t access, struct fid_mr **mr);
void expose(void *memory, size_t len, struct remote_buffer *all);

void progress(void);
int outcome(struct op *op); /* waits, and gives 0 or the positive error */
#define FINISH(op) OK(outcome(op))
#define POST(call)                                     \
	do {                                           \
		ssize_t posted_;                       \
		while ((posted_ = (call)) == -FI_EAGAIN) \
			progress();                    \
		if (posted_)                           \
			FAIL("%s gives %zd", #call, posted_); \
	} while (0)
/* Posts a call whose context is `&op`, and waits for it to end with that error. */
#define ENDS(error, call)                   \
	do {                                \
		struct op op = { 0 };       \
		POST(call);                 \
		EQUAL(outcome(&op), error); \
	} while (0)
#define RUN(call) ENDS(0, call)
int outcome_within(double seconds, struct op *op); /* fails the case if it takes longer */
void idle(double seconds); /* keeps polling */

/* Data that differs for every seed and offset. */
void *fill(void *buffer, size_t len, uint64_t seed);
void *pattern(size_t len, uint64_t seed);
void verify(const char *file, int line, const void *buffer, size_t len, uint64_t seed);
#define VERIFY(buffer, len, seed) verify(__FILE__, __LINE__, buffer, len, seed)
void send_checked(fi_addr_t to, size_t len, uint64_t tag);
void receive_checked(fi_addr_t from, size_t len, uint64_t tag);
void warm_up(void); /* enough traffic between ranks 0 and 1 to earn a connection */

/* traffic.c: workloads that several topics share. */
void all_to_all(size_t rounds);
void checked_mix(size_t rounds);
/* Joins at a cap of 1, connects ranks 0 and 1, then gives net another endpoint, which never gets a slot. */
void join_by_datagram(struct wants wants);
/* In a rank's own network namespace: gives the interface `wire` an address, and has weft use it. */
void raise_wire(void);
