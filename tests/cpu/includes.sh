#!/usr/bin/env bash
# The CPU backends' files depend on one another in one direction only.
. "$srcdir/tests/support/tap.sh"

# A source and its header count as one module.
no_module_includes_one_that_includes_it() {
    (cd "$srcdir" && grep -H '^#include "kernels/' kernels/{host,blas,x86}/*.[ch]) |
        sed -E 's/\.[ch]:#include "/ /; s/\.h"$//' >edges
    contains edges "kernels/host/table kernels/host/loop"
    run 0 tsort edges
}

run_tests no_module_includes_one_that_includes_it
