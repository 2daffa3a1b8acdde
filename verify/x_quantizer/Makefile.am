libcore_la_SOURCES += verify/x_quantizer/answer.c verify/x_quantizer/blocks.c \
	verify/x_quantizer/fill.c verify/x_quantizer/suite.c verify/x_quantizer/x_quantizer.h
