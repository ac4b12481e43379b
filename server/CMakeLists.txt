# Each layer links only the one below it: rpc -> engine -> state -> kernels.

add_library(attnd_state state/account.cc state/buffer_store.cc state/clock.cc state/ids.cc
                        state/labels.cc state/layer.cc
                        state/page_marks.cc state/page_pool.cc state/page_table.cc state/residency.cc
                        state/session.cc state/session_limits.cc state/session_store.cc
                        state/prefix_table.cc state/session_prefixes.cc state/step.cc)
add_library(attnd::state ALIAS attnd_state)
target_link_libraries(attnd_state PUBLIC attnd::common absl::flat_hash_map absl::flat_hash_set
                                         absl::function_ref absl::synchronization)

add_library(attnd_engine engine/admission.cc engine/check_step.cc engine/direct_executor.cc
                         engine/dispatcher.cc engine/engine.cc engine/evictor.cc
                         engine/job_builder.cc engine/launch.cc engine/layout.cc engine/mover.cc
                         engine/options.cc engine/page_copier.cc engine/page_files.cc
                         engine/pager.cc engine/prepare.cc
                         engine/scheduler.cc engine/session_tensors.cc engine/slot.cc)
add_library(attnd::engine ALIAS attnd_engine)
target_link_libraries(attnd_engine PUBLIC attnd::state attnd::kernels Threads::Threads
                                   PRIVATE absl::cleanup absl::memory PkgConfig::xxHash)

add_library(attnd_server acceptor.cc address.cc daemon.cc default_state_dir.cc flags.cc
                         folder_lock.cc log.cc peer_user.cc security.cc server.cc
                         state_dir.cc metrics/http_page.cc metrics/metrics.cc
                         rpc/call_stream.cc rpc/check_request.cc rpc/convert.cc rpc/grpc_server.cc
                         rpc/handlers.cc rpc/keyring.cc rpc/listener.cc rpc/local_listener.cc
                         rpc/operators.cc rpc/prefixes.cc rpc/reflection.cc rpc/refusals.cc
                         rpc/server_info.cc rpc/service.cc rpc/snapshot.cc rpc/token_file.cc
                         rpc/snapshot_header.cc rpc/unread_replies.cc storage/catalogue.cc
                         storage/checkpoint.cc storage/checkpointer.cc
                         storage/checkpointer_moves.cc storage/disk_space.cc
                         storage/folder.cc storage/format1.cc storage/migration.cc)
add_library(attnd::server ALIAS attnd_server)
target_link_libraries(attnd_server PUBLIC attnd::engine
                                   PRIVATE attnd::wire gRPC::grpc++_reflection prometheus-cpp::core
                                           OpenSSL::Crypto PkgConfig::xxHash spdlog::spdlog ZLIB::ZLIB
                                           CLI11::CLI11 SQLite::SQLite3)

attnd_unity(attnd_state attnd_engine attnd_server)
# Its time is mostly CLI11's, which only it includes.
set_source_files_properties(flags.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(ATTND_SANITIZE)
  set_source_files_properties(flags.cc PROPERTIES COMPILE_OPTIONS "-O0;-fno-sanitize=undefined")
endif()
