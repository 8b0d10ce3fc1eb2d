# Runs at build time. Fails if one of FILES includes a project header outside ALLOWED_DIRECTORIES.
cmake_policy(VERSION 4.4)

foreach(file IN LISTS FILES)
  file(STRINGS ${file} headers REGEX "^#include \"(client|kernels|proto|server|tests)/")
  list(TRANSFORM headers REPLACE "^#include \"([^\"]+)\".*" "\\1")
  foreach(header IN LISTS headers)
    cmake_path(GET header PARENT_PATH directory)
    if(NOT directory IN_LIST ALLOWED_DIRECTORIES)
      message(SEND_ERROR "${file} includes ${header}, but its target does not link ${directory}")
    endif()
  endforeach()
endforeach()
