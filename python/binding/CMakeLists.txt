find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
compile_by_folder(_core)
target_include_directories(_core PRIVATE .. ../restride/torch/sim)
target_link_libraries(_core PRIVATE restride_objects restride_warnings Python::NumPy)
# Python's header must come first.
target_precompile_headers(_core PRIVATE <nanobind/nanobind.h> ${common_headers})
if(TARGET restride_sycl)
  add_dependencies(_core restride_sycl)
endif()
# Calls inside the module need not go through its symbol table.
target_link_options(_core PRIVATE LINKER:-Bsymbolic)
set_target_properties(_core PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS _core DESTINATION restride COMPONENT python)
target_compile_definitions(_core PRIVATE RESTRIDE_VERSION="${PROJECT_VERSION}")

set(stubs _core.pyi _internal.pyi sparse.pyi)
list(TRANSFORM stubs PREPEND ${CMAKE_CURRENT_BINARY_DIR}/)
add_custom_command(OUTPUT ${stubs} DEPENDS _core ${PROJECT_SOURCE_DIR}/scripts/generate_stubs.py
                   COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/scripts/generate_stubs.py
                           $<TARGET_FILE:_core> ${CMAKE_CURRENT_BINARY_DIR})
add_custom_target(restride_python ALL DEPENDS ${stubs})
install(FILES ${stubs} DESTINATION restride COMPONENT python)
