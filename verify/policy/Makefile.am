libcore_la_SOURCES += verify/policy/case.c verify/policy/case.h verify/policy/engine_cases.c \
	verify/policy/gptq_cases.c verify/policy/orbit_cases.c verify/policy/policy_vectors.c \
	verify/policy/policy_vectors.h verify/policy/sym4_cases.c
