pkginclude_HEADERS += include/quantcheck/checkpoint.h
libcore_la_SOURCES += checkpoint/checkpoint.h checkpoint/config.c checkpoint/config.h \
	checkpoint/conv1d.c checkpoint/conv1d.h checkpoint/conversion.c checkpoint/conversion.h \
	checkpoint/dequantize.c checkpoint/digest.c checkpoint/digest.h checkpoint/folder.c \
	checkpoint/folder.h checkpoint/foreign.c checkpoint/format.c checkpoint/format.h \
	checkpoint/groupwise.c checkpoint/groupwise.h checkpoint/layer_tensors.c \
	checkpoint/layer_tensors.h checkpoint/layers.c checkpoint/load.c checkpoint/locate.c \
	checkpoint/method.c checkpoint/model_config.c checkpoint/model_config.h \
	checkpoint/names.c checkpoint/names.h checkpoint/open.c checkpoint/output.c \
	checkpoint/output.h checkpoint/output_folder.c checkpoint/output_folder.h \
	checkpoint/output_record.c checkpoint/output_record.h checkpoint/pattern.c \
	checkpoint/pattern.h checkpoint/pool.c checkpoint/pool.h checkpoint/problems.c \
	checkpoint/problems.h checkpoint/quantize.c checkpoint/quantizer.c \
	checkpoint/quantizer.h checkpoint/roles.c checkpoint/roles.h checkpoint/safetensors.c \
	checkpoint/safetensors.h checkpoint/save.c checkpoint/scanner.c checkpoint/scanner.h \
	checkpoint/selection.c checkpoint/selection.h checkpoint/shard_index.c \
	checkpoint/shard_index.h checkpoint/sidecar_files.c checkpoint/sidecar_files.h \
	checkpoint/signature.c checkpoint/staging_dir.c checkpoint/staging_dir.h \
	checkpoint/tensors.c checkpoint/values.c checkpoint/weights.c checkpoint/writer.c \
	checkpoint/writer.h
libcore_la_SOURCES += checkpoint/formats/dashq.c checkpoint/formats/gptq.c \
	checkpoint/formats/gptq.h checkpoint/formats/gptq_config.c \
	checkpoint/formats/gptq_transformers.c checkpoint/formats/gptq_values.c \
	checkpoint/formats/gptq_write.c checkpoint/formats/gptq_zeros.c \
	checkpoint/formats/orbit.c checkpoint/formats/orbit.h \
	checkpoint/formats/orbit_checksums.c checkpoint/formats/orbit_config.c \
	checkpoint/formats/orbit_quantize.c checkpoint/formats/orbit_tables.c \
	checkpoint/formats/orbit_write.c checkpoint/formats/refit.c checkpoint/formats/refit.h \
	checkpoint/formats/sym4.c
libcore_la_SOURCES += checkpoint/formats/module_names.c checkpoint/formats/module_names.h \
	checkpoint/formats/transformers.c checkpoint/formats/transformers.h
libcore_la_SOURCES += checkpoint/formats/compressed_tensors.c \
	checkpoint/formats/compressed_tensors.h checkpoint/formats/compressed_tensors_write.c \
	checkpoint/formats/int.c
libcore_la_SOURCES += checkpoint/formats/awq.c
libcore_la_SOURCES += checkpoint/formats/floats.c checkpoint/formats/floats.h \
	checkpoint/formats/fp8.c checkpoint/formats/modelopt.c checkpoint/formats/modelopt.h \
	checkpoint/formats/mx.c checkpoint/formats/nf4.c checkpoint/formats/nf4.h \
	checkpoint/formats/nf4_write.c checkpoint/formats/nvfp4.c
libcore_la_SOURCES += checkpoint/formats/floats_write.h checkpoint/formats/fp8_write.c \
	checkpoint/formats/modelopt_write.c checkpoint/formats/mx_write.c \
	checkpoint/formats/nvfp4_write.c
libcore_la_SOURCES += checkpoint/output_layers.c checkpoint/stacks.c checkpoint/stacks.h
libcore_la_SOURCES += checkpoint/gguf/dense.c checkpoint/gguf/files.c checkpoint/gguf/gguf.h \
	checkpoint/gguf/header.c checkpoint/gguf/header.h checkpoint/gguf/layers.c \
	checkpoint/gguf/types.c checkpoint/gguf/types.h checkpoint/gguf/values.c
libcore_la_SOURCES += checkpoint/compare/compare.c checkpoint/compare/comparison.h \
	checkpoint/compare/factors.c checkpoint/compare/matching.c checkpoint/compare/mistakes.c \
	checkpoint/compare/places.c checkpoint/compare/places.h checkpoint/compare/prepare.c \
	checkpoint/compare/rows.c checkpoint/compare/rows.h checkpoint/compare/tally.c \
	checkpoint/compare/tally.h checkpoint/compare/weights.c checkpoint/compare/weights.h

checkpoint_tests = tests/checkpoint/container.test tests/checkpoint/convert.test \
	tests/checkpoint/gptq.test tests/checkpoint/layers.test \
	tests/checkpoint/extremes.test tests/checkpoint/loaders.test tests/checkpoint/zeros.test
checkpoint_samples = tests/checkpoint/sample.c tests/checkpoint/sample.h
tests_checkpoint_container_test_SOURCES = tests/checkpoint/container.c $(checkpoint_samples)
tests_checkpoint_convert_test_SOURCES = tests/checkpoint/convert.c $(checkpoint_samples)
tests_checkpoint_gptq_test_SOURCES = tests/checkpoint/gptq.c $(checkpoint_samples)
tests_checkpoint_layers_test_SOURCES = tests/checkpoint/layers.c $(checkpoint_samples)
tests_checkpoint_extremes_test_SOURCES = tests/checkpoint/extremes.c $(checkpoint_samples)
tests_checkpoint_loaders_test_SOURCES = tests/checkpoint/loaders.c $(checkpoint_samples)
tests_checkpoint_zeros_test_SOURCES = tests/checkpoint/zeros.c $(checkpoint_samples)
checkpoint_tests += tests/checkpoint/replacing.test tests/checkpoint/changing.test
tests_checkpoint_changing_test_SOURCES = tests/checkpoint/changing.c $(checkpoint_samples)
tests_checkpoint_replacing_test_SOURCES = tests/checkpoint/replacing.c $(checkpoint_samples)
tests_checkpoint_replacing_test_LDFLAGS = $(AM_LDFLAGS) -Wl,--wrap=rename,--wrap=renameat2 \
	-Wl,--wrap=mkdir,--wrap=rmdir,--wrap=unlinkat,--wrap=fsync
checkpoint_tests += tests/checkpoint/patterns.test
tests_checkpoint_patterns_test_SOURCES = tests/checkpoint/patterns.c
checkpoint_tests += tests/checkpoint/int.test
tests_checkpoint_int_test_SOURCES = tests/checkpoint/int.c $(checkpoint_samples)
checkpoint_tests += tests/checkpoint/floats.test tests/checkpoint/nf4.test \
	tests/checkpoint/stacks.test
tests_checkpoint_floats_test_SOURCES = tests/checkpoint/floats.c $(checkpoint_samples)
tests_checkpoint_nf4_test_SOURCES = tests/checkpoint/nf4.c $(checkpoint_samples)
tests_checkpoint_stacks_test_SOURCES = tests/checkpoint/stacks.c $(checkpoint_samples)
checkpoint_tests += tests/checkpoint/awq.test
tests_checkpoint_awq_test_SOURCES = tests/checkpoint/awq.c $(checkpoint_samples)
checkpoint_tests += tests/checkpoint/gguf.test
tests_checkpoint_gguf_test_SOURCES = tests/checkpoint/gguf.c $(checkpoint_samples)
checkpoint_tests += tests/checkpoint/compare.test
tests_checkpoint_compare_test_SOURCES = tests/checkpoint/compare.c $(checkpoint_samples)
TESTS += tests/checkpoint/gguf.sh tests/checkpoint/compare.sh
EXTRA_DIST += tests/checkpoint/gguf.sh tests/checkpoint/compare.sh
check_PROGRAMS += $(checkpoint_tests)
TESTS += $(checkpoint_tests) tests/checkpoint/commands.sh tests/checkpoint/folders.sh
EXTRA_DIST += tests/checkpoint/commands.sh tests/checkpoint/folders.sh tests/checkpoint/data
