# Runs at install time. Copies the shared libraries that the binaries load, so that a package needs
# only the C and C++ runtimes of the target host.
cmake_policy(VERSION 4.4)

function(get_installed_path out path)
  cmake_path(ABSOLUTE_PATH CMAKE_INSTALL_PREFIX OUTPUT_VARIABLE prefix)
  cmake_path(ABSOLUTE_PATH path BASE_DIRECTORY ${prefix})
  set(${out} $ENV{DESTDIR}${path} PARENT_SCOPE)
endfunction()

function(find_libraries out)
  file(GET_RUNTIME_DEPENDENCIES ${ARGN}
    PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\\+\\+)\\.so"
    RESOLVED_DEPENDENCIES_VAR found)
  set(${out} ${found} PARENT_SCOPE)
endfunction()

# Resolves symbolic links, which a wheel cannot contain, and copies each library's Debian copyright file.
function(copy_libraries directory prefix)
  file(MAKE_DIRECTORY ${directory}/licenses)
  foreach(library IN LISTS ARGN)
    cmake_path(GET library FILENAME name)
    file(COPY_FILE ${library} ${directory}/${prefix}${name})
    # dpkg-query looks up an exact path at once, but scans every installed file for a pattern. It
    # lists a file under /lib or /usr/lib, which are the same directory.
    file(REAL_PATH ${library} path)
    string(REGEX REPLACE "^/usr/" "/" path_without_usr ${path})
    list(APPEND paths ${path} ${path_without_usr})
  endforeach()
  execute_process(COMMAND dpkg-query --search ${paths} OUTPUT_VARIABLE lines ERROR_QUIET)
  string(REGEX MATCHALL "\n[^: ]+" packages "\n${lines}")
  list(TRANSFORM packages STRIP)
  foreach(package IN LISTS packages)
    if(EXISTS /usr/share/doc/${package}/copyright)
      file(COPY_FILE /usr/share/doc/${package}/copyright ${directory}/licenses/${package})
    endif()
  endforeach()
endfunction()

# Also copies the compiler's C++ library, which is newer than that of most hosts.
function(bundle_for_programs directory compiler strip)
  get_installed_path(directory ${directory})
  find_libraries(libraries EXECUTABLES ${ARGN})
  execute_process(COMMAND ${compiler} -print-file-name=libstdc++.so.6
    OUTPUT_VARIABLE cxx_library OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  copy_libraries(${directory} "" ${libraries} ${cxx_library})
  # No Debian package owns this copy, but the distribution's libstdc++ has the same license.
  if(EXISTS /usr/share/doc/libstdc++6/copyright)
    file(COPY_FILE /usr/share/doc/libstdc++6/copyright ${directory}/licenses/libstdc++6)
  endif()
  execute_process(COMMAND ${strip} ${directory}/libstdc++.so.6 COMMAND_ERROR_IS_FATAL ANY)
endfunction()

# A process loads one library for each soname, and Python has its own OpenSSL and zlib, so the
# copies are renamed. The module must already be installed beside `directory`.
function(bundle_for_module directory module patchelf)
  get_installed_path(directory ${directory})
  find_libraries(libraries MODULES ${module})
  copy_libraries(${directory} kvkeep- ${libraries})
  foreach(library IN LISTS libraries)
    cmake_path(GET library FILENAME name)
    list(APPEND renames --replace-needed ${name} kvkeep-${name})
    list(APPEND copies ${directory}/kvkeep-${name})
    execute_process(COMMAND ${patchelf} --set-soname kvkeep-${name} ${directory}/kvkeep-${name}
      COMMAND_ERROR_IS_FATAL ANY)
  endforeach()
  cmake_path(GET module FILENAME name)
  foreach(file ${directory}/../${name} ${copies})
    execute_process(COMMAND ${patchelf} ${renames} ${file} COMMAND_ERROR_IS_FATAL ANY)
  endforeach()
endfunction()
