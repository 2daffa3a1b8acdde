libcore_la_SOURCES += \
	kernels/blas/blas.c kernels/blas/blas.h kernels/blas/dense.c kernels/blas/exllama.c \
	kernels/blas/grouped.c kernels/blas/orbit.c kernels/blas/panels.c kernels/blas/panels.h \
	kernels/blas/products.h
