# Another project's Makefile, whose `make check` runs quantcheck on its kernel.
CFLAGS += -O3 $(shell pkg-config --cflags quantcheck)

kernel.so: ../plugin_cpu.c
	$(CC) $(CFLAGS) -shared -fPIC $< -o $@

.PHONY: check
check: kernel.so
	quantcheck verify ./kernel.so --junit report.xml $(VERIFY_FLAGS)
