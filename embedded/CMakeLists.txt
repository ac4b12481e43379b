# libattnd, which exports only the functions of c.h and remote.h, and the program attnd, which is one
# of them.

add_library(attnd_library SHARED appender.cc binder.cc c.cc dlpack.cc library.cc remote.cc)
set(exports "${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
set_target_properties(attnd_library PROPERTIES
  OUTPUT_NAME attnd LIBRARY_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/lib" LINK_DEPENDS "${exports}")
target_include_directories(attnd_library PUBLIC "$<BUILD_INTERFACE:${ATTND_ROOT}>")
target_link_libraries(attnd_library PUBLIC $<BUILD_INTERFACE:dlpack::dlpack>
                                    PRIVATE attnd::client attnd::server attnd::wire)
target_link_options(attnd_library PRIVATE "LINKER:--version-script=${exports}")
attnd_unity(attnd_library)

add_executable(attnd main.cc)
set_target_properties(attnd PROPERTIES INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")
target_link_libraries(attnd PRIVATE attnd_library)
# A host program keeps its own allocator, and a sanitizer is one.
if(NOT ATTND_SANITIZE)
  target_sources(attnd PRIVATE allocator.cc)
  target_link_options(attnd PRIVATE LINKER:--no-as-needed)
  target_link_libraries(attnd PRIVATE PkgConfig::jemalloc)
endif()
