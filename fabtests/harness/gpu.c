#include "gpu.h"
#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>

struct cuda cuda;
struct stand_in *stand_in;
static void *context;

void load_cuda(void)
{
	char program[PATH_MAX] = "", path[PATH_MAX + 32] = "libcuda.so.1";
	const char *names[] = CUDA_NAMES;
	CHECK(readlink("/proc/self/exe", program, sizeof program - 1) > 0);
	if (!getenv("WEFT_TEST_GPU"))
		snprintf(path, sizeof path, "%s/cuda/libcuda.so.1", dirname(program));
	/* Whatever else this host has. */
	setenv("FI_WEFT_HMEM", "yes", 1);
	void *library = dlopen(path, RTLD_NOW | RTLD_GLOBAL);
	if (!library)
		FAIL("%s", dlerror());
	EACH(i, COUNT(names))
		CHECK(((void **)&cuda)[i] = dlsym(library, names[i]));
	stand_in = dlsym(library, "stand_in");
	OK(cuda.init(0) || cuda.retain(&context, 0));
}

/* The thread is left with no context, and the stand-in does not count the case's own calls. */
#define OWN(call)                                                                            \
	do {                                                                                 \
		OK(cuda.push(context) || (call) || cuda.synchronize() || cuda.pop(&context)); \
		if (stand_in)                                                                \
			__atomic_fetch_sub(&stand_in->calls, 4, __ATOMIC_RELAXED);           \
	} while (0)

struct buffer make_buffer(bool is_device, size_t len)
{
	struct buffer buffer = { .len = len, .is_device = is_device };
	if (is_device)
		OWN(cuda.allocate((void **)&buffer.at, len));
	else
		CHECK(buffer.at = malloc(len));
	if (is_device && net.info->domain_attr->mr_mode & FI_MR_HMEM)
		open_buffer(&buffer, stand_in && stand_in->has_dmabuf ? MR_DMABUF : 0);
	return buffer;
}

struct remote_buffer open_buffer(struct buffer *buffer, uint64_t flags)
{
	static uint64_t next_key = 5000;
	struct { int fd; uint64_t offset; size_t len; void *base; } dmabuf = { -1, 0, buffer->len, buffer->at };
	struct fi_mr_attr attr = { &(struct iovec){ buffer->at, buffer->len }, 1, FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE,
				   .requested_key = next_key++ };
	/* Without that mode, it is for the provider to find out. */
	if (buffer->is_device && net.info->domain_attr->mr_mode & FI_MR_HMEM)
		attr.iface = FI_HMEM_CUDA, flags |= FI_HMEM_DEVICE_ONLY;
	if (flags & MR_DMABUF) {
		OWN(cuda.dmabuf(&dmabuf.fd, buffer->at, (buffer->len + getpagesize() - 1) / getpagesize() * getpagesize(), 1, 0));
		attr.mr_iov = (void *)&dmabuf;
	}
	if (!buffer->mr)
		OK(fi_mr_regattr(net.domain, &attr, flags, &buffer->mr));
	close(dmabuf.fd);
	buffer->desc = fi_mr_desc(buffer->mr);
	return (struct remote_buffer){ net.info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)buffer->at : 0, fi_mr_key(buffer->mr) };
}

void free_buffer(struct buffer buffer)
{
	if (buffer.mr)
		OK(fi_close(&buffer.mr->fid));
	if (buffer.is_device)
		OWN(cuda.free(buffer.at));
	else
		free(buffer.at);
}

void put_bytes(struct buffer buffer, size_t at, const void *from, size_t len)
{
	if (buffer.is_device)
		OWN(cuda.put(buffer.at + at, from, len));
	else
		memcpy(buffer.at + at, from, len);
}

void *get_bytes(struct buffer buffer, size_t at, size_t len)
{
	static char *copy;
	if (!buffer.is_device)
		return buffer.at + at;
	CHECK(copy = realloc(copy, len + 1));
	OWN(cuda.get(copy, buffer.at + at, len));
	return copy;
}

void put_pattern(struct buffer buffer, size_t at, size_t len, uint64_t seed)
{
	void *bytes = pattern(len, seed);
	put_bytes(buffer, at, bytes, len);
	free(bytes);
}
