if HAVE_X86
libcore_la_SOURCES += \
	kernels/x86/avx2.h kernels/x86/avx512.h kernels/x86/blocks.c kernels/x86/blocks.h \
	kernels/x86/groupwise.c kernels/x86/groupwise.h kernels/x86/groupwise_template.h \
	kernels/x86/int16_operands.h kernels/x86/int8_template.h kernels/x86/level.h \
	kernels/x86/panel_template.h kernels/x86/primitives_template.h kernels/x86/repack.c \
	kernels/x86/repack.h kernels/x86/vector.h kernels/x86/w4a4.c kernels/x86/x86.c \
	kernels/x86/x86.h kernels/x86/decode_template.h kernels/x86/forms.c kernels/x86/forms.h \
	kernels/x86/fused_template.h

# Only these files get an instruction set's flags, so the library loads on any x86-64.
x86_libraries = kernels/x86/libavx2.la kernels/x86/libavx512.la kernels/x86/libavx512_vnni.la
noinst_LTLIBRARIES += $(x86_libraries)
libcore_la_LIBADD += $(x86_libraries)

kernels_x86_libavx2_la_SOURCES = kernels/x86/avx2.c kernels/x86/avx2_bits.c
kernels_x86_libavx2_la_CFLAGS = $(AM_CFLAGS) -mavx2 -mfma -mf16c
kernels_x86_libavx512_la_SOURCES = kernels/x86/avx512.c
kernels_x86_libavx512_la_CFLAGS = $(kernels_x86_libavx2_la_CFLAGS) -mavx512f -mavx512bw
kernels_x86_libavx512_vnni_la_SOURCES = kernels/x86/avx512_vnni.c
kernels_x86_libavx512_vnni_la_CFLAGS = $(kernels_x86_libavx512_la_CFLAGS) -mavx512vnni
endif
