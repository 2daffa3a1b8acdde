#!/usr/bin/env bash
plugin=$builddir/tests/specimens/gpu.so
[ -f "$plugin" ] || { echo "1..0 # SKIP built without CUDA"; exit; }
exec "$builddir/tests/specimens/specimens" "$plugin" faulty
