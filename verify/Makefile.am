libcore_la_SOURCES += verify/loaded_layer.c verify/loaded_layer.h
pkginclude_HEADERS += include/quantcheck/verify.h
cli_quantcheck_SOURCES += cli/verify.c

libcore_la_SOURCES += verify/attempt.c verify/attempt.h verify/bound.c verify/bound.h \
	verify/case.c verify/case.h verify/case_name.c verify/execute.c verify/execute.h verify/family.h \
	verify/judge.c verify/kernel_run.c verify/kernel_run.h verify/memory_limit.c \
	verify/memory_limit.h verify/oracle.c verify/oracle.h verify/region.c verify/region.h \
	verify/scenarios.c verify/scenarios.h verify/site.c verify/site.h verify/subject.c \
	verify/subject.h verify/suite.h verify/suites.c verify/target.c verify/unpacked.c \
	verify/unpacked.h verify/verify.c
libcore_la_SOURCES += verify/groupwise/answer.c verify/groupwise/describe.c \
	verify/groupwise/fill.c verify/groupwise/groupwise.h verify/groupwise/space.c \
	verify/groupwise/suites.c
libcore_la_SOURCES += verify/probes/bits.c verify/probes/dense.c verify/probes/drawing.c \
	verify/probes/drawing.h verify/probes/gaussian.c verify/probes/levels.c verify/probes/levels.h \
	verify/probes/probes.c verify/probes/probes.h verify/probes/range.c verify/probes/realistic.c \
	verify/probes/sparse.c verify/random_values.h
libcore_la_SOURCES += verify/answer_kinds.h verify/block_rows.c verify/block_rows.h verify/leeway.c \
	verify/leeway.h verify/merged_scales.c verify/merged_scales.h verify/groupwise/facts.c \
	verify/groupwise/scaled_answer.c verify/groupwise/x_inputs.c verify/report/measured.c \
	verify/groupwise/answer.h verify/quantizer_epsilon.h
libcore_la_SOURCES += verify/probes/scaled/accumulator.c verify/probes/scaled/audit.c \
	verify/probes/scaled/audit.h verify/probes/scaled/codes.c verify/probes/scaled/draw_weights.c \
	verify/probes/scaled/draw_x.c verify/probes/scaled/lifelike.c verify/probes/scaled/operands.c \
	verify/probes/scaled/range.c verify/probes/scaled/range.h verify/probes/scaled/read_back.c \
	verify/probes/scaled/recipe.h verify/probes/scaled/scaled.h verify/probes/scaled/single_terms.c \
	verify/probes/scaled/steps.c verify/probes/scaled/sums.c verify/probes/scaled/survey.c \
	verify/probes/scaled/survey.h
libcore_la_SOURCES += verify/batches.c verify/obligations.c verify/obligations.h verify/problem.c \
	verify/declared_facts.c verify/declared_facts.h \
	verify/requirements.c verify/requirements.h verify/strides.c verify/strides.h
libcore_la_SOURCES += verify/plan/checks.c verify/plan/covering.c verify/plan/large_layers.c \
	verify/plan/named_shape.c verify/plan/plan.c verify/plan/plan.h verify/plan/planner.c \
	verify/plan/planner.h verify/plan/size_classes.c verify/plan/size_classes.h \
	verify/plan/small_layers.c verify/plan/stand_in.c verify/plan/stand_in.h
libcore_la_SOURCES += verify/report/gaps.c verify/report/coverage.c verify/report/findings.c verify/report/junit.c \
	verify/report/members.c verify/report/members.h verify/report/report.c verify/report/report.h \
	verify/report/text.c
libcore_la_SOURCES += verify/output_file.c verify/output_file.h
libcore_la_SOURCES += verify/worker/client.c verify/worker/client.h verify/worker/serve.c \
	verify/worker/serve.h verify/worker/wire.c verify/worker/wire.h

# The worker finds the library in the folder above its own, both here and installed, so it is
# linked without libtool, which would wrap it in a script and give it a fixed path.
module_PROGRAMS += verify/worker/worker
verify_worker_worker_SOURCES = verify/worker/main.c
verify_worker_worker_LDADD = .libs/libquantcheck.so
verify_worker_worker_DEPENDENCIES = libquantcheck.la
verify_worker_worker_LINK = $(CC) $(AM_CFLAGS) $(CFLAGS) $(LDFLAGS) \
	-Wl,-rpath,'$$ORIGIN/..' -o $@
BUILT_MODULES += .libs/quantcheck/worker
.libs/quantcheck/worker: verify/worker/worker
	$(AM_V_GEN)$(MKDIR_P) $(@D) && rm -f $@ && cp verify/worker/worker $@

verify_tests = tests/verify/probes.test tests/verify/runs.test tests/verify/surroundings.test
verify_scripts = tests/verify/backends.sh tests/verify/command.sh tests/verify/worker.sh
verify_tests += tests/verify/float_mode.test tests/verify/loopholes.test tests/verify/plan.test
verify_scripts += tests/verify/outputs.sh
verify_tests += tests/verify/table_probes.test tests/verify/scaled_probes.test
check_PROGRAMS += $(verify_tests)
TESTS += $(verify_tests) $(verify_scripts)
EXTRA_DIST += $(verify_scripts)
tests_verify_surroundings_test_SOURCES = tests/verify/surroundings.c tests/verify/product.h \
	tests/verify/queue_device.c tests/verify/queue_device.h
tests_verify_scaled_probes_test_SOURCES = tests/verify/scaled_probes.c tests/verify/model_kernel.c \
	tests/verify/model_kernel.h
tests_verify_plan_test_SOURCES = tests/verify/plan.c tests/verify/queue_device.c \
	tests/verify/queue_device.h
check_LTLIBRARIES += tests/verify/unruly.la
tests_verify_unruly_la_LDFLAGS = -module -avoid-version -shared -rpath $(abs_builddir)
