# Another project's CMakeLists.txt, whose `ctest` runs quantcheck on its kernel.
cmake_minimum_required(VERSION 3.18)
project(my_kernels C)

find_package(PkgConfig REQUIRED)
pkg_check_modules(QUANTCHECK REQUIRED quantcheck)
find_program(QUANTCHECK_COMMAND quantcheck REQUIRED)

add_library(kernel MODULE ../plugin_cpu.c)
target_include_directories(kernel PRIVATE ${QUANTCHECK_INCLUDE_DIRS})

enable_testing()
add_test(NAME kernel COMMAND ${QUANTCHECK_COMMAND} verify $<TARGET_FILE:kernel> ${VERIFY_FLAGS})
