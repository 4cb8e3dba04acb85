add_library(kiln_compile_options INTERFACE)
if(MSVC)
  target_compile_options(kiln_compile_options INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:/W3;/utf-8;/bigobj;/permissive-;/Zc:preprocessor;/Zc:__cplusplus;/Zc:inline>")
  target_compile_definitions(kiln_compile_options INTERFACE NOMINMAX _CRT_SECURE_NO_WARNINGS _CRT_NONSTDC_NO_WARNINGS)
else()
  # The hot code is on the GPU; -O3 would only make the library larger and the build slower.
  string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
  # MinGW's linker keeps every function that has unwind tables, so a section for each would gain nothing.
  if(NOT MINGW)
    set(sections -ffunction-sections -fdata-sections)
  endif()
  # On Arm, char would be unsigned, unlike wherever the tests run.
  if(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
    target_compile_options(kiln_compile_options INTERFACE -fsigned-char)
  endif()
  target_compile_options(kiln_compile_options INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;${sections};-ffp-contract=off>")
  # Messages name source files, but not the folder that they were built in.
  target_compile_options(kiln_compile_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=>")
endif()

# Code that mostly calls other code, once for each model, gains nothing from being inlined and unrolled.
add_library(kiln_cold_code INTERFACE)
if(NOT MSVC)
  target_compile_options(kiln_cold_code INTERFACE $<$<AND:$<COMPILE_LANGUAGE:CXX>,$<CONFIG:Release,RelWithDebInfo>>:-Os>)
endif()

set(KILN_SANITIZE "" CACHE STRING "Sanitizers for Kiln and its unit tests, such as thread or address,undefined")
add_library(kiln_sanitizers INTERFACE)
if(KILN_SANITIZE)
  target_compile_options(kiln_sanitizers INTERFACE -fsanitize=${KILN_SANITIZE} -fno-omit-frame-pointer -g1)
  target_link_options(kiln_sanitizers INTERFACE -fsanitize=${KILN_SANITIZE})
endif()

include(${CMAKE_CURRENT_LIST_DIR}/hardening.cmake)
target_link_libraries(kiln_compile_options INTERFACE kiln_hardening)
