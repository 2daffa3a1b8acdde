# Another project's CMakeLists.txt, whose `ctest` runs quantcheck on its kernel.
cmake_minimum_required(VERSION 3.18)
project(my_kernels C)

find_package(quantcheck 0.2 REQUIRED)

add_library(kernel MODULE ../plugin_cpu.c)
target_link_libraries(kernel PRIVATE quantcheck::headers)

enable_testing()
add_test(NAME kernel COMMAND quantcheck::command verify $<TARGET_FILE:kernel> ${VERIFY_FLAGS})
