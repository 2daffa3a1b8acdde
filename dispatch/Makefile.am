libcore_la_SOURCES += dispatch/backends.c dispatch/formats.c dispatch/formats.h dispatch/modules.c \
	dispatch/modules.h dispatch/plan.c dispatch/prepared.c dispatch/run.c dispatch/select.c \
	dispatch/staging.c dispatch/staging.h

libcore_la_SOURCES += dispatch/contract.c dispatch/contract.h dispatch/facts.c dispatch/facts.h
libcore_la_SOURCES += dispatch/promises.c dispatch/promises.h

check_PROGRAMS += tests/dispatch/calls.test
TESTS += tests/dispatch/calls.test

libcore_la_SOURCES += dispatch/usual.c dispatch/usual.h
