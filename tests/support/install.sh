# shellcheck shell=bash
# Sourced by the tests that need an installed tree.

# Installs into the temporary folder `stage`, away from the configured prefix. It sets `prefix` and
# `library`, and puts the tree on PATH and PKG_CONFIG_PATH.
stage_install() {
    unset QUANTCHECK_MODULE_DIR MAKEFLAGS MAKELEVEL
    stage=$(mktemp -d)
    trap 'rm -rf "$stage"' EXIT
    # libtool may relink in the build folder while it installs, so two tests must take turns.
    flock "$builddir/Makefile" make -s -C "$builddir" install DESTDIR="$stage" >&2 || exit
    command=$(find "$stage" -path '*/bin/quantcheck')
    prefix=${command%/bin/quantcheck}
    # shellcheck disable=SC2034
    library=$(find "$stage" -name libquantcheck.so.1)
    PKG_CONFIG_PATH=$(dirname "$(find "$stage" -name quantcheck.pc)")
    sed -i "s|^\([a-z_]*\)=/|\1=$stage/|" "$PKG_CONFIG_PATH/quantcheck.pc"
    export PATH=$prefix/bin:$PATH PKG_CONFIG_PATH
}
