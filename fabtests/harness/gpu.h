/* Device memory for cases: the stand-in's, or with WEFT_TEST_GPU set, that of the first real GPU. */
#pragma once
#include "harness.h"
#include "stand_in.h"

extern struct cuda cuda;
extern struct stand_in *stand_in; /* NULL on a real GPU */
void load_cuda(void);		  /* before the domain is opened */

/* A buffer of either kind. Under FI_MR_HMEM, one on the device has a region. */
struct buffer {
	char *at;
	size_t len;
	bool is_device;
	struct fid_mr *mr;
	void *desc;
};
struct buffer make_buffer(bool is_device, size_t len);
/* Gives it a region that peers can use, as its dmabuf if `flags` say so. */
struct remote_buffer open_buffer(struct buffer *buffer, uint64_t flags);
void free_buffer(struct buffer buffer);
void put_bytes(struct buffer buffer, size_t at, const void *from, size_t len);
void *get_bytes(struct buffer buffer, size_t at, size_t len); /* valid until the next call */
void put_pattern(struct buffer buffer, size_t at, size_t len, uint64_t seed);
#define HOLDS(buffer, at, len, seed) VERIFY(get_bytes(buffer, at, len), len, seed)

/* From libfabric 1.18 and 1.20. */
enum { CUDA_API_PERMITTED = 10 };
#define MR_DMABUF (1ull << 40)
