#!/usr/bin/env bash
# The faulty kernels take minutes, so two scripts share them.
[ -z "$INSTRUMENT_FLAGS" ] || { echo "1..0 # SKIP too slow in an instrumented build"; exit; }
exec "$builddir/tests/specimens/specimens" "$builddir/tests/specimens/.libs/cpu.so" faulty 2/2
