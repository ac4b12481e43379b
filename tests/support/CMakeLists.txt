add_library(attnd_test_support lazy_gpu.cc tokens.cc)
target_link_libraries(attnd_test_support PUBLIC attnd::engine GTest::gtest)
