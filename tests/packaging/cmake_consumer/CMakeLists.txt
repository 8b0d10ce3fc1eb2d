# A standalone project that test_packages.py builds against an installed kvkeep.
cmake_minimum_required(VERSION 4.4)
project(engine LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)  # The oldest C++ standard that kvkeep's headers support.

find_package(kvkeep REQUIRED)
add_executable(engine engine.cc)
target_link_libraries(engine PRIVATE kvkeep::client)
