# Fragments add their .cu and .cuh files to cuda_so_SOURCES, outside any conditional.
cuda_so_SOURCES =

if HAVE_CUDA
module_PROGRAMS += cuda.so
BUILT_MODULES += .libs/quantcheck/cuda.so
endif
cuda_so_LDADD =
cuda_so_LINK = $(AM_V_CCLD)$(NVCC) -shared $(CUDA_ARCH_FLAGS) -lcublas \
	-Xlinker -rpath,$(CUDA_LIBDIR) -Xlinker --exclude-libs,ALL -o $@

.cu.o:
	$(AM_V_CC)$(NVCC) -std=c++17 -O3 $(CUDA_ARCH_FLAGS) -I$(srcdir)/include -I$(srcdir) \
		-Xcompiler -fPIC,-fvisibility=hidden,-Wall $(NVCCFLAGS) -MMD -MP -MF $(@:.o=.d) -c $< -o $@
-include $(cuda_so_OBJECTS:.o=.d)
CLEANFILES += $(cuda_so_OBJECTS:.o=.d)

.libs/quantcheck/cuda.so: cuda.so
	$(AM_V_GEN)$(MKDIR_P) $(@D) && ln -sf ../../cuda.so $@
