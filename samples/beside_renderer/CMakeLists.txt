# A project of its own: cmake -S . -B build -DCMAKE_PREFIX_PATH=<where Kiln is installed>
# It draws with D3D12 on Windows, and with Vulkan elsewhere.
cmake_minimum_required(VERSION 3.22)
project(beside_renderer LANGUAGES CXX)

if(NOT TARGET kiln::kiln)
  find_package(kiln REQUIRED)
endif()
find_package(Threads REQUIRED)

if(NOT WIN32)
  # Inside Kiln's own build, the headers are among those that it fetched, and the sample is optional.
  if(PROJECT_IS_TOP_LEVEL)
    set(required REQUIRED)
  endif()
  find_path(Vulkan_INCLUDE_DIR vulkan/vulkan.h HINTS ${headers_prefix}/include ${required})
  find_library(Vulkan_LIBRARY NAMES vulkan libvulkan.so.1 ${required})
  find_program(GLSLANG NAMES glslangValidator glslang ${required})
  if(NOT (Vulkan_INCLUDE_DIR AND Vulkan_LIBRARY AND GLSLANG))
    return()
  endif()
endif()

add_executable(beside_renderer main.cpp filter.cpp speaker.cpp report.cpp)
target_compile_features(beside_renderer PRIVATE cxx_std_20)
target_link_libraries(beside_renderer PRIVATE kiln::kiln Threads::Threads)

if(WIN32)
  target_sources(beside_renderer PRIVATE d3d12_renderer.cpp)
  target_link_libraries(beside_renderer PRIVATE d3d12 dxgi dxguid)
else()
  # While configuring, so that linters find the headers before any build.
  foreach(stage vert frag)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS scene.${stage})
    execute_process(COMMAND ${GLSLANG} --quiet -V --vn scene_${stage} -o scene_${stage}.h ${CMAKE_CURRENT_SOURCE_DIR}/scene.${stage}
      WORKING_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR} COMMAND_ERROR_IS_FATAL ANY)
  endforeach()
  target_sources(beside_renderer PRIVATE vulkan_device.cpp vulkan_renderer.cpp)
  target_include_directories(beside_renderer SYSTEM PRIVATE ${Vulkan_INCLUDE_DIR} ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(beside_renderer PRIVATE ${Vulkan_LIBRARY})
endif()
