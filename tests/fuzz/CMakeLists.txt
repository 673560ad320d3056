# Only the parsers, so that the build is short.
file(GLOB_RECURSE core CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/core/*.cpp)
set(parsers checkpoint/stores/file.cpp checkpoint/stores/registry.cpp checkpoint/formats/json.cpp
            checkpoint/formats/pickle_limits.cpp checkpoint/formats/safetensors.cpp
            checkpoint/formats/shard_metadata.cpp plan/sharding/region.cpp)
list(TRANSFORM parsers PREPEND ${PROJECT_SOURCE_DIR}/src/)
add_library(parsers OBJECT ${core} ${parsers})
target_include_directories(parsers PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(parsers PUBLIC fmt::fmt nlohmann_json::nlohmann_json restride_warnings)
foreach(fuzzer header_fuzzer pickle_fuzzer)
  add_executable(${fuzzer} ${fuzzer}.cpp)
  target_link_libraries(${fuzzer} PRIVATE parsers)
  target_link_options(${fuzzer} PRIVATE -fsanitize=fuzzer)
endforeach()
