/* What ranks tell each other: in shared memory on one host, and in files between two guests. */
#include "harness.h"
#include <fcntl.h>
#include <stdatomic.h>

enum { POSTS = 2048 };
static struct board {
	pid_t pids[MAX_RANKS];
	atomic_bool excused[MAX_RANKS];
	struct post {
		atomic_bool ready;
		char data[NAME_ROOM];
	} posts[POSTS][MAX_RANKS];
} *board;

void open_board(void)
{
	board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	CHECK(board != MAP_FAILED);
}

pid_t *pid_of(int of)
{
	return &board->pids[of];
}

void excuse(int absent)
{
	board->excused[absent] = true;
}

void await_death(int of)
{
	while (!kill(*pid_of(of), 0))
		usleep(1000);
	excuse(of);
}

static int open_post(int from, int topic, int flags)
{
	char path[512];
	snprintf(path, sizeof path, "%s/%s.%d.%d", getenv("GUEST_SHARED"), current_case, from, topic);
	return open(path, flags, 0600);
}

void tell(int topic, const void *data, size_t len)
{
	CHECK(topic < POSTS && len <= NAME_ROOM);
	struct post *post = &board->posts[topic][rank];
	if (len)
		memcpy(post->data, data, len);
	post->ready = true;
	if (place == TWO_GUESTS) {
		int file = open_post(rank, topic, O_WRONLY | O_CREAT);
		EQUAL(write(file, post->data, NAME_ROOM), NAME_ROOM);
		close(file);
	}
}

void hear(int from, int topic, void *data, size_t len)
{
	struct post *post = &board->posts[topic][from];
	for (int pause = 100; !post->ready && !(topic >= TOPICS && board->excused[from]); pause += pause < 10000 ? pause / 4 : 0) {
		int file = place == TWO_GUESTS ? open_post(from, topic, O_RDONLY) : -1;
		if (file >= 0 && read(file, post->data, NAME_ROOM) == NAME_ROOM)
			post->ready = true;
		if (file >= 0)
			close(file);
		usleep(pause);
	}
	if (len)
		memcpy(data, post->data, len);
}

bool has_told(int from, int topic)
{
	return board->posts[topic][from].ready;
}

void gather(const void *mine, size_t len, void *all)
{
	static int topic = TOPICS;
	tell(topic, mine, len);
	EACH(i, ranks)
		hear(i, topic, len ? (char *)all + i * len : NULL, len);
	topic++;
}

void barrier(void)
{
	gather(NULL, 0, NULL);
}
