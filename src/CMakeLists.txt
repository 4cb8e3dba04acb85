# Everything but the ONNX Runtime plugin and the C API, so that unit tests can link it.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS *.cpp)
list(FILTER core_sources EXCLUDE REGEX "/src/(provider|api)/")
if(WIN32)
  list(FILTER core_sources EXCLUDE REGEX "/src/base/linux/")
else()
  list(FILTER core_sources EXCLUDE REGEX "/src/base/windows/")
endif()

file(GLOB_RECURSE all_sources CONFIGURE_DEPENDS *.cpp *.hpp)
set(build_id_script ${PROJECT_SOURCE_DIR}/cmake/build_id.cmake)
add_custom_command(OUTPUT build_id.cpp DEPENDS ${all_sources} ${build_id_script} VERBATIM
  COMMAND ${CMAKE_COMMAND} -DSOURCE_DIR=${CMAKE_CURRENT_SOURCE_DIR} -DOUTPUT=build_id.cpp -P ${build_id_script})

add_library(kiln_settings INTERFACE)
target_include_directories(kiln_settings INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(kiln_settings INTERFACE kiln_headers kiln_compile_options kiln_sanitizers Threads::Threads ${CMAKE_DL_LIBS})

# A precompiled header serves one level of optimisation, so cold code has a target of its own.
file(GLOB_RECURSE cold_sources CONFIGURE_DEPENDS ops/*.cpp passes/*.cpp fusion/*.cpp kernels/*.cpp ptx/math_*.cpp
  generation/*model*.cpp generation/sampler.cpp model/onnx_writer.cpp model/onnx_functions.cpp model/regions.cpp
  model/counted_loops.cpp plan/compile.cpp plan/plan_builder.cpp plan/size_table.cpp runtime/tuning/*.cpp
  runtime/model/forecast.cpp runtime/diagnostics/report.cpp runtime/kernels/block_scaled_check.cpp
  runtime/kernels/instruments.cpp runtime/kernels/rate_kernels.cpp model/sensitive_values.cpp target/measured.cpp)
list(REMOVE_ITEM core_sources ${cold_sources})
add_library(kiln_cold_core OBJECT ${cold_sources})
target_link_libraries(kiln_cold_core PRIVATE kiln_settings kiln_cold_code)
kiln_precompile(kiln_cold_core)

add_library(kiln_core STATIC ${core_sources} ${CMAKE_CURRENT_BINARY_DIR}/build_id.cpp)
target_link_libraries(kiln_core PUBLIC kiln_settings PRIVATE kiln_cold_core)
kiln_precompile(kiln_core)

set_source_files_properties(runtime/diagnostics/report.cpp PROPERTIES COMPILE_DEFINITIONS KILN_VERSION="${PROJECT_VERSION}")

file(GLOB provider_sources CONFIGURE_DEPENDS api/*.cpp provider/*.cpp)
file(GLOB cold_provider_sources CONFIGURE_DEPENDS api/selftest*.cpp api/outline*.cpp api/explain.cpp api/network.cpp
  api/building.cpp api/options.cpp api/builder_flags.cpp api/config.cpp api/engine_weights.cpp provider/ep_context.cpp
  provider/interop.cpp provider/trt_*.cpp)
set_source_files_properties(${cold_provider_sources} PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_OPTIONS $<TARGET_PROPERTY:kiln_cold_code,INTERFACE_COMPILE_OPTIONS>)
add_library(kiln_provider OBJECT ${provider_sources})
target_include_directories(kiln_provider PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(kiln_provider PUBLIC KILN_BUILDING_LIBRARY PRIVATE KILN_VERSION="${PROJECT_VERSION}")
target_link_libraries(kiln_provider PUBLIC kiln_core)
kiln_reuse_precompiled(kiln_provider kiln_core)

add_library(onnxruntime_providers_kiln SHARED)
target_link_libraries(onnxruntime_providers_kiln PRIVATE kiln_provider)
target_include_directories(onnxruntime_providers_kiln INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(onnxruntime_providers_kiln INTERFACE cxx_std_17)
set_target_properties(onnxruntime_providers_kiln PROPERTIES EXPORT_NAME kiln)
add_library(kiln::kiln ALIAS onnxruntime_providers_kiln)
kiln_add_version_resource(onnxruntime_providers_kiln onnxruntime_providers_kiln.dll
  "Kiln execution provider for ONNX Runtime")
if(WIN32)
  set_target_properties(onnxruntime_providers_kiln PROPERTIES PREFIX "")
else()
  # The library is never unloaded, because the host's threads keep its thread-local objects until they end.
  set(exports ${CMAKE_CURRENT_SOURCE_DIR}/provider/exports.map)
  target_link_options(onnxruntime_providers_kiln PRIVATE -static-libstdc++ -static-libgcc
    LINKER:--gc-sections,--as-needed,--version-script=${exports} LINKER:-z,nodelete)
  set_target_properties(onnxruntime_providers_kiln PROPERTIES LINK_DEPENDS ${exports})
endif()
