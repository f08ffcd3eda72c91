glm_library(client
  SOURCES call_stream.cc client.cc cuda_mapping.cc
  DEPS glm_tensor glm_messages
  PRIVATE_DEPS glm_wire glm_stubs ${CMAKE_DL_LIBS})
