add_executable(restride_small_calls small_calls.cpp)
target_link_libraries(restride_small_calls PRIVATE restride::restride restride_warnings
                      benchmark::benchmark_main)
