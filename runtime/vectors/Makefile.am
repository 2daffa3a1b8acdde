libcore_la_SOURCES += runtime/vectors/case.c runtime/vectors/case.h \
	runtime/vectors/engine_cases.c runtime/vectors/gptq_cases.c runtime/vectors/orbit_cases.c \
	runtime/vectors/policy_vectors.c runtime/vectors/policy_vectors.h \
	runtime/vectors/sym4_cases.c
