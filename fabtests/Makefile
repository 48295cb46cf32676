# Builds the black-box suite and the strict layer into $(OUT). scripts/test calls this.
OUT ?= ../target/fabtests
CFLAGS = -std=gnu11 -O1 -g -Wall -Werror -pthread -Iharness -Istrict
OBJECTS = $(patsubst %.c,$(OUT)/%.o,$(sort $(wildcard harness/*.c cases/*.c)))

$(OUT)/blackbox: $(OBJECTS) $(OUT)/libstrict.so
	$(CC) $(CFLAGS) -o $@ $(OBJECTS) $(LDFLAGS) -L$(OUT) -Wl,-rpath,'$$ORIGIN' -lstrict -lfabric -lrdmacm -libverbs

$(OUT)/libstrict.so: $(wildcard strict/*)
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) -shared -fPIC -Wl,--version-script=strict/exports -o $@ $(filter %.c,$^) -lrdmacm -libverbs

$(OUT)/%.o: %.c harness/harness.h strict/strict.h
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(SANITIZE) -c -o $@ $<
