# Builds the black-box suite, the strict layer and the stand-in for CUDA into $(OUT). scripts/test calls this.
OUT ?= ../target/fabtests
CFLAGS = -std=gnu11 -O1 -g -Wall -Werror -pthread -Iharness -Istrict -Icuda
OBJECTS = $(patsubst %.c,$(OUT)/%.o,$(sort $(wildcard harness/*.c cases/*.c)))

$(OUT)/blackbox: $(OBJECTS) $(OUT)/libstrict.so $(OUT)/cuda/libcuda.so.1
	$(CC) $(CFLAGS) -o $@ $(OBJECTS) $(LDFLAGS) -L$(OUT) -Wl,-rpath,'$$ORIGIN' -lstrict -lfabric -lrdmacm -libverbs

$(OUT)/cuda/libcuda.so.1: $(wildcard cuda/*)
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) -shared -fPIC -Wl,-soname,$(@F) -o $@ $(filter %.c,$^)

$(OUT)/libstrict.so: $(wildcard strict/*) cuda/stand_in.h
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) -shared -fPIC -Wl,--version-script=strict/exports -o $@ $(filter %.c,$^) -lrdmacm -libverbs

$(OUT)/%.o: %.c $(wildcard harness/*.h) strict/strict.h cuda/stand_in.h
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(SANITIZE) -c -o $@ $<
