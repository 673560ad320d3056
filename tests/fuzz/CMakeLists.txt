# Only the parsers, so that the build is short.
file(GLOB_RECURSE core CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/core/*.cpp)
set(parsers checkpoint/stores/file.cpp checkpoint/formats/json.cpp checkpoint/formats/safetensors.cpp
            checkpoint/formats/shard_metadata.cpp plan/sharding/region.cpp)
list(TRANSFORM parsers PREPEND ${PROJECT_SOURCE_DIR}/src/)
add_executable(header_fuzzer header_fuzzer.cpp ${core} ${parsers})
target_include_directories(header_fuzzer PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(header_fuzzer PRIVATE fmt::fmt nlohmann_json::nlohmann_json restride_warnings)
target_link_options(header_fuzzer PRIVATE -fsanitize=fuzzer)
