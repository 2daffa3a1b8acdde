#!/usr/bin/env bash
[ -z "$INSTRUMENT_FLAGS" ] || { echo "1..0 # SKIP too slow in an instrumented build"; exit; }
exec "$builddir/tests/specimens/specimens" "$builddir/tests/specimens/.libs/cpu.so" sound
