find_package(GTest REQUIRED)

# One test program for each folder here, which mirrors a folder of src/.
file(GLOB folders CONFIGURE_DEPENDS LIST_DIRECTORIES true RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *)
foreach(folder IN LISTS folders)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(sources)
    add_executable(test_${folder} ${sources})
    target_include_directories(test_${folder} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
    target_link_libraries(test_${folder} PRIVATE kiln_core GTest::gmock GTest::gtest_main)
    if(folder STREQUAL "provider")
      target_link_libraries(test_${folder} PRIVATE kiln_provider)
    endif()
    # Beside the simulated driver, which Kiln loads only from its own folder.
    set_target_properties(test_${folder} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
    add_test(NAME ${folder} COMMAND test_${folder})
  endif()
endforeach()
