# Each sample is a project of its own. Here they are built with Kiln, for the tests to run.
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
file(GLOB projects CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(project IN LISTS projects)
  cmake_path(GET project PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
