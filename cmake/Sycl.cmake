# Libraries that RESTRIDE_SYCL_COMPILER builds, whatever builds the rest. They share C++ types with
# it, so they take the same standard library.
find_program(icpx NAMES ${RESTRIDE_SYCL_COMPILER} NO_CACHE REQUIRED)
cmake_path(GET icpx PARENT_PATH sycl_toolchain)
cmake_path(GET sycl_toolchain PARENT_PATH sycl_toolchain)
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-libgcc-file-name OUTPUT_VARIABLE gcc_folder)
cmake_path(GET gcc_folder PARENT_PATH gcc_folder)

# Kernels are SPIR-V, each by itself, so that a device compiles only those that are used. They round
# as the CPU's do.
set(sycl_flags -fsycl -fsycl-device-code-split=per_kernel -fno-sycl-instrument-device-code -O2 -fPIC
               -fp-model=precise -ffp-contract=off -Wno-overriding-option -foffload-fp32-prec-div
               -foffload-fp32-prec-sqrt --no-default-config --gcc-install-dir=${gcc_folder})

# From this folder's sources.
function(add_sycl_library target library)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  foreach(source ${sources})
    cmake_path(GET source STEM name)
    add_custom_command(OUTPUT ${name}.o DEPENDS ${source} DEPFILE ${name}.d COMMAND_EXPAND_LISTS
      COMMAND ${icpx} ${sycl_flags} -std=c++20 -fvisibility=hidden -fno-strict-aliasing
              -fno-sycl-id-queries-fit-in-int -Wall -Wextra -Wno-pass-failed -Wno-psabi -Wno-deprecated-declarations
              $<$<BOOL:${RESTRIDE_WERROR}>:-Werror> -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src
              -I${CMAKE_CURRENT_SOURCE_DIR} -MMD -MF ${name}.d -c ${source} -o ${name}.o)
    list(APPEND objects ${name}.o)
  endforeach()
  # The older kind of run path also serves the libraries that SYCL itself loads.
  add_custom_command(OUTPUT ${library} DEPENDS ${objects}
    COMMAND ${icpx} ${sycl_flags} -shared -fsycl-max-parallel-link-jobs=4
            -Wl,-rpath,${sycl_toolchain}/lib,--disable-new-dtags ${objects} -o ${library})
  add_custom_target(${target} ALL DEPENDS ${library})
endfunction()
