# A project of its own: cmake -S . -B build -DCMAKE_PREFIX_PATH=<where Kiln is installed>
cmake_minimum_required(VERSION 3.22)
project(hello_engine LANGUAGES CXX)

if(NOT TARGET kiln::kiln)
  find_package(kiln REQUIRED)
endif()
add_executable(hello_engine hello_engine.cpp)
target_link_libraries(hello_engine PRIVATE kiln::kiln)
