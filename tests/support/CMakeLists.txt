add_library(attnd_test_support lazy_gpu.cc tokens.cc)
target_link_libraries(attnd_test_support PUBLIC attnd::engine GTest::gtest)

add_library(attnd_service_support process.cc service.cc)
target_link_libraries(attnd_service_support PUBLIC attnd_test_support attnd::client attnd::server
                                                   attnd::wire)

attnd_unity(attnd_test_support attnd_service_support)
