cmake_minimum_required(VERSION 3.25)
project(restride VERSION 0.1.0 LANGUAGES CXX)

option(RESTRIDE_BUILD_PYTHON "Build the Python module (pip always does)" OFF)
option(RESTRIDE_BUILD_TESTS "Build the C++ tests" OFF)
option(RESTRIDE_BUILD_BENCHMARKS "Build the C++ benchmarks" OFF)
option(RESTRIDE_BUILD_FUZZER "Build the fuzzers (needs Clang)" OFF)
option(RESTRIDE_WERROR "Treat warnings as errors" OFF)
option(RESTRIDE_BUILD_BY_FOLDER "Compile each folder as one unit" ON)
string(COMPARE EQUAL "${CMAKE_SYSTEM_PROCESSOR}" x86_64 is_x86)
option(RESTRIDE_GENERATE_LOOPS "Generate the loops of formulas at run time, with Xbyak" ${is_x86})
set(RESTRIDE_SYCL_COMPILER "" CACHE STRING "icpx, to build the module for Intel GPUs")
set(RESTRIDE_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # Without the sloppiness, ccache passes over whatever uses a precompiled header. With the base
  # folder, checkouts share objects.
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_SLOPPINESS=pch_defines,time_macros
                                  CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${CCACHE})
endif()
# Each target precompiles these. Parsing them is half the time of most files.
set(common_headers <algorithm> <array> <atomic> <bit> <chrono> <cmath> <deque> <filesystem> <functional>
                   <list> <map> <memory> <mutex> <numeric> <optional> <set> <span> <string> <thread>
                   <unordered_map> <variant> <vector> <fmt/core.h>)
# Compiles each folder of a target's sources as one unit, in about half the time. So the files of a
# folder cannot use one private name for two things. Sources with options of their own stay apart.
function(compile_by_folder target)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    string(MAKE_C_IDENTIFIER "${folder}" group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP "${group}")
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${RESTRIDE_BUILD_BY_FOLDER} UNITY_BUILD_MODE GROUP)
endfunction()
if(RESTRIDE_SANITIZE)
  add_compile_options(-fsanitize=${RESTRIDE_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${RESTRIDE_SANITIZE})
endif()

include(cmake/Dependencies.cmake)
include(GNUInstallDirs)

add_library(restride_warnings INTERFACE)
target_compile_options(restride_warnings INTERFACE -Wall -Wextra -Wshadow
                       $<$<BOOL:${RESTRIDE_WERROR}>:-Werror>)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # It takes the sources that a folder's unit includes for headers.
  target_compile_options(restride_warnings INTERFACE -Wno-subobject-linkage)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # GCC 12 sees an overlap in "literal" + std::string (its bug 105329).
  target_compile_options(restride_warnings INTERFACE -Wno-restrict)
endif()

if(RESTRIDE_SYCL_COMPILER)
  include(cmake/Sycl.cmake)
endif()
# Its interface is private, so it has the version in its name.
set(sycl_module ${PROJECT_BINARY_DIR}/src/librestride-sycl-${PROJECT_VERSION}.so)
add_subdirectory(src)
if(SKBUILD OR RESTRIDE_BUILD_PYTHON)
  add_subdirectory(python/binding)
endif()
if(RESTRIDE_BUILD_TESTS)
  enable_testing()
  set(outside_library ${PROJECT_BINARY_DIR}/tests/liboutside.so)
  add_subdirectory(tests/cpp)
  if(RESTRIDE_SYCL_COMPILER)
    add_subdirectory(tests/sycl)
  endif()
endif()
if(RESTRIDE_BUILD_FUZZER)
  add_subdirectory(tests/fuzz)
endif()
if(RESTRIDE_BUILD_BENCHMARKS)
  add_subdirectory(bench)
endif()
