# `cmake --install` gives the library, its headers, the command, and a package for find_package(kiln).
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/kiln)
if(MINGW)
  # The name that MSVC expects. MinGW's linker finds it too.
  set_target_properties(onnxruntime_providers_kiln PROPERTIES IMPORT_PREFIX "" IMPORT_SUFFIX .lib)
endif()
install(TARGETS onnxruntime_providers_kiln EXPORT kiln INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
# Kiln looks for the simulated driver beside itself.
install(TARGETS kiln_sim LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} RUNTIME DESTINATION ${CMAKE_INSTALL_BINDIR})
install(DIRECTORY include/kiln TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
install(EXPORT kiln NAMESPACE kiln:: FILE kilnConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(kilnConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/kilnConfigVersion.cmake DESTINATION ${package_folder})
