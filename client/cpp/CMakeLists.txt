add_library(attnd_client buffer.cc client.cc connection.cc gpu.cc link.cc manifest.cc
                         router.cc security.cc session.cc stripes.cc unanswered_writes.cc
                         upkeep.cc)
add_library(attnd::client ALIAS attnd_client)
target_link_libraries(attnd_client PUBLIC attnd::common attnd::proto absl::synchronization
                                   PRIVATE attnd::wire absl::cleanup Threads::Threads ${CMAKE_DL_LIBS})
attnd_unity(attnd_client)
