# The targets, which `./dev fuzz` links with libFuzzer and the ordinary build with a short test.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "_test\\.cpp$")
add_library(kiln_fuzz_targets OBJECT ${sources})
target_include_directories(kiln_fuzz_targets PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(kiln_fuzz_targets PUBLIC KILN_BUILDING_LIBRARY)
target_link_libraries(kiln_fuzz_targets PUBLIC kiln_core)
set(flag_sources ${PROJECT_SOURCE_DIR}/cli/console.cpp ${PROJECT_SOURCE_DIR}/cli/terminal.cpp
  ${PROJECT_SOURCE_DIR}/cli/values.cpp)

if(KILN_BUILD_FUZZERS)
  set(program kiln_fuzz)
  # Without the plugin's own sources, which no target reaches.
  file(GLOB api_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/api/*.cpp)
  add_executable(${program} ${flag_sources} ${api_sources})
  target_compile_definitions(${program} PRIVATE KILN_VERSION="${PROJECT_VERSION}")
  target_compile_options(kiln_fuzz_targets PRIVATE -fno-sanitize-coverage=inline-8bit-counters,pc-table)
  target_link_options(${program} PRIVATE -fsanitize=fuzzer)
else()
  find_package(GTest REQUIRED)
  set(program test_fuzzers)
  add_executable(${program} ${flag_sources} targets_test.cpp)
  target_link_libraries(${program} PRIVATE kiln_provider GTest::gtest_main)
  add_dependencies(${program} kiln_sim)
  add_test(NAME fuzzers COMMAND ${program})
endif()
target_link_libraries(${program} PRIVATE kiln_fuzz_targets)
# Beside the simulated driver.
set_target_properties(${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
