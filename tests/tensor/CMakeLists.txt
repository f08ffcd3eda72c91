glm_test(tensor SOURCES dtype_test.cc DEPS glm_tensor)
