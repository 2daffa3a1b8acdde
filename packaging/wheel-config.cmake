# pip puts this file under the environment's share/, where CMake looks. The real one is inside the
# Python package, whose place only Python knows.
get_filename_component(_quantcheck_command "${CMAKE_CURRENT_LIST_DIR}/../../../bin/quantcheck" ABSOLUTE)
execute_process(COMMAND "${_quantcheck_command}" --prefix
  OUTPUT_VARIABLE _quantcheck_prefix OUTPUT_STRIP_TRAILING_WHITESPACE)
if(_quantcheck_prefix)
  include("${_quantcheck_prefix}/lib/cmake/quantcheck/quantcheck-config.cmake")
else()
  set(quantcheck_FOUND FALSE)
  set(quantcheck_NOT_FOUND_MESSAGE "`${_quantcheck_command} --prefix` failed")
endif()
