# Programs that the Python tests start, on Linux and under Wine.
add_executable(ort_host ort_host.cpp)
target_link_libraries(ort_host PRIVATE kiln_core)
if(MINGW)
  target_link_options(ort_host PRIVATE -municode)
endif()
