/*
 * A stand-in for CUDA's driver, libcuda.so.1. Its pointers fault when they are touched, it hands out addresses again,
 * its copies end late, and it wants a current context. It aborts a process that breaks one of the driver's rules.
 */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The symbol `stand_in`. */
struct stand_in {
	/* What this process has asked for. */
	long calls, pinned_bytes, imports, open_imports;
	/* How it behaves. */
	int copies_until_failure; /* the asynchronous copy that brings this to 0 fails */
	bool refuses_imports, has_dmabuf;
	bool has_pools;		 /* new memory belongs to no context and has no IPC handle, as cuMemAllocAsync's */
	bool is_stalled;	 /* only a copy that is waited for ends */
	double bytes_per_second; /* of each stream, or 0 for no limit */
	bool moves_only_edges;	 /* of long asynchronous copies, which then take no CPU, like a GPU's */
	/* Where the bytes at a device address are kept, or NULL. */
	char *(*bytes_at)(uint64_t address);
};

/* The driver's calls that the tests use themselves. */
struct cuda {
	int (*init)(unsigned), (*retain)(void **context, int device), (*push)(void *context), (*pop)(void **context);
	int (*allocate)(void **pointer, size_t len), (*free)(void *pointer);
	int (*put)(void *to, const void *from, size_t len), (*get)(void *to, const void *from, size_t len);
	int (*copy)(void *to, const void *from, size_t len), (*synchronize)(void), (*pin)(void *memory, size_t len, unsigned flags);
	int (*dmabuf)(int *fd, void *pointer, size_t len, int type, uint64_t flags);
};
#define CUDA_NAMES                                                                                                     \
	{ "cuInit", "cuDevicePrimaryCtxRetain", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuMemAlloc_v2", "cuMemFree_v2", \
	  "cuMemcpyHtoD_v2", "cuMemcpyDtoH_v2", "cuMemcpyDtoD_v2", "cuCtxSynchronize", "cuMemHostRegister_v2",                \
	  "cuMemGetHandleForAddressRange" }
