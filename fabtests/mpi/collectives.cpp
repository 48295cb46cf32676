// Checks four of oneCCL's collectives. MPI is never started, so all the traffic that weft counts is oneCCL's.
#include <fstream>
#include <oneapi/ccl.hpp>
#include <unistd.h>
#include <vector>

#include "check.h"

static int from_launcher(const char *name)
{
	const char *value = getenv(name);
	if (!value) {
		fprintf(stderr, "%s is not set; start this with mpiexec\n", name);
		exit(2);
	}
	return atoi(value);
}

// Rank 0 leaves the address of its key-value store in the current folder, which must start without one.
static ccl::shared_ptr_class<ccl::kvs> meet(int rank)
{
	ccl::kvs::address_type address;
	if (rank == 0) {
		auto store = ccl::create_main_kvs();
		address = store->get_address();
		std::ofstream("address.new").write(address.data(), address.size());
		rename("address.new", "address");
		return store;
	}
	while (!std::ifstream("address").read(address.data(), address.size()))
		usleep(10000);
	return ccl::create_kvs(address);
}

int main()
{
	enum { MOST = 65536 };
	const auto type = ccl::datatype::uint32;
	long wrong = 0;
	ccl::init();
	const int rank = from_launcher("PMI_RANK"), ranks = from_launcher("PMI_SIZE");
	auto comm = ccl::create_communicator(ranks, rank, meet(rank));
	for (int words = 1; words <= MOST; words *= 16) {
		const int total = ranks * words;
		std::vector<unsigned> out(total), in(total);
		for (int i = 0; i < total; i++)
			out[i] = word(rank, i / words, words, i % words);

		ccl::alltoall(out.data(), in.data(), words, type, comm).wait();
		for (int i = 0; i < total; i++)
			wrong += in[i] != word(i / words, rank, words, i % words);

		ccl::allgather(out.data(), in.data(), words, type, comm).wait();
		for (int i = 0; i < total; i++)
			wrong += in[i] != word(i / words, 0, words, i % words);

		ccl::allreduce(out.data(), in.data(), words, type, ccl::reduction::sum, comm).wait();
		for (int i = 0; i < words; i++) {
			unsigned sum = 0;
			for (int from = 0; from < ranks; from++)
				sum += word(from, 0, words, i);
			wrong += in[i] != sum;
		}

		ccl::broadcast(out.data(), words, type, ranks - 1, comm).wait();
		for (int i = 0; i < words; i++)
			wrong += out[i] != word(ranks - 1, 0, words, i);
	}
	ccl::barrier(comm).wait();
	printf("rank %d of %d: %ld wrong words\n", rank, ranks, wrong);
	return wrong != 0;
}
