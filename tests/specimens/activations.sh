#!/usr/bin/env bash
# All of these kernels take minutes, so the seed chooses a quarter. `make power` runs every one.
[ -z "$INSTRUMENT_FLAGS" ] || { echo "1..0 # SKIP too slow in an instrumented build"; exit; }
exec "$builddir/tests/specimens/specimens" "$builddir/tests/specimens/.libs/activations.so" both \
    "$((${QUANTCHECK_TEST_SEED:-1} % 4 + 1))/4"
