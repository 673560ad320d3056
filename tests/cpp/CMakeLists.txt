set(RESTRIDE_EMULATION_COMPILER c++ CACHE STRING "Builds GPU kernels for the host, in tests")
set(RESTRIDE_EMULATED_KERNELS ${CMAKE_CURRENT_BINARY_DIR}/kernels CACHE PATH "Where those are kept")

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(restride_tests ${sources} ${PROJECT_SOURCE_DIR}/tests/fuzz/header_fuzzer.cpp)
compile_by_folder(restride_tests)
target_link_libraries(restride_tests PRIVATE restride_objects restride_warnings GTest::gtest_main)
target_compile_definitions(restride_tests PRIVATE FUZZ_SEEDS="${PROJECT_SOURCE_DIR}/tests/fuzz/seeds"
                           PROJECT_FOLDER="${PROJECT_SOURCE_DIR}" HOST_COMPILER="${RESTRIDE_EMULATION_COMPILER}"
                           EMULATED_KERNELS="${RESTRIDE_EMULATED_KERNELS}"
                           SYCL_MODULE="${sycl_module}" OUTSIDE_LIBRARY="${outside_library}")
target_include_directories(restride_tests PRIVATE emulated)
# The reference executor is the hot loop; the rest compiles faster unoptimized.
target_compile_options(restride_tests PRIVATE -O0)
set_source_files_properties(reference.cpp guarded_buffer.cpp PROPERTIES COMPILE_OPTIONS -O2
                            SKIP_PRECOMPILE_HEADERS ON)
target_precompile_headers(restride_tests PRIVATE <gtest/gtest.h> <random> ${common_headers})

include(GoogleTest)
gtest_discover_tests(restride_tests NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                     PROPERTIES TIMEOUT 600)
