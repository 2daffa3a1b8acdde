fuzz_sources = fuzz/bytes.c fuzz/checkpoints.c fuzz/configs.c fuzz/file_set.c fuzz/files.h \
	fuzz/fuzz.c fuzz/fuzz.h fuzz/groupwise_layouts.c fuzz/inspect.c fuzz/layout_input.c \
	fuzz/layout_input.h fuzz/mutate_json.c fuzz/mutate_safetensors.c fuzz/rotated_layouts.c \
	fuzz/gguf.c fuzz/quant_state.c fuzz/samples.c fuzz/vectors.c
fuzz_source_tree = -DSOURCE_TREE='"$(abs_srcdir)"'
check_PROGRAMS += fuzz/corpus
fuzz_corpus_SOURCES = fuzz/corpus.c $(fuzz_sources)
fuzz_corpus_CPPFLAGS = $(AM_CPPFLAGS) $(fuzz_source_tree)
fuzz_corpus_LDADD = libcore.la
TESTS += tests/fuzz/replay.sh
EXTRA_DIST += fuzz/libfuzzer.c fuzz/findings fuzz/run fuzz/coverage tests/fuzz/replay.sh \
	tests/fuzz/samples

# `make fuzz` compiles what the targets reach once more, with clang, whatever CC is.
FUZZ_CC = clang
FUZZ_SECONDS = 60
FUZZ_JOBS = $(shell nproc)
FUZZ_TARGETS =

fuzzed_folders = base/% reference/% formats/% kernels/% dispatch/% checkpoint/% runtime/%
fuzzed_sources = $(filter %.c,$(filter $(fuzzed_folders),$(libcore_la_SOURCES)) \
	$(libformats_la_SOURCES) $(kernels_x86_libavx2_la_SOURCES) $(kernels_x86_libavx512_la_SOURCES) \
	$(kernels_x86_libavx512_vnni_la_SOURCES) verify/vectors/vector_file.c \
	fuzz/libfuzzer.c $(fuzz_sources))
fuzz_objects = $(fuzzed_sources:%.c=fuzz/instrumented/%.o)
fuzz_sanitizers = -fsanitize=address,undefined -fno-sanitize-recover=all
# The mutators' own branches and the kernels' comparisons of data would only slow the search.
fuzz_guidance = -fsanitize=fuzzer-no-link
fuzz/instrumented/fuzz/%.o: AM_CPPFLAGS += $(fuzz_source_tree)
fuzz/instrumented/fuzz/%.o: fuzz_guidance =
fuzz/instrumented/kernels/%.o fuzz/instrumented/reference/%.o fuzz/instrumented/formats/%.o: \
	fuzz_guidance += -fno-sanitize-coverage=trace-cmp
fuzz/instrumented/kernels/x86/avx%.o: fuzz_isa = $(filter -m%,$(kernels_x86_libavx2_la_CFLAGS))
fuzz/instrumented/kernels/x86/avx512.o: fuzz_isa = $(filter -m%,$(kernels_x86_libavx512_la_CFLAGS))
fuzz/instrumented/kernels/x86/avx512_vnni.o: \
	fuzz_isa = $(filter -m%,$(kernels_x86_libavx512_vnni_la_CFLAGS))

fuzz/instrumented/%.o: %.c
	@$(MKDIR_P) $(@D)
	$(AM_V_CC)$(FUZZ_CC) $(DEFS) $(AM_CPPFLAGS) -std=c11 -ffp-contract=off -fopenmp \
		-O1 -gline-tables-only -Wno-pass-failed -MMD -MP \
		$(fuzz_sanitizers) $(fuzz_guidance) \
		$(fuzz_isa) -c -o $@ $<
-include $(wildcard $(fuzz_objects:.o=.d))

fuzz/instrumented/fuzzer: $(fuzz_objects)
	$(AM_V_CCLD)$(FUZZ_CC) -fopenmp -fsanitize=fuzzer $(fuzz_sanitizers) -o $@ $^ \
		$(CJSON_LIBS) $(OPENBLAS_LIBS) $(MD_LIBS) $(PCRE2_LIBS) $(LIBS)

.PHONY: fuzz
fuzz: fuzz/instrumented/fuzzer fuzz/corpus
	@srcdir='$(abs_srcdir)' $(srcdir)/fuzz/run $(FUZZ_SECONDS) $(FUZZ_JOBS) $(FUZZ_TARGETS)

# fuzz/work holds what the fuzzers have found, and is kept.
mostlyclean-local:
	rm -rf fuzz/instrumented
