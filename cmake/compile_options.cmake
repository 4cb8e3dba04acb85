add_library(kiln_compile_options INTERFACE)
if(MSVC)
  target_compile_options(kiln_compile_options INTERFACE /W4 /utf-8)
else()
  target_compile_options(kiln_compile_options INTERFACE
    -Wall -Wextra -Wno-missing-field-initializers -ffunction-sections -fdata-sections -ffp-contract=off)
endif()
