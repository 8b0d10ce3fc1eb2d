# The install components. `libraries` and `python` are installed only when requested by name.
#   programs     kvkeepd, kvkeep, its shell completion, and the files of deploy/
#   development  the C++ client, for find_package(kvkeep)
#   libraries    copies of the shared libraries that the programs load, in lib/kvkeep
#   python       the extension, with copies of its own

include(CMakePackageConfigHelpers)

# DT_RPATH, unlike DT_RUNPATH, also applies to the dependencies of the bundled libraries.
function(kvkeep_set_rpath directory)
  foreach(target IN LISTS ARGN)
    set_target_properties(${target} PROPERTIES
      INSTALL_RPATH $ORIGIN/${directory} INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)
    target_link_options(${target} PRIVATE LINKER:--disable-new-dtags)
  endforeach()
endfunction()

function(kvkeep_install_code component code)
  install(CODE "include([[${CMAKE_CURRENT_FUNCTION_LIST_DIR}/bundle.cmake]])\n${code}"
    COMPONENT ${component} EXCLUDE_FROM_ALL)
endfunction()

install(DIRECTORY deploy/ DESTINATION ${CMAKE_INSTALL_DATADIR}/kvkeep/deploy
  PATTERN cmake EXCLUDE PATTERN compose.yaml EXCLUDE PATTERN package* EXCLUDE)
# Under /usr/local these are on systemd's search path, where a copy of kvkeep@.service finds them.
if(NOT SKBUILD)
  install(FILES deploy/kvkeep-keeper@.service DESTINATION lib/systemd/system)
  install(FILES deploy/kvkeep-keeper.service DESTINATION lib/systemd/user)
endif()
install(DIRECTORY proto/kvkeep DESTINATION ${CMAKE_INSTALL_DATADIR}/kvkeep/proto)

foreach(file bash-completion/completions/kvkeep zsh/site-functions/_kvkeep
    fish/vendor_completions.d/kvkeep.fish)
  string(REGEX MATCH "^[a-z]+" shell ${file})
  cmake_path(GET file PARENT_PATH directory)
  cmake_path(GET file FILENAME name)
  install(CODE "execute_process(COMMAND [[$<TARGET_FILE:kvkeep>]] completion ${shell}
    OUTPUT_FILE [[${PROJECT_BINARY_DIR}/deploy/${name}]] COMMAND_ERROR_IS_FATAL ANY)")
  install(FILES ${PROJECT_BINARY_DIR}/deploy/${name} DESTINATION ${CMAKE_INSTALL_DATADIR}/${directory})
endforeach()

if(SKBUILD)  # `pip install --target` would drop lib/.
  kvkeep_set_rpath(../libexec/kvkeep kvkeepd kvkeep)
  set(bundle ${SKBUILD_DATA_DIR}/libexec/kvkeep)
else()
  kvkeep_set_rpath(../lib/kvkeep kvkeepd kvkeep)
  set(bundle lib/kvkeep)
endif()
kvkeep_install_code(libraries
  "bundle_for_programs([[${bundle}]] [[${CMAKE_CXX_COMPILER}]] [[${CMAKE_STRIP}]]
    [[$<TARGET_FILE:kvkeepd>]] [[$<TARGET_FILE:kvkeep>]])")

if(SKBUILD)
  find_program(PATCHELF patchelf REQUIRED NO_CACHE)
  kvkeep_set_rpath(_libs kvkeep_python)
  # PyTorch may have loaded the host's older libstdc++ already, so the module links it statically.
  target_link_options(kvkeep_python PRIVATE -static-libstdc++)
  install(TARGETS kvkeep_python DESTINATION kvkeep COMPONENT python EXCLUDE_FROM_ALL)
  kvkeep_install_code(python
    "bundle_for_module(kvkeep/_libs [[$<TARGET_FILE:kvkeep_python>]] [[${PATCHELF}]])")
endif()

# Exports a library and the kvkeep libraries that it links, as kvkeep::client and so on.
function(kvkeep_export target)
  get_target_property(exported ${target} EXPORT_NAME)
  if(exported)
    return()
  endif()
  string(REGEX REPLACE "^kvkeep_" "" name ${target})
  set_property(TARGET ${target} PROPERTY EXPORT_NAME ${name})
  # C++20, so that an engine's .cu files can include these headers.
  target_compile_features(${target} INTERFACE $<INSTALL_INTERFACE:cxx_std_20>)
  foreach(property INTERFACE_INCLUDE_DIRECTORIES INTERFACE_SYSTEM_INCLUDE_DIRECTORIES)
    get_property(directories TARGET ${target} PROPERTY ${property})
    list(TRANSFORM directories REPLACE "^(.+)$" "$<BUILD_INTERFACE:\\1>")
    set_property(TARGET ${target} PROPERTY ${property} ${directories})
  endforeach()
  install(TARGETS ${target} EXPORT kvkeep-targets COMPONENT development
    INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/kvkeep)
  get_property(links TARGET ${target} PROPERTY INTERFACE_LINK_LIBRARIES)
  string(REGEX MATCHALL "kvkeep_[a-z0-9_]+" dependencies "${links}")
  foreach(link IN LISTS dependencies)
    kvkeep_export(${link})
  endforeach()
endfunction()

kvkeep_export(kvkeep_client)
set(include_directory ${CMAKE_INSTALL_INCLUDEDIR}/kvkeep)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS deploy/cmake/public_headers.txt)
file(STRINGS deploy/cmake/public_headers.txt public_headers)
foreach(header IN LISTS public_headers)
  cmake_path(GET header PARENT_PATH directory)
  install(FILES ${header} DESTINATION ${include_directory}/${directory} COMPONENT development)
endforeach()
install(DIRECTORY ${PROJECT_BINARY_DIR}/proto/kvkeep DESTINATION ${include_directory}
  COMPONENT development FILES_MATCHING PATTERN *.h PATTERN local.* EXCLUDE PATTERN stored.* EXCLUDE)

set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/kvkeep)
install(EXPORT kvkeep-targets NAMESPACE kvkeep:: DESTINATION ${config_dir} COMPONENT development)
configure_file(deploy/cmake/kvkeep-config.cmake.in deploy/kvkeep-config.cmake @ONLY)
write_basic_package_version_file(deploy/kvkeep-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/deploy/kvkeep-config.cmake
  ${PROJECT_BINARY_DIR}/deploy/kvkeep-config-version.cmake
  DESTINATION ${config_dir} COMPONENT development)
