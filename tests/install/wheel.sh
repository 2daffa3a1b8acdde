#!/usr/bin/env bash
# The wheel of scripts/build-wheel, in a new Python environment. WHEEL is its absolute path.
. "$srcdir/tests/support/tap.sh"
. "$srcdir/tests/install/projects.sh"

if [ -z "${WHEEL:-}" ]; then
    echo "1..0 # SKIP WHEEL does not name a wheel from scripts/build-wheel"
    exit
fi
unset QUANTCHECK_MODULE_DIR QUANTCHECK_LIBRARY LD_LIBRARY_PATH PYTHONPATH MAKEFLAGS MAKELEVEL
venv=$(mktemp -d)
trap 'rm -rf "$venv"' EXIT
python3 -m venv "$venv" && "$venv/bin/pip" install --quiet --no-index "$WHEEL" >&2 || exit
PATH=$venv/bin:$PATH
prefix=$(quantcheck --prefix)
site_packages=$(realpath "$prefix/../..")

it_is_a_small_manylinux_wheel_for_any_python() {
    [[ $WHEEL == *-py3-none-manylinux* ]] || fail "its name is $WHEEL"
    [ "$(stat -c %s "$WHEEL")" -lt 50000000 ] || fail "it has 50 MB or more"
}

# The command and the worker bring the library, and so all that it loads.
it_loads_only_its_own_files_and_glibc() {
    ldd "$prefix/bin/quantcheck" "$prefix/lib/quantcheck/worker" | grep -F '=>' >loaded
    contains loaded "$prefix/bin/../lib/libquantcheck.so.1"
    run 1 grep -vE "=> $site_packages/|^\s*lib(c|m|dl|rt|pthread)\.so" loaded
}

it_holds_no_path_of_the_machine_that_built_it() {
    find "$prefix" "$site_packages/quantcheck.libs" -type f -exec readelf -d {} + 2>/dev/null |
        grep -oP 'path: \[\K[^]]*' | tr : '\n' >paths
    contains paths ORIGIN
    run 1 grep -vE '^[$]ORIGIN|^/usr/local/cuda/lib64$' paths
}

each_bundled_library_has_its_licence() {
    local file name
    for file in "$site_packages"/quantcheck.libs/* "$prefix"/lib/libgomp* "$prefix"/lib/quantcheck/*.so; do
        [ -e "$file" ] || continue
        case ${file##*/} in
        libquantcheck_blas*) name=OpenBLAS ;;
        libcjson*) name=cJSON ;;
        libpcre2*) name=PCRE2 ;;
        libgomp*) name=libgomp ;;
        cuda.so) name=CUDA ;;
        *) fail "$file is bundled, and has no licence" ;;
        esac
        run 0 grep -qiE 'licen[cs]e' "$site_packages"/quantcheck-*.dist-info/licenses/bundled/$name.txt
    done
}

the_vectors_pass_on_its_blas() {
    run 0 quantcheck vectors --backend blas --json
    json ".passed > 1000 and (.files[0].path | startswith(\"$prefix\"))"
}

python_loads_it() {
    run 0 python -c 'import quantcheck; print("quantcheck", quantcheck.__version__)'
    contains out "$(quantcheck --version)"
    contains "$venv/share/man/man1/quantcheck.1" "$(quantcheck --version)"
}

pkg_config_links_a_program_that_runs() {
    # shellcheck disable=SC2046
    run 0 cc "$srcdir/examples/multiply.c" -o multiply -lm \
        $(PKG_CONFIG_PATH=$prefix/lib/pkgconfig pkg-config --cflags --libs quantcheck)
    run 0 ./multiply
}

run_tests it_is_a_small_manylinux_wheel_for_any_python it_loads_only_its_own_files_and_glibc \
    it_holds_no_path_of_the_machine_that_built_it each_bundled_library_has_its_licence \
    the_vectors_pass_on_its_blas python_loads_it pkg_config_links_a_program_that_runs \
    "${project_tests[@]}"
