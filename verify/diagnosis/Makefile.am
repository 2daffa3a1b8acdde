libcore_la_SOURCES += verify/diagnosis/axis.c verify/diagnosis/axis.h \
	verify/diagnosis/cause.c verify/diagnosis/code_mistakes.c verify/diagnosis/conditions.c \
	verify/diagnosis/declaration.c verify/diagnosis/diagnosis.c verify/diagnosis/diagnosis.h \
	verify/diagnosis/exhibit.c verify/diagnosis/exhibit.h verify/diagnosis/hypothesis.h \
	verify/diagnosis/inquiry.c verify/diagnosis/inquiry.h verify/diagnosis/output_mistakes.c \
	verify/diagnosis/parameter_mistakes.c verify/diagnosis/places.c \
	verify/diagnosis/precision_mistakes.c verify/diagnosis/product.c verify/diagnosis/product.h \
	verify/diagnosis/quantizer_mistakes.c verify/diagnosis/readout.c verify/diagnosis/render.c \
	verify/diagnosis/rotation_mistakes.c verify/diagnosis/save.c verify/diagnosis/scene.c \
	verify/diagnosis/scene.h verify/diagnosis/shrink.c verify/diagnosis/sizes.c \
	verify/diagnosis/steps.h verify/diagnosis/sum_mistakes.c verify/diagnosis/symptoms.c \
	verify/diagnosis/view.c verify/diagnosis/view.h
