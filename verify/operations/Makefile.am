libcore_la_SOURCES += verify/operations/space.c verify/operations/orbit_packing.h \
	verify/operations/int8.c \
	verify/operations/int8.h verify/operations/layer.c verify/operations/layer.h \
	verify/operations/allowance.c verify/operations/allowance.h \
	verify/operations/operation.h verify/operations/operations.c verify/operations/operations.h \
	verify/operations/orbit.c verify/operations/orbit.h verify/operations/orbit_codes.c \
	verify/operations/orbit_rows.c verify/operations/orbit_operands.c \
	verify/operations/codebook_products.h \
	verify/operations/table_probes.c \
	verify/operations/table_probes.h verify/operations/table_products.c \
	verify/operations/values.c verify/operations/values.h
libcore_la_SOURCES += verify/operations/codecs.c verify/operations/codecs.h \
	verify/operations/flat_codes.c verify/operations/packed_layers.c verify/operations/quantize.c \
	verify/operations/block_weights.c verify/operations/block_weights.h \
	verify/operations/scale_operations.c \
	verify/operations/stored_scales.c verify/operations/stored_scales.h

check_PROGRAMS += tests/operations/suites.test
TESTS += tests/operations/suites.test
tests_operations_suites_test_LDADD = $(tampering_libraries)
