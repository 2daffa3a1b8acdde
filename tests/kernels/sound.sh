#!/usr/bin/env bash
exec "$builddir/tests/kernels/specimens" "$builddir/tests/kernels/.libs/cpu.so" sound
