# The descriptions need nothing else in the library, so the CUDA module links them too.
noinst_LTLIBRARIES += libformats.la
libformats_la_SOURCES = formats/format.c formats/format.h formats/layout.h formats/list.h
libformats_la_SOURCES += formats/activations.c formats/activations.h formats/quantized_x.c
libformats_la_SOURCES += formats/awq.c formats/awq.h
libformats_la_SOURCES += formats/dashq.c formats/dashq.h
libformats_la_SOURCES += formats/dense.c
libformats_la_SOURCES += formats/experts.c formats/experts.h
libformats_la_SOURCES += formats/fp8.c formats/fp8.h
libformats_la_SOURCES += formats/gguf.c formats/gguf.h
libformats_la_SOURCES += formats/gptq.c formats/gptq.h
libformats_la_SOURCES += formats/int.c formats/int.h
libformats_la_SOURCES += formats/mx.c formats/mx.h
libformats_la_SOURCES += formats/nf4.c formats/nf4.h
libformats_la_SOURCES += formats/nvfp4.c formats/nvfp4.h
libformats_la_SOURCES += formats/orbit.c
libformats_la_SOURCES += formats/sym4.c formats/sym4.h
libcore_la_LIBADD += libformats.la

libcore_la_SOURCES += formats/call.c formats/call.h formats/packing.c formats/packing.h \
	formats/planes.c formats/planes.h

check_PROGRAMS += tests/formats/activations.test
TESTS += tests/formats/activations.test
check_PROGRAMS += tests/formats/descriptions.test
TESTS += tests/formats/descriptions.test tests/formats/commands.sh
check_PROGRAMS += tests/formats/pages.test
TESTS += tests/formats/pages.test
EXTRA_DIST += tests/formats/commands.sh
