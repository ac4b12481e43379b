add_library(attnd_client client.cc connection.cc session.cc)
add_library(attnd::client ALIAS attnd_client)
target_link_libraries(attnd_client PUBLIC attnd::common attnd::proto PRIVATE attnd::wire)
attnd_unity(attnd_client)
