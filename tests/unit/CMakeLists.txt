find_package(GTest REQUIRED)

# One test program for each folder here, which mirrors a folder of src/.
file(GLOB folders CONFIGURE_DEPENDS LIST_DIRECTORIES true RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *)
foreach(folder IN LISTS folders)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(sources)
    add_executable(test_${folder} ${sources})
    target_include_directories(test_${folder} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
    target_link_libraries(test_${folder} PRIVATE kiln_core GTest::gmock GTest::gtest_main)
    if(folder STREQUAL "sim")
      target_include_directories(test_${folder} PRIVATE ${PROJECT_SOURCE_DIR})
      target_link_libraries(test_${folder} PRIVATE kiln_sim)
    endif()
    if(folder STREQUAL "ops")
      target_compile_definitions(test_${folder} PRIVATE KILN_OPERATORS_PAGE="${PROJECT_SOURCE_DIR}/docs/operators.md")
    endif()
    if(folder STREQUAL "api")
      target_link_libraries(test_${folder} PRIVATE kiln::kiln)
    endif()
    if(folder STREQUAL "provider")
      target_link_libraries(test_${folder} PRIVATE kiln_provider)
    endif()
    # Beside the simulated driver, which Kiln loads only from its own folder.
    set_target_properties(test_${folder} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
    add_test(NAME ${folder} COMMAND test_${folder})
  endif()
endforeach()

# The host's tests load the plugin into the ONNX Runtime library that the Python package carries.
find_package(Python COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(*u.find_spec('onnxruntime').submodule_search_locations)"
  OUTPUT_VARIABLE package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
cmake_path(CONVERT "${package}" TO_CMAKE_PATH_LIST package)
file(GLOB onnxruntime_library ${package}/capi/libonnxruntime.so* ${package}/capi/onnxruntime.dll)
list(APPEND onnxruntime_library onnxruntime-not-found)
list(GET onnxruntime_library 0 onnxruntime_library)
target_compile_definitions(test_host PRIVATE
  KILN_ONNXRUNTIME_LIBRARY="${onnxruntime_library}" KILN_PLUGIN_FILE="$<TARGET_FILE_NAME:onnxruntime_providers_kiln>")
add_dependencies(test_host onnxruntime_providers_kiln)
