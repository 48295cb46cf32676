/*
 * talker listen FILE             writes its endpoint's name to FILE, and checks and counts the messages that come
 * talker send FILE COUNT         sends COUNT messages to that name, and exits once they are delivered
 * talker send FILE COUNT stay    then waits for an answer, which never comes
 */
#include "../../../bench/fabric.h"

#include <unistd.h>

static const char TEXT[] = "warp and weft";
static struct side me;

static void wait_for(long *completions)
{
	for (poll_once(&me); !*completions; poll_once(&me))
		usleep(2000);
	--*completions;
}

static void receive(fi_addr_t from)
{
	struct fi_context2 context;
	char text[sizeof(TEXT)] = "";

	POST(&me, fi_trecv(me.ep, text, sizeof(text), NULL, from, 0, 0, &context));
	wait_for(&me.received);
	EXPECT(!memcmp(text, TEXT, sizeof(TEXT)));
}

int main(int argc, char **argv)
{
	EXPECT(argc > 2);
	int listens = !strcmp(argv[1], "listen");
	FILE *file = fopen(argv[2], listens ? "w" : "r");
	char name[NAME_LEN];

	alarm(300);
	setlinebuf(stdout);
	EXPECT(file);
	open_side(&me, FI_TAGGED | FI_DIRECTED_RECV);
	if (listens) {
		EXPECT(fwrite(me.name, NAME_LEN, 1, file) == 1 && !fclose(file));
		for (long count = 1;; count++) {
			receive(FI_ADDR_UNSPEC);
			printf("received %ld\n", count);
		}
	}
	EXPECT(argc > 3 && fread(name, NAME_LEN, 1, file) == 1);
	struct fi_context2 context;
	struct iovec text = { (void *)TEXT, sizeof(TEXT) };
	struct fi_msg_tagged message = { .msg_iov = &text, .iov_count = 1, .addr = insert(&me, name), .context = &context };

	for (int left = atoi(argv[3]); left; left--) {
		POST(&me, fi_tsendmsg(me.ep, &message, FI_DELIVERY_COMPLETE));
		wait_for(&me.done);
	}
	puts("delivered");
	if (argc > 4)
		receive(message.addr);
	return fi_close(&me.ep->fid);
}
