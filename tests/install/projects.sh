# shellcheck shell=bash
# Sourced: tests that build other people's projects against the quantcheck on PATH, however it was
# installed.

# configure_project STATUS VERSION: a CMake project that links the library, and asks for VERSION.
configure_project() {
    command -v cmake >/dev/null || skip "cmake is not installed"
    cat >CMakeLists.txt <<PROJECT
cmake_minimum_required(VERSION 3.19)
project(user C)
find_package(quantcheck $2 REQUIRED)
find_package(quantcheck REQUIRED)
add_executable(multiply "$srcdir/examples/multiply.c")
target_link_libraries(multiply PRIVATE quantcheck::quantcheck m)
add_library(kernel MODULE "$srcdir/examples/plugin_cpu.c")
target_link_libraries(kernel PRIVATE quantcheck::headers)
enable_testing()
add_test(NAME multiply COMMAND multiply)
add_test(NAME kernel COMMAND quantcheck::command verify \$<TARGET_FILE:kernel> --shape 3,32,128)
PROJECT
    run "$1" cmake -S . -B build
}

cmake_finds_the_library_the_headers_and_the_command() {
    configure_project 0 "$(quantcheck --version | cut -d' ' -f2) EXACT"
    run 0 cmake --build build
    run 0 ctest --test-dir build --output-on-failure
    contains out "0 tests failed out of 2"
}

cmake_compares_versions() {
    configure_project 0 0.1
    configure_project 0 "0.1...<99"
    configure_project 1 99
    contains err 'compatible with requested version "99"'
    configure_project 1 "0.1...<0.2"
    contains err 'compatible with requested version range'
}

the_prefix_holds_the_headers() {
    run 0 quantcheck --prefix
    cmp "$(cat out)/include/quantcheck/kernel.h" "$srcdir/include/quantcheck/kernel.h"
}

# shellcheck disable=SC2034
project_tests=(cmake_finds_the_library_the_headers_and_the_command cmake_compares_versions
    the_prefix_holds_the_headers)
