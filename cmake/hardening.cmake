# Kiln parses files from anywhere, inside other people's processes. tests/tooling/test_binaries.py reads the result.
add_library(kiln_hardening INTERFACE)
if(MSVC)
  target_compile_options(kiln_hardening INTERFACE /GS /guard:cf /sdl /Qspectre)
  target_link_options(kiln_hardening INTERFACE /GUARD:CF /DYNAMICBASE /HIGHENTROPYVA /NXCOMPAT /CETCOMPAT)
  return()
endif()

target_compile_options(kiln_hardening INTERFACE -fstack-protector-strong -fcf-protection=full)
target_compile_definitions(kiln_hardening INTERFACE _GLIBCXX_ASSERTIONS)
# Fortifying needs optimisation, and hides accesses from the sanitizers.
if(NOT KILN_SANITIZE)
  target_compile_options(kiln_hardening INTERFACE
    "$<$<CONFIG:Release,RelWithDebInfo,MinSizeRel>:-U_FORTIFY_SOURCE;-D_FORTIFY_SOURCE=2>")
endif()
if(MINGW)
  target_link_options(kiln_hardening INTERFACE -fstack-protector-strong LINKER:--dynamicbase,--high-entropy-va,--nxcompat)
else()
  target_compile_options(kiln_hardening INTERFACE -fstack-clash-protection)
  target_link_options(kiln_hardening INTERFACE LINKER:-z,relro,-z,now,-z,noexecstack)
endif()
