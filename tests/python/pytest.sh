#!/usr/bin/env bash
# Runs the binding's tests on the build tree. PYTHON chooses the interpreter.

skip_all() { echo "1..0 # SKIP $*"; exit 0; }

[[ $INSTRUMENT_FLAGS != *sanitize* ]] || skip_all "Python cannot load a sanitized library"
for python in ${PYTHON:-python3 /usr/bin/python3} ""; do
    [ -n "$python" ] || skip_all "no Python has pytest and numpy (python3-pytest, python3-numpy)"
    "$python" -c 'import numpy, pytest' 2>/dev/null && break
done

export QUANTCHECK_LIBRARY=$builddir/.libs/libquantcheck.so
export PYTHONPATH=$srcdir/python:$srcdir/tests/python PYTHONDONTWRITEBYTECODE=1
exec "$python" -m pytest -p no:terminal -p no:cacheprovider -p tap_report "$srcdir/tests/python"
