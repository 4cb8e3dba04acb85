# A project of its own: cmake -S . -B build -DCMAKE_PREFIX_PATH=<where Kiln is installed>
cmake_minimum_required(VERSION 3.22)
project(custom_ops LANGUAGES CXX)

if(NOT TARGET kiln::kiln)
  find_package(kiln REQUIRED)
endif()
# They take Kiln's headers, but do not link to it.
foreach(name IN ITEMS smoothstep histogram)
  add_library(${name}_op MODULE ${name}.cpp)
  target_include_directories(${name}_op PRIVATE $<TARGET_PROPERTY:kiln::kiln,INTERFACE_INCLUDE_DIRECTORIES>)
  target_compile_features(${name}_op PRIVATE cxx_std_17)
  set_target_properties(${name}_op PROPERTIES PREFIX "")
endforeach()
