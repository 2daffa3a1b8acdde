libcore_la_SOURCES += \
	kernels/blas/blas.c kernels/blas/blas.h kernels/blas/dense.c kernels/blas/exllama.c \
	kernels/blas/exllama.h kernels/blas/groupwise.c kernels/blas/groupwise.h \
	kernels/blas/orbit.c kernels/blas/panels.c kernels/blas/panels.h kernels/blas/products.c \
	kernels/blas/products.h
