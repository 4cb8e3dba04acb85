cmake_minimum_required(VERSION 3.22)
project(kiln VERSION 0.1.0 LANGUAGES CXX)

option(KILN_BUILD_TESTS "Build the C++ unit tests and the samples" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
# Kiln loads the simulated driver only from its own folder, and Windows finds DLLs beside the program.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
set(CMAKE_MSVC_RUNTIME_LIBRARY "MultiThreaded$<$<CONFIG:Debug>:Debug>")

find_package(Threads REQUIRED)
include(cmake/headers.cmake)
include(cmake/compile_options.cmake)
include(cmake/version_resource.cmake)

add_subdirectory(src)
add_subdirectory(sim)
add_subdirectory(cli)
add_subdirectory(python)
include(cmake/package.cmake)

if(KILN_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/programs)
  add_subdirectory(tests/unit)
  add_subdirectory(samples)
endif()
