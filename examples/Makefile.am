# The manual's commands build and run these; see tests/manual/.
EXTRA_DIST += examples/integration examples/multiply.c examples/plugin_cpu.c examples/plugin_cuda.cu
