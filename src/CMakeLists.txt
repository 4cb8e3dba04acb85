# Everything but the ONNX Runtime plugin's own folder, so that unit tests can link it.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS *.cpp)
list(FILTER core_sources EXCLUDE REGEX "/src/provider/")

add_library(kiln_core STATIC ${core_sources})
target_include_directories(kiln_core PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(kiln_core PUBLIC kiln_headers kiln_compile_options Threads::Threads ${CMAKE_DL_LIBS})
