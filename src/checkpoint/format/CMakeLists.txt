glm_library(checkpoint_format
  SOURCES checkpoint.cc decode.cc embedding_sample.cc module_tensors.cc row_major_codes.cc safetensors.cc
          stored_layer.cc stored_matrix.cc tensor_index.cc tensor_values.cc transposed_band.cc
          transposed_codes.cc unpack.cc unsupported.cc weight_files.cc
  DEPS glm_checkpoint_config)
