cmake_minimum_required(VERSION 3.25)
project(restride_example LANGUAGES CXX)

find_package(restride 0.1 REQUIRED)
add_executable(example example.cpp)
target_link_libraries(example PRIVATE restride::restride)
