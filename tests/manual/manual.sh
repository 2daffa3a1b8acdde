#!/usr/bin/env bash
# Tests the manual against an installed tree. PYTHON chooses the interpreter, and arguments go to
# pytest. To test a wheel instead, run `pytest tests/manual` in the environment that has it.

skip_all() { echo "1..0 # SKIP $*"; exit 0; }

[ -z "$INSTRUMENT_FLAGS" ] || skip_all "plain programs cannot link an instrumented library"
for python in ${PYTHON:-python3 /usr/bin/python3} ""; do
    [ -n "$python" ] || skip_all "no Python has pytest and numpy (python3-pytest, python3-numpy)"
    "$python" -c 'import numpy, pytest' 2>/dev/null && break
done

. "$srcdir/tests/support/install.sh"
stage_install

# The package as a wheel lays it out, with the installed tree inside it.
mkdir "$stage/site"
cp -r "$srcdir/python/quantcheck" "$stage/site"
chmod -R u+w "$stage/site"
rm -rf "$stage/site/quantcheck/_native"
ln -s "$prefix" "$stage/site/quantcheck/_native"

export PYTHONPATH=$stage/site:$srcdir/tests/python QUANTCHECK_LIBRARY=$library PYTHONDONTWRITEBYTECODE=1
"$python" -m pytest -p no:terminal -p no:cacheprovider -p tap_report "$srcdir/tests/manual" "$@"
