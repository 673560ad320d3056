file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX /backends/sycl/module/)
if(RESTRIDE_GENERATE_LOOPS)
  list(FILTER sources EXCLUDE REGEX /backends/cpu/no_generator/)
else()
  list(FILTER sources EXCLUDE REGEX /backends/cpu/x86/)
endif()
file(GLOB kernels CONFIGURE_DEPENDS backends/cpu/kernels/*.cpp)

# What is known of model types is in data files, compiled in as lists of string literals.
function(embed_json name pattern)
  file(GLOB paths CONFIGURE_DEPENDS ${pattern})
  set(literals "")
  foreach(path ${paths})
    file(READ ${path} text)
    string(APPEND literals "R\"json(${text})json\",\n")
  endforeach()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${paths})
  file(CONFIGURE OUTPUT generated/${name} CONTENT "@literals@" @ONLY)
endfunction()
embed_json(builtin_rules.inc checkpoint/models/rules/*.json)
embed_json(builtin_float32.inc checkpoint/models/float32.json)

# So are the GPU kernels, with the headers that they include, for NVRTC.
file(GLOB shared_kernels CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} backends/gpu/kernels/*)
file(GLOB cuda_kernels CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} backends/cuda/kernels/*)
file(GLOB tasks CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} tasks/*.h)
set(kernel_files "")
foreach(path ${shared_kernels} ${cuda_kernels} ${tasks} core/numbers/extremes.h core/numbers/number_cast.h
             core/numbers/pointwise_traits.h core/numbers/scalar_ops.h
             core/unroll.h ../include/restride/core/export.h ../include/restride/core/pointwise.h)
  file(READ ${path} text)
  string(REGEX REPLACE "^(backends/cuda/kernels|\\.\\./include)/" "" name ${path})
  string(APPEND kernel_files "SourceFile{\"${name}\", R\"source(${text})source\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
endforeach()
file(CONFIGURE OUTPUT generated/kernel_files.inc CONTENT "@kernel_files@" @ONLY)

# Tests, benchmarks and the Python module link these objects and see the private headers.
add_library(restride_objects OBJECT ${sources})
compile_by_folder(restride_objects)
target_include_directories(restride_objects PUBLIC ${PROJECT_SOURCE_DIR}/include .
                           PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
target_link_libraries(restride_objects PUBLIC fmt::fmt hwy::hwy nlohmann_json::nlohmann_json
                      Threads::Threads ${CMAKE_DL_LIBS} PRIVATE restride_warnings)
if(RESTRIDE_GENERATE_LOOPS)
  target_link_libraries(restride_objects PRIVATE xbyak::xbyak)
endif()
# A fused multiply-add would round differently from target to target.
target_compile_options(restride_objects PRIVATE -ffp-contract=off -fno-semantic-interposition)
# The compiler turns a conditional on floats into a vector select only if comparisons cannot trap.
set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS -fno-trapping-math)
# With AddressSanitizer's checks inline, GCC takes eight times as long over these unrolled shuffles.
if(RESTRIDE_SANITIZE MATCHES address AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  set_property(SOURCE backends/cpu/kernels/permute.cpp APPEND PROPERTY COMPILE_OPTIONS
               --param=asan-instrumentation-with-call-threshold=0)
endif()
# Tasks reach the same bytes through several types.
set_source_files_properties(backends/cpu/tasks.cpp PROPERTIES COMPILE_OPTIONS -fno-strict-aliasing)
target_precompile_headers(restride_objects PRIVATE ${common_headers})
# A precompiled header serves one set of options.
set_source_files_properties(${kernels} backends/cpu/tasks.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
target_compile_definitions(restride_objects PRIVATE RESTRIDE_VERSION="${PROJECT_VERSION}"
                           RESTRIDE_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")

if(RESTRIDE_SYCL_COMPILER)
  add_subdirectory(backends/sycl/module)
endif()

add_library(restride SHARED)
add_library(restride::restride ALIAS restride)
target_link_libraries(restride PRIVATE restride_objects)
target_include_directories(restride INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(restride INTERFACE cxx_std_20)
set_target_properties(restride PROPERTIES VERSION ${PROJECT_VERSION}
                      SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
                      INSTALL_RPATH_USE_LINK_PATH ON)
# The pool's threads never exit, so their code must never be unloaded.
target_link_options(restride PRIVATE LINKER:-z,nodelete)

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/restride)
write_basic_package_version_file(restrideConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS restride EXPORT restride COMPONENT cpp)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/restride TYPE INCLUDE COMPONENT cpp)
install(EXPORT restride NAMESPACE restride:: FILE restrideConfig.cmake DESTINATION ${package_dir}
        COMPONENT cpp)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/restrideConfigVersion.cmake DESTINATION ${package_dir}
        COMPONENT cpp)
