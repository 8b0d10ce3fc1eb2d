# One target for each source directory. A target can link only targets that are already defined, and
# its files can include only directories that it links, so a directory cycle does not build.

# Sets `output` to the .h, .cc and .cu files of `directory`, without those that match `exclude_regex`.
# Without CUDA, .cu files and cuda_*.cc files are omitted too.
function(kvkeep_list_sources output directory exclude_regex)
  file(GLOB sources CONFIGURE_DEPENDS ${directory}/*.h ${directory}/*.cc ${directory}/*.cu)
  if(exclude_regex)
    list(FILTER sources EXCLUDE REGEX "/(${exclude_regex})$")
  endif()
  if(NOT KVKEEP_WITH_CUDA)
    list(FILTER sources EXCLUDE REGEX "(\\.cu|/cuda_[a-z_]+\\.cc)$")
  endif()
  set(${output} ${sources} PARENT_SCOPE)
endfunction()

# Fails the build if a file in `directory` includes a header from a directory that `target` does not
# link, directly or transitively. The remaining arguments are the libraries that `target` links.
function(kvkeep_check_includes target directory)
  cmake_path(ABSOLUTE_PATH directory NORMALIZE)
  cmake_path(RELATIVE_PATH directory BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE allowed)
  list(FILTER ARGN INCLUDE REGEX "^kvkeep_")
  foreach(library IN LISTS ARGN)
    if(NOT TARGET ${library})
      message(FATAL_ERROR "${target} links ${library}, which is not defined yet. A directory can "
        "depend only on directories that are defined before it")
    endif()
    get_property(directories TARGET ${library} PROPERTY KVKEEP_ALLOWED_DIRECTORIES)
    list(APPEND allowed ${directories})
  endforeach()
  list(REMOVE_DUPLICATES allowed)
  set_property(TARGET ${target} PROPERTY KVKEEP_ALLOWED_DIRECTORIES ${allowed})

  set(script ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/check_includes.cmake)
  kvkeep_list_sources(sources ${directory} "")
  add_custom_command(OUTPUT ${target}.includes DEPENDS ${sources} ${script}
    COMMAND ${CMAKE_COMMAND} "-DFILES=${sources}" "-DALLOWED_DIRECTORIES=${allowed}" -P ${script}
    COMMAND ${CMAKE_COMMAND} -E touch ${target}.includes
    COMMENT "Checking the includes of ${target}" VERBATIM)
  add_custom_target(${target}_includes DEPENDS ${target}.includes)
  add_dependencies(${target} ${target}_includes)
endfunction()

# kvkeep_add_library(target directory [EXCLUDE regex] [PUBLIC libraries...] [PRIVATE libraries...])
# Adds a static library of the files in `directory`.
function(kvkeep_add_library target directory)
  cmake_parse_arguments(PARSE_ARGV 2 ARG "" "EXCLUDE" "PUBLIC;PRIVATE")
  kvkeep_list_sources(sources ${directory} "${ARG_EXCLUDE}")
  add_library(${target} STATIC ${sources})
  target_link_libraries(${target} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
  kvkeep_check_includes(${target} ${directory} ${ARG_PUBLIC} ${ARG_PRIVATE})
endfunction()

# kvkeep_add_source_set(target directory libraries...)
# Adds the files in `directory` as sources of the library that links `target` privately.
function(kvkeep_add_source_set target directory)
  kvkeep_list_sources(sources ${directory} "")
  add_library(${target} INTERFACE)
  target_sources(${target} INTERFACE ${sources})
  target_link_libraries(${target} INTERFACE ${ARGN})
  kvkeep_check_includes(${target} ${directory} ${ARGN})
endfunction()
