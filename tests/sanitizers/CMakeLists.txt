# Other builds list it only so that clang-tidy sees it.
add_library(tsan_hooks OBJECT EXCLUDE_FROM_ALL tsan_hooks.cc)
target_link_libraries(tsan_hooks PRIVATE gRPC::grpc++)
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=thread")
  foreach(program glm-offload glm-offload-server client_test server_test)
    target_link_libraries(${program} PRIVATE tsan_hooks)
  endforeach()
endif()
