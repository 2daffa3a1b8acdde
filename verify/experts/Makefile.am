libcore_la_SOURCES += verify/experts/answer.c verify/experts/answer.h verify/experts/draw_routing.c \
	verify/experts/experts.h verify/experts/fill.c verify/experts/routing.c verify/experts/routing.h \
	verify/experts/stacking.c verify/experts/stacking.h verify/experts/suite.c
libcore_la_SOURCES += verify/vectors/expert_bounds.c verify/vectors/expert_bounds.h
libcore_la_SOURCES += verify/diagnosis/experts.c verify/diagnosis/experts.h \
	verify/diagnosis/one_expert.c verify/diagnosis/routing_cause.c \
	verify/diagnosis/routing_mistakes.c verify/diagnosis/routing_mistakes.h

check_PROGRAMS += tests/verify/experts.test
TESTS += tests/verify/experts.test
tests_verify_experts_test_SOURCES = tests/verify/experts.c tests/verify/queue_device.c \
	tests/verify/queue_device.h
