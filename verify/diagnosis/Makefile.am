libcore_la_SOURCES += \
	verify/diagnosis/axis.c verify/diagnosis/axis.h \
	verify/diagnosis/call_model.c verify/diagnosis/call_model.h \
	verify/diagnosis/candidates.c verify/diagnosis/candidates.h \
	verify/diagnosis/cause.c verify/diagnosis/code_mistakes.c \
	verify/diagnosis/conditions.c verify/diagnosis/declaration.c \
	verify/diagnosis/fact_search.c verify/diagnosis/offer.c verify/diagnosis/offer.h \
	verify/diagnosis/x_scale_type.c verify/diagnosis/x_scale_type.h \
	verify/diagnosis/diagnosis.c verify/diagnosis/diagnosis.h \
	verify/diagnosis/diagnosis_run.c verify/diagnosis/diagnosis_run.h \
	verify/diagnosis/experiments.c verify/diagnosis/hypothesis.h \
	verify/diagnosis/message.c verify/diagnosis/observed_run.c \
	verify/diagnosis/observed_run.h verify/diagnosis/output_mistakes.c \
	verify/diagnosis/groupwise_operands.c verify/diagnosis/operands.h \
	verify/diagnosis/orbit_operands.c verify/diagnosis/packed_matrix.c \
	verify/diagnosis/packed_matrix.h verify/diagnosis/packing_mistakes.c \
	verify/diagnosis/slips.c \
	verify/diagnosis/parameter_mistakes.c verify/diagnosis/part_causes.c \
	verify/diagnosis/part_sources.c verify/diagnosis/part_traits.c \
	verify/diagnosis/places.c verify/diagnosis/precision_mistakes.c \
	verify/diagnosis/product.c verify/diagnosis/product.h \
	verify/diagnosis/quantizer_mistakes.c verify/diagnosis/readout.c \
	verify/diagnosis/readout.h verify/diagnosis/render.c \
	verify/diagnosis/rotation_mistakes.c verify/diagnosis/save.c \
	verify/diagnosis/shrink.c verify/diagnosis/sizes.c \
	verify/diagnosis/steps.h verify/diagnosis/sum_mistakes.c \
	verify/diagnosis/symptoms.c verify/diagnosis/variation.c \
	verify/diagnosis/view.c verify/diagnosis/view.h \
	verify/diagnosis/weight_patterns.c verify/diagnosis/wrong_part.c \
	verify/diagnosis/wrong_part.h
libcore_la_SOURCES += \
	verify/diagnosis/activation_operands.c verify/diagnosis/inner_quantizer.c \
	verify/diagnosis/part_peaks.c verify/diagnosis/running_sum.c \
	verify/diagnosis/level_rounding.c verify/diagnosis/level_rounding.h \
	verify/diagnosis/read_back.c \
	verify/diagnosis/quantized_x.c verify/diagnosis/quantized_x.h verify/diagnosis/x_mistakes.c \
	verify/diagnosis/block_mistakes.c verify/diagnosis/block_quantizer.c \
	verify/diagnosis/block_quantizer.h verify/diagnosis/block_recipes.c \
	verify/diagnosis/grid_mistakes.c verify/diagnosis/known_tables.c \
	verify/diagnosis/level_mistakes.c verify/diagnosis/minifloat_misreadings.c \
	verify/diagnosis/minifloat_misreadings.h verify/diagnosis/part_values.c \
	verify/diagnosis/scale_mistakes.c verify/diagnosis/stored_values.c \
	verify/diagnosis/stored_values.h

check_LTLIBRARIES += tests/diagnosis/libharness.la
tests_diagnosis_libharness_la_SOURCES = tests/diagnosis/harness.c tests/diagnosis/harness.h
tampering_libraries = tests/diagnosis/libharness.la $(LDADD)

diagnosis_tests = tests/diagnosis/causes.test tests/diagnosis/hypotheses.test \
	tests/diagnosis/parts.test tests/diagnosis/patterns.test
check_PROGRAMS += $(diagnosis_tests)
TESTS += $(diagnosis_tests)
tests_diagnosis_causes_test_LDADD = $(tampering_libraries)
tests_diagnosis_hypotheses_test_LDADD = $(tampering_libraries)
tests_diagnosis_parts_test_LDADD = $(tampering_libraries)
tests_diagnosis_patterns_test_LDADD = $(tampering_libraries)
