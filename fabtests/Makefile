# Builds the black-box suite into $(OUT). scripts/test calls this.
OUT ?= ../target/fabtests
CFLAGS = -std=gnu11 -O1 -g -Wall -Werror -pthread -Iharness
OBJECTS = $(patsubst %.c,$(OUT)/%.o,$(sort $(wildcard harness/*.c cases/*.c)))

$(OUT)/blackbox: $(OBJECTS)
	$(CC) $(CFLAGS) -o $@ $^ $(LDFLAGS) -lfabric -lrdmacm -libverbs

$(OUT)/%.o: %.c harness/harness.h
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(SANITIZE) -c -o $@ $<
