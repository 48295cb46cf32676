/* Names, and address vectors' entries. */
#include "harness.h"
#include <arpa/inet.h>

CASE(address_set_by_name_is_taken_or_refused, .ranks = 1, .links = "")
{
	char taken[NAME_ROOM], given[NAME_ROOM];
	struct port other;
	open_port(&other, (struct wants){ 0 });
	name_of(other.ep, taken);
	close_port(&other);
	open_port(&net, (struct wants){ .disabled = true });
	EQUAL(fi_setname(&net.ep->fid, taken, net.info->src_addrlen), -FI_EINVAL);

	struct sockaddr_in place = { AF_INET, htons(7478), { inet_addr("192.0.2.1") } };
	struct sockaddr_in6 wide = { AF_INET6, htons(7478), 0, IN6ADDR_LOOPBACK_INIT };
	open_port(&other, (struct wants){ .service = "0", .disabled = true });
	EQUAL(fi_setname(&other.ep->fid, &place, sizeof place), -FI_EADDRNOTAVAIL);
	EQUAL(fi_setname(&other.ep->fid, &wide, sizeof wide), -FI_EINVAL);
	place.sin_addr.s_addr = inet_addr("127.0.0.5");
	OK(fi_setname(&other.ep->fid, &place, sizeof place));
	name_of(other.ep, given);
	OK(memcmp(given, &place, sizeof place));
	close_port(&other);
}

CASE(address_as_text_reaches_its_endpoint)
{
	char name[NAME_ROOM], text[NAME_ROOM], texts[2][NAME_ROOM];
	size_t len = NAME_ROOM;
	struct op op = { 0 };
	open_port(&net, (struct wants){ 0 });
	name_of(net.ep, name);
	fi_av_straddr(net.av, name, text, &len);
	gather(text, NAME_ROOM, texts);
	fi_addr_t peer = insert_service(texts[!rank], NULL);
	POST(fi_tsend(net.ep, pattern(100, 1), 100, NULL, peer, 1, &op));
	OK(outcome_within(10, &op));
	receive_checked(peer, 100, 1);
}

/* The entry that is removed goes to rank 2, so a stale one names the wrong peer. */
static void insert_twice(const char *service)
{
	char names[3][NAME_ROOM];
	open_port(&net, (struct wants){ .caps = FI_SOURCE, .service = service });
	name_of(net.ep, names[rank]);
	gather(names[rank], NAME_ROOM, names);
	fi_addr_t partner = insert(&net, names[!rank]);
	EACH(removed, rank < 2 ? 2 : 0) {
		struct op op = { 0 };
		if (rank == 1) {
			EACH(i, 2)
				receive_checked(ANY, 8, i);
			hear(0, removed, NULL, 0);
			send_checked(partner, 0, 5);
			continue;
		}
		fi_addr_t entries[] = { partner, insert(&net, names[1]) };
		EACH(i, 2)
			send_checked(entries[i], 8, i);
		OK(fi_av_remove(net.av, &entries[removed], 1, 0));
		EQUAL(insert(&net, names[2]), entries[removed]);
		partner = entries[!removed];
		tell(removed, NULL, 0);
		POST(fi_trecv(net.ep, NULL, 0, NULL, ANY, 5, 0, &op));
		FINISH(&op);
		EQUAL(op.source, partner);
	}
}

CASE(address_inserted_twice_and_removed_once, .ranks = 3) { insert_twice(NULL); }
CASE(address_of_a_socket_inserted_twice_and_removed_once, .ranks = 3) { insert_twice("0"); }
