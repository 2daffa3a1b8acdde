EXTRA_DIST += coverage/report

# The instrumented build is made from a copy of the sources, so it works beside any other.
# COVERAGE_OPTIONS go to its configure. Threads would contend for the counters, so there is one.
.PHONY: coverage
coverage: distdir
	rm -rf coverage/source && $(MKDIR_P) coverage && mv $(distdir) coverage/source
	MAKEFLAGS= coverage/source/scripts/build coverage/source/build --enable-coverage --without-cuda \
		CFLAGS='-g1 -O1' $(COVERAGE_OPTIONS)
	OMP_NUM_THREADS=1 $(MAKE) -C coverage/source/build check
	$(srcdir)/coverage/report coverage/source coverage

distclean-local:
	rm -rf coverage/source coverage/html coverage/lines.info
