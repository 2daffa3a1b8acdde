#!/usr/bin/env bash
plugin=$builddir/tests/kernels/gpu.so
[ -f "$plugin" ] || { echo "1..0 # SKIP built without CUDA"; exit; }
exec "$builddir/tests/kernels/specimens" "$plugin" faulty
