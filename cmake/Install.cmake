# `cmake --install`: the two programs, libattnd, and a package that gives attnd::client and
# attnd::kernels.

include(CMakePackageConfigHelpers)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/attnd")

install(TARGETS attnd attnctl attnd_library)
install(FILES embedded/c.h embedded/remote.h DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/attnd")

# Each component has its own file, so that a user needs only that one's dependencies.
function(attnd_export component)
  foreach(library IN LISTS ARGN)
    set_target_properties(attnd_${library} PROPERTIES EXPORT_NAME ${library})
    install(TARGETS attnd_${library} EXPORT ${component}
            INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
  endforeach()
  install(EXPORT ${component} NAMESPACE attnd:: DESTINATION "${package_dir}")
endfunction()
attnd_export(types types)
attnd_export(client client common proto wire)
attnd_export(kernels kernels)

configure_file(cmake/attndConfig.cmake.in attndConfig.cmake @ONLY)
write_basic_package_version_file(attndConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/attndConfig.cmake"
              "${PROJECT_BINARY_DIR}/attndConfigVersion.cmake" DESTINATION "${package_dir}")

configure_file(cmake/InstallHeaders.cmake.in InstallHeaders.cmake @ONLY)
install(SCRIPT "${PROJECT_BINARY_DIR}/InstallHeaders.cmake")
install(DIRECTORY "${CMAKE_BINARY_DIR}/generated/attnd" TYPE INCLUDE FILES_MATCHING PATTERN *.h)
install(DIRECTORY proto/attnd DESTINATION "${CMAKE_INSTALL_DATADIR}/attnd/proto")

# A project that has this one as a subdirectory spells the headers as if they were installed.
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/include/attnd")
foreach(folder client common kernels)
  file(CREATE_LINK "${ATTND_ROOT}/${folder}" "${PROJECT_BINARY_DIR}/include/attnd/${folder}" SYMBOLIC)
endforeach()
target_include_directories(attnd_types INTERFACE "$<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>")
